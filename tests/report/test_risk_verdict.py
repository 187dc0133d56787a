"""The verdict on a risk model says what is wrong with it, and is quiet about a sound one."""

import re

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.core import Federation
from nucfl.evaluation.evaluator import Evaluator, Metrics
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
    note = staticmethod(print)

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
        (lambda truth: truth, "is better than giving everyone the prevalence"),
        (lambda truth: truth - 0.5, 'The predicted risk of "ill" is too low'),
        (lambda truth: truth + 0.5, "is too high"),
        (lambda truth: 2 * truth, "is too extreme"),
        (lambda truth: truth / 2, "is too timid"),
        (lambda truth: np.where(abs(truth) < 0.6, -truth, 0.9 * truth), "In part of its range"),
        (lambda truth: -truth, "is worse than giving everyone the prevalence"),
        (lambda truth: truth - 9, "is worse than giving everyone the prevalence"),
        (lambda truth: np.roll(truth, 1) / 100, "any lead is too small to be of use"),
    ],
)
def test_the_headline_names_the_fault(distort, words):
    verdict = verdict_on(only=predictions(0, 4000, distort))
    assert words in verdict.headline
    assert verdict.warns == (not words.startswith("is better"))
    assert verdict.warns or 'risk of "ill" matches what happened' in verdict.other_findings[0]


@pytest.mark.parametrize("positive", [1, None])
def test_a_small_hospital_whose_risks_are_too_low_is_named(positive):
    sound = {name: predictions(seed, 60) for seed, name in enumerate("abc")}
    small = StoredPredictions(np.log(np.full((25, 2), [0.35, 0.65])), 1 * (np.arange(25) >= 2))
    evaluator = Evaluator(Calibrator(), Thresholds(positive=positive), CLASSES)
    metrics = evaluator.evaluate(Sites(swiss=small, **sound))
    # In a run the site has its own model, which corrects that. In an audit it has none.
    of_run, of_audit = judge(metrics, ""), judge(metrics, "", delivered=False)
    assert of_audit.headline.startswith('At "swiss", the predicted')
    assert "is too low: 65% on average, against 92% observed" in of_audit.headline
    assert of_audit.headline in of_run.other_findings
    assert (of_run.warns, of_audit.warns) == (False, True)


@pytest.mark.slow
def test_a_sound_model_is_seldom_said_to_be_wrong():
    verdicts = [
        verdict_on(None, **{str(n): predictions((trial, n), 100) for n in range(4)})
        for trial in range(60)
    ]
    assert sum(" is too " in " ".join(verdict.lines) for verdict in verdicts) <= 6
    assert sum(verdict.warns for verdict in verdicts) <= 3
    assert not any(verdict.faults or verdict.is_unproven for verdict in verdicts)


def test_a_gap_that_only_very_many_rows_can_show_is_told_without_a_warning():
    verdict = verdict_on(only=predictions(0, 100_000, lambda truth: truth + 0.07))
    assert "is slightly too high" in verdict.other_findings[0]
    assert not verdict.warns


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


@pytest.mark.parametrize("positive", [1, None])
def test_a_good_model_of_a_rare_outcome_is_not_judged_by_the_likeliest_class(positive):
    rows = predictions(0, 6000, base=-4, spread=0.9)
    assert (rows.logits.argmax(1) == 0).all()
    verdict = verdict_on(positive, only=rows)
    assert verdict.headline == "The model is better than giving everyone the prevalence."
    assert not verdict.warns
    assert not re.search("never predicts|base rate|ECE|confiden", " ".join(verdict.lines))
    of_model = log_loss(rows.labels, expit(rows.logits[:, 1]))
    of_prevalence = log_loss(rows.labels, np.full(6000, rows.labels.mean()))
    assert f"is {of_model:.3f}, against {of_prevalence:.3f}" in verdict.details[0]


def test_a_small_hospital_is_never_told_that_a_good_model_is_of_no_use():
    verdicts = [verdict_on(only=predictions(seed, 63, base=-1.8, spread=1)) for seed in range(40)]
    unsure = [verdict for verdict in verdicts if verdict.is_unproven]
    assert any("a lag of" in each.details[0] for each in unsure)
    assert any("a lead of" in each.details[0] for each in unsure)
    assert all("too few rows to tell" in " ".join(each.lines) for each in unsure)
    assert not any("worse than" in verdict.headline for verdict in verdicts)
    assert sum(verdict.warns for verdict in verdicts) <= 3


@pytest.mark.parametrize("floor", [1, 10])
def test_a_new_site_is_judged_by_its_risks_even_if_they_are_withheld(floor):
    evaluator = Evaluator(Calibrator(), Thresholds(positive=1), CLASSES)
    risks = np.linspace(0.3, 0.95, 123)
    labels = 1 * (np.arange(123) % 15 != 7)
    swiss = Sites(only=StoredPredictions(np.log(np.column_stack([1 - risks, risks])), labels))
    swiss.floor = floor
    members = evaluator.evaluate(Sites(only=predictions(0, 1000)))
    verdict = judge(members, "", external={"swiss": evaluator.evaluate(swiss)})
    assert verdict.warns
    assert verdict.headline.startswith(
        'At "swiss", a new site, the predicted risk of "ill" is too low'
    )
    assert ("against 93% observed" in " ".join(verdict.lines)) == (floor == 1)
    assert not re.search("miscalibrated|was right on", " ".join(verdict.lines))


def test_noised_sums_of_confidence_never_vouch_for_a_risk(measured):
    for temperature in (1, 2):
        raw = measured(temperature)["raw"] | {"privacy_noise": 0.001}
        verdict = judge(Metrics(raw=raw, risk_of="ill"), "")
        assert "noised sums cannot show whether the model is better" in " ".join(verdict.lines)
        assert "matches" not in " ".join(verdict.lines)
        assert verdict.is_unproven and verdict.warns == (temperature == 2)


def test_the_first_screen_does_not_dwell_on_a_step_that_few_rows_cannot_judge():
    evaluator = Evaluator(Calibrator(), Thresholds(), CLASSES)
    metrics = evaluator.evaluate(Sites(only=predictions(1, 30, spread=1)))
    metrics = metrics.model_copy(update={"calibrated": metrics.raw})
    told = judge(metrics, "scaling")
    assert told.headline.startswith("There are too few rows")
    assert "scaling" not in " ".join(told.lines)
    assert "scaling takes the log loss" in " ".join(
        judge(metrics, "scaling", delivered=False).lines
    )
