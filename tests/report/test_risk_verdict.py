"""The verdict on a risk model says what is wrong with it, and is quiet about a sound one."""

import numpy as np
import pytest
from scipy.special import expit

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.core import Federation
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Thresholds, fit_thresholds
from nucfl.tasks.classification.verdict import judge

CLASSES = ["well", "ill"]


def predictions(seed, rows, distort=lambda truth: truth, base=0.0, spread=1.5):
    rng = np.random.default_rng(seed)
    truth = rng.normal(base, spread, rows)
    labels = 1 * (rng.random(rows) < expit(truth))
    return StoredPredictions(np.column_stack([0 * truth, distort(truth)]), labels)


class Sites(Federation):
    classes = 2

    def __init__(self, **sites):
        self.sites = sites

    def each(self, query):
        return ((name, query.compute(rows)) for name, rows in self.sites.items())


def verdict_on(positive=1, **sites):
    evaluator = Evaluator(Calibrator(), Thresholds(positive=positive), CLASSES)
    return judge(evaluator.evaluate(Sites(**sites)), "")


@pytest.mark.parametrize(
    ("distort", "words"),
    [
        (lambda truth: truth, 'risk of "ill" matches what happened'),
        (lambda truth: truth - 0.5, 'The predicted risk of "ill" is too low'),
        (lambda truth: truth + 0.5, "is too high"),
        (lambda truth: 2 * truth, "is too extreme"),
        (lambda truth: truth / 2, "is too timid"),
        (lambda truth: np.where(abs(truth) < 0.6, -truth, 0.9 * truth), "In part of its range"),
        (lambda truth: -truth, "is no better than the base rate"),
        (lambda truth: truth - 9, 'never predicts "ill"'),
    ],
)
def test_the_headline_names_the_fault(distort, words):
    assert words in verdict_on(only=predictions(0, 4000, distort)).headline


@pytest.mark.parametrize("positive", [1, None])
def test_a_small_hospital_whose_risks_are_too_low_is_named(positive):
    sound = {name: predictions(seed, 60) for seed, name in enumerate("abc")}
    small = StoredPredictions(np.log(np.full((25, 2), [0.35, 0.65])), 1 * (np.arange(25) >= 2))
    headline = verdict_on(positive, swiss=small, **sound).headline
    assert headline.startswith('At "swiss", the predicted')
    assert "is too low: 65% on average, against 92% observed" in headline


def test_a_sound_model_is_seldom_said_to_be_wrong():
    headlines = [
        verdict_on(None, **{str(n): predictions((trial, n), 100) for n in range(4)}).headline
        for trial in range(60)
    ]
    assert sum(" is too " in headline for headline in headlines) <= 6
    assert not any("base rate" in headline for headline in headlines)


def test_guarantees_hold_for_new_patients_only_from_one_row_of_each():
    # A patient's four rows are alike. A threshold t finds the share 1 - t of the cases.
    rng, wanted, short = np.random.default_rng(0), Thresholds(sensitivity=0.8, positive=1), {}
    for step in (4, 1):
        thresholds = []
        for _ in range(150):
            risks = np.repeat(rng.random(50), 4)[::step]
            logits, labels = np.log(np.column_stack([1 - risks, risks])), np.ones(len(risks), int)
            fitted = fit_thresholds(Pool.of(logits, labels, print), Calibrator(), wanted, CLASSES)
            thresholds.append(fitted.risk_threshold)
        short[step] = np.mean(np.array(thresholds) > 0.2)
    assert short[4] <= 0.09 < short[1]


def test_a_class_that_is_never_predicted_is_said_to_be_missed_whole_and_its_risks_advised():
    rows = predictions(0, 1500, base=-4, spread=0.8)
    evidence, advice = verdict_on(only=rows).other_findings[:2]
    assert evidence.startswith(f"It misses every such row: {rows.labels.sum()} among the 1,500")
    assert advice.startswith("Its risks still rank better than a coin")


def test_the_first_screen_does_not_dwell_on_a_step_that_few_rows_cannot_judge():
    evaluator = Evaluator(Calibrator(), Thresholds(), CLASSES)
    metrics = evaluator.evaluate(Sites(only=predictions(1, 80, spread=2)))
    metrics = metrics.model_copy(update={"calibrated": metrics.raw})
    told = judge(metrics, "scaling")
    assert told.headline.startswith("There are too few rows")
    assert "scaling" not in " ".join(told.lines)
    assert "With scaling" in " ".join(judge(metrics, "scaling", delivered=False).lines)
