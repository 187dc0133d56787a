"""Whole runs of a risk model: subgroups, groups, external sites, and guarantees through predict."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import nucfl
from nucfl.cli.display import show_summary
from nucfl.client.rows import divide
from nucfl.compare.runner import compare
from nucfl.data import read_site
from nucfl.deploy.join import _open_data
from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.report.drawing import Gallery
from nucfl.runs.folder import RunFolder
from nucfl.study.config import load_config
from nucfl.use.predict.output import predict_file


def write_patients(path, count, seed, base=-0.5, visits=1, strength=1.5):
    rng = np.random.default_rng(seed)
    marker = rng.normal(size=count)
    ill = rng.random(count) < expit(base + strength * marker)
    frame = pd.DataFrame({"marker": marker, "label": np.where(ill, "ill", "well")})
    frame["sex"] = rng.integers(0, 2, count)
    frame["origin"] = rng.choice(["east", "west", "isle"], count, p=[0.6, 0.36, 0.04])
    frame["patient"] = [f"{seed}-{number}" for number in range(count)]
    frame = frame.loc[frame.index.repeat(visits)]
    frame["marker"] += rng.normal(0, 0.05, len(frame))
    frame.to_csv(path, index=False)
    return str(path)


@pytest.fixture
def base(tmp_path):
    sites = [write_patients(tmp_path / f"{n}.csv", 400, seed) for seed, n in enumerate("abc")]
    return {
        "rounds": 3,
        "data": {"sites": sites, "ignore": ["origin", "patient"], "holdout": 0.25, "test": 0.35},
        "model": {"name": "linear"},
        "training": {"epochs": 2, "lr": 0.1, "device": "cpu"},
        "evaluation": {"positive": "ill", "every": 0},
    }


def predict_test_rows(result):
    """The sites' test rows, pooled, with the risk that the saved model gives each."""
    config, model = load_config(result.path / "config.toml"), nucfl.load(result.path)
    frames = []
    for path in map(Path, config.data.sites):
        test = divide(read_site(path, config.read_options()), path.stem, config).test
        raw, labels = test.tensors(model.card.data_schema)
        own = {"risk": model.probabilities(raw.numpy())[:, 0], "ill": labels.numpy() == 0}
        frames.append(pd.DataFrame({**own, **test.side_columns, "site": path.stem}))
    return pd.concat(frames)


def test_metrics_by_site_and_subgroup_are_those_of_the_pooled_rows(run):
    result = run({"evaluation.subgroups": ["Sex", "origin"], "privacy.min_rows": 1})
    clinical, rows = result.summary["clinical"], predict_test_rows(result)
    parts = [
        (clinical, rows),
        (clinical["subgroups"]["origin"]["east"], rows[rows.origin == "east"]),
    ]
    parts += [(clinical["sites"][name], own) for name, own in rows.groupby("site")]
    parts += [(clinical["subgroups"]["Sex"][name], own) for name, own in rows.groupby("Sex")]
    assert len(parts) == 7
    for found, own in parts:
        assert (found["rows"], found["observed"]) == (len(own), own.ill.sum())
        assert found["expected"] == pytest.approx(own.risk.sum(), rel=1e-5)
        assert found["auroc"] == pytest.approx(roc_auc_score(own.ill, own.risk), abs=3e-3)
    assert [clinical["subgroups"]["origin"][name] for name in ("isle", "west")] == [None, None]


@pytest.mark.slow
def test_masks_give_the_same_metrics_and_the_page_says_why_no_site_has_any(run, monkeypatch):
    changes = {"evaluation.subgroups": ["sex"], "data.ignore": ["origin"], "data.group": "patient"}
    plain, masked = run(changes), run({**changes, "privacy.secure_aggregation": True})
    found, expected = masked.summary["clinical"], plain.summary["clinical"]
    for own, other in ((found, expected), (c["subgroups"]["sex"]["1"] for c in (found, expected))):
        for key in ("observed", "expected", "auroc_interval", "slope"):
            assert own[key] == pytest.approx(other[key], rel=1e-3)
    monkeypatch.setattr(Gallery, "add", lambda self, name, figure: None)
    assert not found["sites"]
    assert "under secure aggregation the server sees only" in write_report(masked.path).read_text()


def test_with_a_test_set_on_the_server_each_site_still_shows_its_mean_risk(run, tmp_path):
    test = write_patients(tmp_path / "test.csv", 500, 8)
    clinical = run({"data.test_source": test, "evaluation.subgroups": "sex"}).summary["clinical"]
    assert clinical["subgroups"]["sex"]["1"]["rows"] == pd.read_csv(test).sex.sum()
    assert (clinical["rows"], clinical["site_rows"]) == (500, "holdout")
    assert [site["rows"] for site in clinical["sites"].values()] == [100] * 3


