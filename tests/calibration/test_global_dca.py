import numpy as np
import pytest

from nucfl.calibration.penalties import ConfidenceGap, GlobalDCA
from nucfl.calibration.query import StoredPredictions
from nucfl.server.transport import Transport

GLOBAL = {"calibration.loss": "global-dca", "evaluation.every": 0}


def steer(integral, gap):
    state = GlobalDCA().update({"integral": integral}, {"rows": 1, "gap": gap})
    return state["integral"], GlobalDCA().factor(state)


def test_the_gap_is_mean_confidence_minus_accuracy():
    rows = StoredPredictions(np.log([[0.9, 0.1], [0.3, 0.7]]), np.array([0, 0]))
    sums = ConfidenceGap().compute(rows)
    assert sums["gap"] / sums["rows"] == pytest.approx(0.8 - 0.5)


@pytest.mark.parametrize("sensitivity", [0.02, 0.04])
@pytest.mark.parametrize("natural_gap", [0.05, -0.03])
def test_the_rule_settles_on_a_lagging_model_from_either_side(sensitivity, natural_gap):
    memory = pressure = 0.0
    gap, gaps = -0.3, []
    for number in range(80):
        unsteered = -0.3 if number < 10 else natural_gap
        applied, (memory, pressure) = pressure, steer(memory, gap)
        gap += 0.3 * (unsteered - sensitivity * applied - gap)
        gaps.append(gap)
    assert np.abs(gaps[-10:]).max() < 0.001 and max(gaps) < 0.065


def test_the_rule_does_not_remember_a_far_underconfident_start():
    assert steer(0.0, -0.3) == (0, -2)


def test_it_costs_no_extra_exchange(run, monkeypatch):
    exchanges, exchange = [], Transport.exchange
    monkeypatch.setattr(
        Transport, "exchange", lambda *a, **k: exchanges.append(1) or exchange(*a, **k)
    )
    run({"evaluation.every": 0})
    plain = len(exchanges)
    run(GLOBAL)
    assert len(exchanges) == 2 * plain


@pytest.mark.slow
@pytest.mark.parametrize("sign, lr, spread", [(1, 0.1, 0.5), (-1, 0.0005, 4)])
def test_it_pushes_confidence_towards_accuracy_from_either_side(run, rows, sign, lr, spread):
    sites = [rows(name, 100, seed, spread=spread) for seed, name in enumerate("xy")]
    data = {"sites": sites, "holdout": 0.6, "test_source": rows("test", 1000, 9, spread=spread)}
    settings = {
        "rounds": 12,
        "model.name": "mlp",
        "training": {"lr": lr, "epochs": 4},
        "data": data,
    }
    plain, steered = run({**settings, "calibration.loss": "none"}), run({**settings, **GLOBAL})
    before, after = (
        r.summary["raw"]["confidence"] - r.summary["raw"]["accuracy"] for r in (plain, steered)
    )
    assert sign * before > 0.1 and abs(after) < abs(before) - 0.01
    assert sign * steered.history[-1]["pressure"] > 0
