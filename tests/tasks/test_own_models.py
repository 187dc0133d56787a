import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from safetensors import safe_open

import nucfl
from nucfl.calibration.query import StoredPredictions
from nucfl.cli import main
from nucfl.cli.display import show_summary
from nucfl.errors import InputError
from nucfl.protocol.records import size_of
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import read_simulated_sites
from nucfl.tasks.classification.own_model import fit_own_model
from nucfl.use.adapt import write_site_folder

MIXES = {"a": [0.8, 0.1, 0.1], "b": [0.1, 0.8, 0.1], "c": [0.1, 0.1, 0.8]}
GUARANTEED = {"decision.coverage": 0.8, "data.holdout": 0.3}


def draw(mix, count, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, count, p=mix)
    return (np.eye(3, 4)[y] + rng.normal(size=(count, 4))).astype("f4"), y


@pytest.fixture
def base(base, tmp_path):
    for seed, (name, mix) in enumerate(MIXES.items()):
        x, y = draw(mix, 300, seed)
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    return base


def accuracy(model, mix):
    x, y = draw(mix, 2000, 9)
    return (model.predict_proba(x).argmax(1) == y).mean()


def stored_format(path):
    with safe_open(path / "model.safetensors", "np") as file:
        return json.loads(file.metadata()["nucfl"])["format"]


def test_each_simulated_site_gains_without_a_copy_of_the_weights(run):
    done = run({**GUARANTEED, "data.share": {"a": "none"}})
    for name, mix in MIXES.items():
        own = nucfl.load(done.path, site=name)
        assert accuracy(own, mix) > accuracy(nucfl.load(done.path), mix) + 0.1
    assert [path.name for path in done.path.glob("*.safetensors")] == ["model.safetensors"]
    with pytest.raises(InputError, match="no model of a site d"):
        nucfl.load(done.path, site="d")


def test_under_masks_each_site_still_gets_its_own_model(run):
    done = run({**GUARANTEED, "privacy.secure_aggregation": True})
    own = nucfl.load(done.path, site="b")
    assert accuracy(own, MIXES["b"]) > accuracy(nucfl.load(done.path), MIXES["b"]) + 0.1
    assert sum(own.card.class_mix) == pytest.approx(1)


@pytest.mark.slow
def test_a_real_site_gets_the_simulated_ones_model_and_sends_nothing_for_it(
    run, real_sites, tmp_path
):
    sites, out = real_sites(), tmp_path / "own"
    sites.start("a", out, share="none")
    real = run(GUARANTEED, engine=sites)
    simulated = run({**GUARANTEED, "data.share": {"a": "none"}})
    own, twin = nucfl.load(out), nucfl.load(simulated.path, site="a")
    x, _ = draw(MIXES["a"], 20, 5)
    assert own.predict_proba(x) == pytest.approx(twin.predict_proba(x), abs=1e-6)
    assert own.card.set_threshold == twin.card.set_threshold is not None
    assert ", for a</h1>" in (out / "report.html").read_text()
    assert stored_format(out) >= 2  # an older nucfl would ignore the correction
    replies = [reply for name in "abc" for _, reply in sites.asked(name, "delivery")]
    assert [size_of(reply.content) for reply in replies] == [0, 0, 0]
    assert not (real.path / "sites.json").exists()


@pytest.mark.slow
def test_a_sites_model_is_predicted_exported_and_monitored_as_its_own(run, tmp_path, capsys):
    done = run({**GUARANTEED, "posthoc.method": "histogram"})
    x, y = draw(MIXES["a"], 300, 7)
    np.savez(new := tmp_path / "new.npz", x=x, y=y)
    expected = nucfl.load(done.path, site="a").predict_proba(x)

    def status(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return ended.value.code

    assert status("predict", done.path, new, "--site", "a", "--out", tmp_path / "p.csv") == 0
    assert pd.read_csv(tmp_path / "p.csv").filter(like="p_").values == pytest.approx(expected)
    assert [status("monitor", done.path, new, "--site", name) for name in "ab"] == [0, 3]
    assert status("export", done.path, "--site", "a", "--out", tmp_path / "a.onnx") == 0
    [exported] = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        ["probabilities"], {"input": x}
    )
    assert np.quantile(np.abs(exported - expected), 0.99) < 1e-4

    capsys.readouterr()
    show_summary(RunFolder(done.path).summary(), done.path)
    sites = read_simulated_sites(done.path).values()
    gained = np.mean([site.summary.own.raw["accuracy"] for site in sites])
    assert re.search(f"Each site's own +{gained:.2%}", capsys.readouterr().out)