def test_a_site_keeps_its_small_subgroups_and_their_names(run, real_sites):
    sites = real_sites()
    sites.start("a", min_rows=30)
    sites.start("b", share="none")
    result = run({"evaluation.subgroups": ["origin"]}, engine=sites)
    named = {
        site: b"isle" in str(reply.content["nucfl"]).encode()
        for site, _, reply in sites.exchanged[:3]
    }
    assert named == {"a": False, "b": False, "c": True}
    rows = predict_test_rows(result)
    kept = ((rows.site == "a") & (rows.origin != "east")).sum()
    assert f"by origin lack {kept} of the 280 test rows" in " ".join(result.summary["notes"])
    assert result.summary["scope"]["evaluation"] == {"sites": ["a", "c"], "missing": ["b"]}


def test_a_server_cannot_have_an_ignored_column_as_a_subgroup(base):
    def reading(*subgroups):
        return load_config(
            {"data.ignore": ["origin", "patient"], "evaluation.subgroups": [*subgroups]}
        ).read_options()

    path = Path(base["data"]["sites"][0])
    assert set(_open_data(path, reading(), False)(reading("sex"), None).side_columns) == {"sex"}
    assert _open_data(path, reading("Origin"), False)(reading("origin"), None).side_columns
    with pytest.raises(InputError, match="names origin, which this site's settings leave"):
        _open_data(path, reading(), False)(reading("origin"), None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"evaluation.positive": "il"}, "no class il. Did you mean ill"),
        ({"evaluation.subgroups": ["sx"]}, "no column sx.*Did you mean sex"),
        ({"evaluation.subgroups": ["marker"]}, "400 values.*column of bands"),
        ({"evaluation.subgroups": ["sex"], "data.sites": [], "data.ignore": []}, "needs a table"),
        ({"evaluation.external": ["d"]}, "no site d"),
        ({"evaluation.external": ["a", "b", "c"]}, "none is left to train"),
        ({"evaluation.external": ["a"], "privacy.secure_aggregation": True}, "one site's own"),
        ({"decision.per_class": True}, "needs decision.coverage"),
        ({"decision.sensitivity": 0.9, "evaluation.positive": None}, "needs evaluation.positive"),
    ],
)
def test_a_bad_setting_is_refused_before_training(run, changes, cause):
    with pytest.raises(InputError, match=cause):
        run(changes, on_round=pytest.fail)


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True])
def test_an_external_site_shapes_nothing_and_is_measured_on_all_its_rows(
    run, real_sites, base, monkeypatch, is_real
):
    *members, last = base["data"]["sites"]
    write_patients(last, 300, 7, base=1.5)
    changes = {"strategy.name": "scaffold", "decision.coverage": 0.9, "evaluation.subgroups": "sex"}
    changes["privacy.min_rows"] = 5
    sites = real_sites() if is_real else "inline"
    result = run({**changes, "evaluation.external": ["c"]}, engine=sites)
    without = run(
        {**changes, "data.sites": members}, engine=real_sites(members) if is_real else sites
    )
    assert (result.vector == without.vector).all()
    identity = result.summary["identity"] | {"study": without.summary["identity"]["study"]}
    members_only = {"external": {}, "cohort": result.summary["cohort"] | {"external": {}}}
    assert {**result.summary, **members_only, "identity": identity} == without.summary
    assert list(result.summary["cohort"]["external"]) == ["c"]

    rows, found = pd.read_csv(last), result.summary["external"]["c"]["clinical"]
    risks = nucfl.load(result.path).predict_proba(rows)[:, 0]
    assert (found["rows"], found["expected"]) == (300, pytest.approx(risks.sum(), rel=1e-5))
    assert found["subgroups"]["sex"]["1"]["rows"] == rows.sex.sum()
    if is_real:
        assert not any("model update" in line for line in sites.logs["c"])
        described = next(reply for name, _, reply in sites.exchanged if name == "c")
        schema = json.loads(described.content["nucfl"]["description.text"])["data_schema"]
        assert not any(value for moments in schema["moments"] for value in moments.values())
    else:
        monkeypatch.setattr(Gallery, "add", lambda self, name, figure: None)
        page = write_report(result.path).read_text()
        assert "a new site, the predicted risk of &#34;ill&#34; is too low" in page
        with pytest.raises(InputError, match=r"evaluation\.external was"):
            run(changes, out=result.path, resume=True)


