from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss

import nucfl
from nucfl import InputError
from nucfl.calibration import ece, fit_temperature, sce
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.splits import split_site
from nucfl.runs.model import load_model


@pytest.fixture
def base(base):
    return {**base, "posthoc": {"shrink": False}}


def pooled_rows(result, base, part, test=0.2, pick=slice(None)):
    """Uncalibrated probabilities and labels of one part of every site, gathered by the test."""
    _, card = load_model(result.path / "model.safetensors")
    pieces = []
    for name, path in zip("abc", base["data"]["sites"], strict=True):
        data = split_site(read_site(Path(path), ReadOptions()), name, 0, 0.2, test)
        pieces.append([t.numpy()[pick] for t in getattr(data, part).tensors(card.data_schema)])
    x, y = (np.concatenate(column) for column in zip(*pieces, strict=True))
    return nucfl.load(result.path).predict_proba(x), y


def refit(result, probs, labels):
    return fit_temperature(np.log(probs) * result.summary["temperature"], labels)


def test_the_federated_temperature_and_metrics_equal_the_pooled_ones(run, base):
    result = run({"model.name": "toys:with_dropout"})
    summary = result.summary
    assert summary["temperature"] == pytest.approx(
        refit(result, *pooled_rows(result, base, "holdout")), abs=1e-4
    )
    probs, labels = pooled_rows(result, base, "test")
    measured = summary["calibrated"]
    assert measured["count"] == len(labels) and summary["evaluated_on"] == "sites"
    assert measured["ece"] == pytest.approx(ece(probs, labels), abs=1e-5)
    assert measured["sce"] == pytest.approx(sce(probs, labels), abs=1e-5)
    assert measured["nll"] == pytest.approx(log_loss(labels, probs), abs=1e-5)
    assert measured["accuracy"] == summary["raw"]["accuracy"]
    assert summary["posthoc"]["changed_predictions"] == 0
    assert sum(site["raw"]["count"] for site in summary["sites"].values()) == len(labels)


def test_with_a_promise_half_of_the_holdout_fits_nothing(run, base):
    result = run({"decision.coverage": 0.7})
    fitted = pooled_rows(result, base, "holdout", pick=slice(0, None, 2))
    assert result.summary["temperature"] == pytest.approx(refit(result, *fitted), abs=1e-4)
    probs, labels = pooled_rows(result, base, "holdout", pick=slice(1, None, 2))
    scores = np.sort(probs[np.arange(len(labels)), labels])[::-1]
    exact = scores[int(np.ceil(0.7 * (len(labels) + 3))) - 1]
    assert result.summary["decision"]["rows"] == len(labels)
    assert exact - 0.02 < result.summary["decision"]["set_threshold"] <= exact


def test_promises_are_measured_on_the_test_rows(run, rows):
    sites = [rows(f"big{k}", 1500, k, spread=2.5) for k in range(2)]
    test = rows("test", 2000, 9, spread=2.5)
    data = {"sites": sites, "test_source": test, "holdout": 0.6}
    result = run({"data": data, "decision": {"max_error": 0.05, "coverage": 0.95}})
    decision, labels = result.summary["decision"], np.load(test)["y"]
    probs = nucfl.load(result.path).predict_proba(np.load(test)["x"])
    accepted = probs.max(1) >= decision["accept_threshold"]
    assert decision["measured"]["accepted"] == pytest.approx(accepted.mean(), abs=1e-3)
    error = (probs.argmax(1) != labels)[accepted].mean()
    assert decision["measured"]["error"] == pytest.approx(error, abs=1e-3) and error < 0.05
    assert decision["measured"]["covered"] > 0.93


def test_a_small_holdout_gets_no_promise(run):
    summary = run({"decision": {"max_error": 0.01, "coverage": 0.99}}).summary
    assert summary["decision"]["accept_threshold"] is summary["decision"]["set_threshold"] is None
    assert "too small" in str(summary["notes"]) and "297 conformal rows" in str(summary["notes"])


def test_only_consenting_sites_donate_and_at_most_five_rows(run):
    share = {"a": "samples", "b": "samples", "c": "statistics"}
    assert run({"posthoc.source": "donated", "data.share": share}).summary["posthoc"]["rows"] == 10


