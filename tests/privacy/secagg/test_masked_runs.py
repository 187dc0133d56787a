"""A masked simulation gives what a plain one gives, or says why it cannot."""

import numpy as np
import pandas as pd
import pytest
from masked_sites import MASKED, UPDATES

from nucfl.cli import main
from nucfl.errors import DivergedError, InputError, SitesError
from nucfl.runs.checkpoint import load_checkpoint


@pytest.fixture(autouse=True)
def no_flushing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def schema_of(run):
    return load_checkpoint(run.path / "checkpoint/server.safetensors").data_schema


@pytest.mark.parametrize(
    "changes",
    [
        *({"strategy.name": n} for n in ("fedavg", "fedprox", "scaffold", "feddyn", "fednova")),
        {"strategy.name": "toys:Damped", "rounds": 2},
        {"strategy.name": "ccvr", "data.share": "samples", "rounds": 1},
        {"strategy.name": "fedadam", "training.keep": "best", "rounds": 3},
        {"calibration.loss": "global-dca", "decision.coverage": 0.8},
        {"posthoc.method": "fedcal-temperature", "posthoc.rounds": 2, "rounds": 1},
        {"model.name": "toys:Masked", "rounds": 1},
        {"model.name": "toys:partly_frozen", "rounds": 1},
    ],
    ids=lambda changes: next(iter(changes.values())),
)
def test_masked_and_plain_runs_agree(run, changes):
    changes = {"rounds": 5} | changes
    plain, masked = run(changes), run(changes | MASKED)
    np.testing.assert_allclose(masked.vector, plain.vector, rtol=0, atol=1e-9)
    for key in ("temperature", "mean_beta"):
        assert masked.summary[key] == pytest.approx(plain.summary[key], abs=1e-4)
    for ours, theirs in zip(masked.history, plain.history, strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-4)
    assert masked.summary["scope"] == plain.summary["scope"]


def test_a_large_model_sends_no_more_than_without_masks_and_agrees_to_rounding(run, monkeypatch):
    monkeypatch.setattr("nucfl.privacy.secagg.addends._MOST_EXACT_ENTRIES", 1000)
    changes = {"model.name": "mlp", "rounds": 1, "evaluation.every": 0}
    plain, masked = run(changes), run(changes | MASKED)
    np.testing.assert_allclose(masked.vector, plain.vector, rtol=0, atol=1e-7)
    assert masked.history[0]["bytes_received"] < 1.1 * plain.history[0]["bytes_received"]


def test_batch_norms_statistics_agree_and_its_counter_is_the_mean_sites(run):
    changes = {"model.name": "toys:normed", "rounds": 2}
    plain, masked = run(changes).weights, run(changes | MASKED).weights
    counter = "1.num_batches_tracked"
    assert 0 < masked.pop(counter) < plain.pop(counter)
    for name in plain:
        np.testing.assert_allclose(masked[name], plain[name], rtol=0, atol=1e-5)


def test_columns_are_scaled_as_without_masks_whatever_their_size_or_order(run, tmp_path):
    rng, paths = np.random.default_rng(0), []
    for index, site in enumerate("abc"):
        table = pd.DataFrame(
            {
                "narrow": 3e6 + rng.normal(size=80),
                "huge": rng.normal(size=80) * 1e30,
                "tiny": rng.normal(size=80) * 1e-25,
                "gaps": np.where(rng.random(80) < 0.3 * index, np.nan, rng.normal(size=80)),
                "rare": [1.5, 2.5] + [np.nan] * 78,
                "ward": rng.choice(["x", "y", site], 80),
            }
        )
        table = table[np.roll(table.columns, index)].assign(label=rng.integers(2, size=80))
        table.to_csv(path := tmp_path / f"{site}.csv", index=False)
        paths.append(str(path))
    changes = {"data.sites": paths, "data.label": "label", "rounds": 1}
    plain, masked = schema_of(run(changes)), schema_of(run(changes | MASKED))
    assert masked.model_dump(exclude={"moments"}) == plain.model_dump(exclude={"moments"})
    for ours, theirs in zip(masked.moments, plain.moments, strict=True):
        assert dict(ours) == pytest.approx(dict(theirs), rel=1e-9, abs=0)