def test_conformal_and_test_rows_do_not_move_the_correction(run):
    card = nucfl.load(run(GUARANTEED).path).card

    def fit(conformal_seed):
        seeds = {
            "train": 0,
            "calibration": 1,
            "conformal": conformal_seed,
            "test": conformal_seed + 1,
        }
        drawn = {part: draw(MIXES["a"], 80, seed) for part, seed in seeds.items()}
        parts = {
            part: StoredPredictions(x[:, :3].astype(float), y) for part, (x, y) in drawn.items()
        }
        return fit_own_model("a", card, parts, in_detail=False)[0]

    first, second = fit(2), fit(4)
    assert first.correction == second.correction
    assert first.set_threshold != second.set_threshold


def test_a_site_with_no_holdout_inherits_no_guarantee_or_holdout(run, base, rows, capsys):
    done = run(
        {**GUARANTEED, "data.sites": [*base["data"]["sites"], rows("tiny", 3)], "data.holdout": 0.1}
    )
    card = nucfl.load(done.path, site="tiny").card
    assert (card.has_sets, card.scope) == (False, {})
    assert sum(card.held_out[0].values()) == 1  # its own test row, and none of the federation's
    show_summary(RunFolder(done.path).summary(), done.path)
    assert "cannot support every guarantee at tiny." in capsys.readouterr().out


def test_an_external_site_gets_a_model_from_all_its_rows(run):
    done = run({**GUARANTEED, "evaluation.external": ["c"]})
    own = nucfl.load(done.path, site="c")
    assert own.card.rows == 150 and own.card.has_sets
    assert accuracy(own, MIXES["c"]) > accuracy(nucfl.load(done.path), MIXES["c"]) + 0.1


def test_a_site_that_cannot_write_stays_on_the_list(run, real_sites, tmp_path, caplog):
    (tmp_path / "file").touch()
    sites = real_sites()
    sites.start("b", tmp_path / "file" / "own")
    assert run(engine=sites).summary["undelivered"] == ["b"]
    assert "b: it cannot write to its --out folder" in caplog.text


@pytest.mark.slow
def test_a_site_that_was_away_gets_its_model_alone_and_nothing_else_changes(
    run, real_sites, tmp_path
):
    sites, changes = real_sites(), {"strategy.timeout": 0.2, "strategy.name": "ccvr"}
    sites.start("b", share="samples")

    def leave(record):
        if record["round"] == 2:
            sites.offline.add("c")

    first = run(changes, engine=sites, on_round=leave)
    assert first.summary["undelivered"] == ["c"]
    before = (first.path / "model.safetensors").read_bytes()

    sites.offline = {"a", "b"}
    sites.start("c", tmp_path / "late")
    again = run({**changes, "strategy.timeout": 5}, first.path, sites, resume=True)
    assert again.summary == first.summary | {"undelivered": []}
    assert (first.path / "model.safetensors").read_bytes() == before
    late, federation = nucfl.load(tmp_path / "late"), nucfl.load(first.path)
    assert accuracy(late, MIXES["c"]) > accuracy(federation, MIXES["c"]) + 0.05
    for name, tensor in federation.module.state_dict().items():
        assert (late.module.state_dict()[name] == tensor).all()


def test_a_site_whose_rows_favour_no_correction_keeps_the_federations_model(run, tmp_path):
    model = nucfl.load(run({**GUARANTEED, "posthoc.method": "none"}).path)
    # Every row is as likely to be of any class, just as these logits say.
    even = StoredPredictions(np.zeros((90, 3)), np.arange(90) % 3)
    splits = dict.fromkeys(["train", "calibration", "conformal", "test"], even)
    own, summary = fit_own_model("a", model.card, splits)
    assert own.correction is None and not summary.is_corrected and own.has_sets
    assert summary.own.raw["nll"] == summary.federation.raw["nll"] and not summary.gain_interval

    write_site_folder(out := tmp_path / "own", model.module.state_dict(), own, summary)
    x, _ = draw(MIXES["a"], 20, 5)
    assert (nucfl.load(out).predict_proba(x) == model.predict_proba(x)).all()
    assert json.loads((out / "site.json").read_text())["is_corrected"] is False
    page = (out / "report.html").read_text()
    assert "favour no correction" in page and "are corrected" not in page