@pytest.mark.slow
def test_an_external_site_that_is_away_is_named_and_asked_again_on_a_resume(run, real_sites):
    sites, changes = real_sites(), {"evaluation.external": ["c"], "strategy.timeout": 0.3}
    sites.offline.add("c")
    result = run(changes, engine=sites)
    assert "The external site c was not evaluated" in " ".join(result.summary["notes"])
    sites.offline.clear()
    again = run(changes, out=result.path, engine=sites, resume=True).summary
    assert again["external"]["c"]["raw"]["count"] == 400
    assert "not evaluated" not in " ".join(again["notes"])


@pytest.mark.slow
def test_a_guarantee_that_fails_a_rare_class_is_warned_of_and_then_protects_it(
    run, base, tmp_path, capsys
):
    for seed, path in enumerate(base["data"]["sites"]):
        write_patients(path, 1500, seed, base=-3, strength=0.6)
    guarantees = {"data.holdout": 0.5, "decision.max_error": 0.1, "decision.coverage": 0.9}
    pooled = run(guarantees | {"decision.per_class": False})
    show_summary(RunFolder(pooled.path).summary(), pooled.path)
    printed = capsys.readouterr().out
    assert "The model is better than giving everyone the prevalence." in printed
    assert "never predicts" not in printed and "base rate" not in printed
    assert 'The prediction sets do not protect "ill"' in printed
    assert pooled.summary["decision"]["accept_threshold"] is None
    assert "No prediction is accepted" in " ".join(pooled.summary["notes"])
    assert "Accept every prediction" not in printed
    assert "cover at least 90% of rows, on average over holdouts" in printed
    assert pooled.summary["by_class"][0]["covered"] < 0.1

    guarantees |= {"decision.per_class": True, "decision.sensitivity": 0.8}
    decision = run(guarantees, out=pooled.path, resume=True).summary["decision"]
    new = write_patients(tmp_path / "new.csv", 8000, 9, base=-3, strength=0.6)
    predict_file(pooled.path, tmp_path / "new.csv", tmp_path / "out.csv")
    found, ill = pd.read_csv(tmp_path / "out.csv"), pd.read_csv(new).label == "ill"
    assert 0.8 < found["set"][ill].str.contains(r"\bill").mean() < 0.98
    assert ((found.flagged == "yes") == (found.p_ill >= decision["risk_threshold"])).all()
    assert (found.flagged[ill] == "yes").mean() >= 0.8 > (found.flagged[~ill] == "yes").mean()
    assert (found.decision == "refer").all()


def test_guarantees_rest_on_one_row_of_each_patient(run, base):
    for seed, path in enumerate(base["data"]["sites"]):
        write_patients(path, 300, seed, visits=4)
    changes = {"decision.coverage": 0.9, "data.ignore": ["origin"], "data.group": "patient"}
    summary = run(changes).summary
    assert 0.7 < summary["decision"]["rows"] / (900 * 0.25 / 2) < 1.3
    clinical = summary["clinical"]
    spread = np.sqrt(clinical["prevalence"] * (1 - clinical["prevalence"]) / (clinical["rows"] / 4))
    assert np.ptp(clinical["prevalence_interval"]) == pytest.approx(2 * 1.96 * spread, rel=0.05)


@pytest.mark.slow
def test_the_sweep_measures_each_site_alone_left_out_and_joined(base, run, tmp_path):
    roles = ("alone", "external", "member", "own")
    sweep = {"sites": ["a", "b"], "base": base, "methods": {r: {"role": r} for r in roles}}
    base["data"]["sites"].pop()
    write_patients(tmp_path / "a.csv", 400, 0, base=1.0)  # so that its rows favour a correction
    base["posthoc"] = {"method": "none"}
    (tmp_path / "sweep.toml").write_text(tomli_w.dumps(sweep))
    tables, problems = compare(tmp_path / "sweep.toml", tmp_path / "out")
    assert (problems, [table.setting for table in tables]) == ([], ["at a", "at b"])
    alone, left_out, joined, own = (row.results[0].metrics for row in tables[0].rows)
    assert [each["count"] for each in (alone, left_out, joined, own)] == [140, 400, 140, 140]
    assert joined["nll"] == run().summary["sites"]["a"]["raw"]["nll"] != own["nll"]
    only_a = run({"data.sites": base["data"]["sites"][:1]}).summary
    assert (alone["nll"], alone["auroc"]) == (only_a["raw"]["nll"], only_a["clinical"]["auroc"])
    assert "Risk gap" in (tmp_path / "out/table.md").read_text()