@pytest.mark.parametrize("factor", [1, 2.2, 1000, 0.001])
def test_a_site_checks_its_own_columns_against_the_total(run, tmp_path, factor):
    rng, paths = np.random.default_rng(0), [str(tmp_path / f"{site}.csv") for site in "abc"]
    for path, scale in zip(paths, (1, factor, 1), strict=True):
        weight, label = rng.normal(75, 13, 200).round() * scale, rng.integers(2, size=200)
        pd.DataFrame({"weight": weight, "label": label}).to_csv(path, index=False)
    settings = MASKED | {"data.sites": paths, "rounds": 1}
    if factor == 1:
        assert not any("weight" in note for note in run(settings).summary["notes"])
        return
    with pytest.raises(SitesError, match="weight at b looks like another unit: the other sites"):
        run(settings)


def test_the_results_hold_nothing_by_site(run):
    masked = run(MASKED)
    assert all(site["raw"] is None for site in masked.summary["sites"].values())
    for own in masked.history[-1]["clients"].values():
        assert {key for key, value in own.items() if value is not None} == {"examples"}


def test_with_too_few_consenting_sites_there_is_no_sum_and_the_report_says_so(run):
    summary = run(MASKED | {"data.share": {"a": "none"}}).summary
    assert summary["temperature"] is None and summary["raw"] is None
    assert any("uncalibrated, because a masked sum needs 3" in note for note in summary["notes"])


@pytest.mark.slow
def test_sampled_rounds_and_a_resume_end_with_an_unbroken_runs_weights(run, tmp_path):
    changes = {"data.sites": [], "data.source": "digits", "data.limit": 300, "data.clients": 5}
    changes |= {"model.name": "mlp"}
    changes |= {"strategy.fraction": 0.6, "strategy.name": "scaffold"}
    run(changes | MASKED | {"rounds": 2}, out=tmp_path / "parts")
    resumed = run(changes | MASKED, out=tmp_path / "parts", resume=True)
    assert np.array_equal(resumed.vector, run(changes | MASKED).vector)
    np.testing.assert_allclose(resumed.vector, run(changes).vector, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"strategy.name": "fedmr"}, "needs each site's own update"),
        ({"strategy.name": "fedcross"}, "needs each site's own update"),
        ({"strategy.name": "toys:Median"}, "additive = True"),
        ({"strategy.name": "centralised"}, "pools the rows"),
        ({"posthoc.source": "donated", "data.share": "samples"}, "needs single rows"),
        ({"strategy.fraction": 0.6}, "a round has 2. Raise strategy.fraction"),
        ({"calibration.loss": "global-dca", "data.share": {"a": "none"}}, "fewer than 3 sites"),
    ],
)
def test_what_needs_one_sites_values_is_refused_at_the_start(run, changes, words):
    with pytest.raises(InputError, match=words):
        run(changes | MASKED, on_round=pytest.fail)


def test_an_update_too_large_to_mask_is_not_clipped(run):
    with pytest.raises(DivergedError, match=r"too large to be masked.*Lower training\.lr"):
        run(MASKED | {"training.lr": 100})


def test_nucfl_check_says_what_is_masked(base, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["check", base["data"]["sites"][0], "--set", "privacy.secure_aggregation=true"])
    lines = capsys.readouterr().out.partition("Under --share")[2].splitlines()
    leaving = [line for line in lines if any(w in line for w in ("update", "sums", "summed"))]
    assert len(leaving) > 3 and all("masked" in line or "withheld" in line for line in leaving)


@pytest.mark.slow
@pytest.mark.parametrize("masks", [MASKED, UPDATES], ids=["true", "updates"])
def test_ray_runs_the_protocol_too(run, masks):
    changes = masks | {"strategy.name": "scaffold", "rounds": 2}
    assert np.array_equal(run(changes, engine="ray").vector, run(changes).vector)
