"""The baselines' log losses against scikit-learn's, and how often their intervals hold."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import ttest_rel
from sklearn.metrics import log_loss

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import StoredPredictions
from nucfl.core import Federation
from nucfl.evaluation import evaluator as evaluator_module
from nucfl.evaluation import risk_metrics
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Thresholds

WARM = Calibrator(method="temperature", values={"temperature": [1.3]})


class Sites(Federation):
    def __init__(self, parts, floor=1):
        self.parts, self.floor = parts, floor

    def each(self, query):
        return ((str(place), query.compute(rows)) for place, rows in enumerate(self.parts))

    def note(self, sentence):
        pass


def draw(seed, rows, shifts, floor=1, visits=1):
    rng = np.random.default_rng(seed)
    logits = rng.normal(shifts, 1, (rows, len(shifts)))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    logits, labels, groups = (each.repeat(visits, 0) for each in (logits, labels, np.arange(rows)))
    alone = 0.5 * logits + rng.normal(0, 0.2, logits.shape)
    return StoredPredictions(logits, labels, groups, floor=floor, regression_logits=alone)


@pytest.mark.parametrize(("classes", "positive"), [(2, None), (3, None), (3, 2)])
def test_the_log_losses_are_those_of_the_pooled_rows(classes, positive):
    parts = [draw(seed, 150, [0.0] * classes, floor=5, visits=2) for seed in range(3)]
    evaluator = Evaluator(WARM, Thresholds(positive=positive, grouped=True), "abc"[:classes])
    found = evaluator.evaluate(Sites(parts, 10)).baselines
    labels, logits, alone = (
        np.concatenate([getattr(rows, name) for rows in parts])
        for name in ("labels", "logits", "regression_logits")
    )
    stages = {
        "prevalence": np.tile(np.bincount(labels) / len(labels), (len(labels), 1)),
        "regression": softmax(alone, 1),
        "uncalibrated": softmax(logits, 1),
        "final": softmax(logits / 1.3, 1),
    }
    if positive is not None:
        labels = 1 * (labels == positive)
        stages = {k: np.column_stack([1 - p[:, 2], p[:, 2]]) for k, p in stages.items()}
    assert [*found, "final"] == list(stages)
    for name, baseline in found.items():
        assert baseline.log_loss == pytest.approx(log_loss(labels, stages[name]))
        assert baseline.log_loss - baseline.gain == pytest.approx(log_loss(labels, stages["final"]))
    by_patient = (
        -np.log(stages[name][np.arange(len(labels)), labels]).reshape(-1, 2).mean(1)
        for name in ("regression", "final")
    )
    expected = ttest_rel(*by_patient).confidence_interval()
    assert found["regression"].gain_interval == pytest.approx(tuple(expected))


@pytest.mark.slow
@pytest.mark.parametrize(("people", "base", "visits"), [(80, -1, 1), (600, -3.5, 1), (300, -2, 3)])
def test_the_interval_of_the_lead_over_the_prevalence_holds(people, base, visits, monkeypatch):
    def measure(seed, count, floor):
        rng = np.random.default_rng(seed)
        truth = rng.normal(base, 1.2, count)
        labels = (1 * (rng.random(count) < expit(truth))).repeat(visits)
        logits = np.column_stack([0 * truth, truth]).repeat(visits, 0)
        rows = StoredPredictions(logits, labels, np.arange(count).repeat(visits), floor=floor)
        evaluator = Evaluator(Calibrator(), Thresholds(grouped=visits > 1), "ab")
        return evaluator.evaluate(Sites([rows], floor)).baselines["prevalence"]

    # Only the baselines are wanted here, and the rest takes most of the time.
    monkeypatch.setattr(evaluator_module, "ece_uncertainty", lambda *_: {})
    monkeypatch.setattr(risk_metrics, "_add_recalibration", lambda *_: None)
    truth = measure(1000, 100_000, 1).gain
    intervals = [measure(seed, people, 5).gain_interval for seed in range(150)]
    assert 0.92 <= np.mean([low < truth < high for low, high in intervals]) < 1


@pytest.mark.parametrize("shifts", [[0, -5], [0, 0, -5]])
def test_the_prevalence_is_withheld_where_it_would_show_the_count_of_a_rare_class(shifts):
    rows = draw(0, 300, shifts, floor=5)
    assert 0 < (rows.labels == len(shifts) - 1).sum() < 10
    evaluator = Evaluator(Calibrator(), Thresholds(), "abc"[: len(shifts)])
    assert list(evaluator.evaluate(Sites([rows], 10)).baselines) == ["regression"]