def test_without_consent_the_model_is_still_delivered(run):
    result = run({"posthoc.source": "donated"})
    assert result.summary["calibrated"] is result.summary["temperature"] is None
    assert "no site consents" in result.summary["notes"][0]
    assert nucfl.load(result.path).predict_proba(np.zeros((1, 4))).shape == (1, 3)


@pytest.mark.parametrize("changes", [{"strategy.name": "ccvr"}, {"calibration.loss": "global-dca"}])
def test_a_method_that_no_site_consents_to_is_refused_before_training(run, tmp_path, changes):
    with pytest.raises(InputError, match="no site consents"):
        run({**changes, "data.share": "none"}, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_the_servers_holdout_fits_the_temperature(run, rows):
    path = rows("consented", 200, 7)
    result = run({"posthoc.source": path})
    probs = nucfl.load(result.path).predict_proba(np.load(path)["x"])
    assert result.summary["temperature"] == pytest.approx(
        refit(result, probs, np.load(path)["y"]), abs=1e-4
    )


def test_the_test_set_cannot_fit_the_temperature(run, rows):
    with pytest.raises(InputError, match="rows of its own"):
        run({"posthoc.source": rows("copy", 50, 7), "data.test_source": rows("test", 50, 7)})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedcal", "histogram", "vector", "matrix", "isotonic", "bbq"])
def test_the_saved_model_reproduces_each_methods_summary(run, rows, method):
    test = rows("test", 300, 8)
    source = "federated" if method in ("fedcal", "histogram") else rows("consented", 200, 7)
    settings = {
        "data.test_source": test,
        "posthoc": {"method": method, "source": source, "rounds": 3},
    }
    result, plain = run(settings), run({"data.test_source": test, "posthoc.method": "none"})
    probs, raw = (nucfl.load(r.path).predict_proba(np.load(test)["x"]) for r in (result, plain))
    assert result.summary["calibrated"]["ece"] == pytest.approx(
        ece(probs, np.load(test)["y"]), abs=1e-4
    )
    assert not np.allclose(probs, raw, atol=1e-3) and plain.summary["calibrated"] is None
    changed = (probs.argmax(1) != raw.argmax(1)).sum()
    assert result.summary["posthoc"]["changed_predictions"] == changed
    assert method != "fedcal" or changed == 0


def test_a_holdout_with_no_error_sends_no_temperature_to_its_bound(run, rows):
    sites = [rows(n, 60, k, spread=30) for k, n in enumerate("xy")]
    result = run({"data.sites": sites, "data.confirm": ["0", "1", "2"]})
    assert 0.5 < result.summary["temperature"] < 1
    assert "almost no errors" in result.summary["notes"][0]


def test_evaluation_that_rides_on_the_next_round_is_that_rounds_own(run):
    longer = run({"rounds": 4}).history
    for rounds in (1, 3):
        raw = run({"rounds": rounds}).summary["raw"]
        assert longer[rounds - 1]["metrics"]["nll"] == pytest.approx(raw["nll"])


@pytest.mark.parametrize("fraction", [1, 0.5])
@pytest.mark.parametrize("every, evaluated", [(2, [2, 4, 5]), (0, [5])])
def test_evaluation_every(run, every, evaluated, fraction):
    history = run({"rounds": 5, "evaluation.every": every, "strategy.fraction": fraction}).history
    assert [line["round"] for line in history if line["metrics"]] == evaluated
    assert len({line["metrics"]["count"] for line in history if line["metrics"]}) == 1


def test_a_temperature_after_fedcal_is_the_pooled_fit_on_the_scaled_logits(run, base):
    scaled = run({"posthoc": {"method": "fedcal", "rounds": 2}})
    both = run({"posthoc": {"method": "fedcal-temperature", "rounds": 2}})
    probs, labels = pooled_rows(scaled, base, "holdout")
    expected = fit_temperature(np.log(probs), labels)
    assert both.summary["temperature"] == pytest.approx(expected, abs=1e-4)
    assert refit(both, *pooled_rows(both, base, "holdout")) == pytest.approx(expected, abs=1e-4)


def test_by_default_a_small_holdouts_temperature_is_pulled_toward_1(run, base):
    exact = run().summary["temperature"]
    del base["posthoc"]
    assert exact + 0.02 < run().summary["temperature"] < 1
