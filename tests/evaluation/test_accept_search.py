"""The search for accept thresholds: its validity, its robustness, and the rows that it counts."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import binom

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.scores import ConformalScores, histograms
from nucfl.evaluation.thresholds import Guarantees, Thresholds, fit_thresholds
from nucfl.evaluation.thresholds.accepting import Candidates
from nucfl.evaluation.thresholds.rule import Fallback

PLAIN = Calibrator()


def draw(rng, rows, classes=2, spread=3.0, lean=1.5):
    """Logits that are calibrated, and favour the first class by `lean`."""
    logits = rng.normal(0, spread, (rows, classes)) + lean * (np.arange(classes) == 0)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def fit(logits, labels, floor=1, **wanted):
    notes, rows = [], StoredPredictions(logits, labels, floor=floor)
    pool = Pool(lambda _: rows, logits.shape[1], notes.append)
    return fit_thresholds(pool, PLAIN, Guarantees(**wanted), "abcd"[: logits.shape[1]]), notes


@pytest.mark.parametrize("floor", [1, 5])
def test_errors_among_the_surest_rows_do_not_end_the_search(floor):
    rng, found = np.random.default_rng(floor), []
    for _ in range(20):
        logits, labels = draw(rng, 1000, spread=2.0)
        surest = np.argsort(-abs(logits[:, 1] - logits[:, 0]))[:40:5]
        labels[surest] = 1 - logits[surest].argmax(1)
        found.append(
            fit(logits, labels, floor, max_error=0.1)[0].accepts(softmax(logits, 1)).mean()
        )
    assert min(found) > 0.35


def test_a_later_start_rescues_a_first_one_that_fails():
    confidence = np.linspace(0.999, 0.8, 4000)
    wrong = (np.arange(4000) < 1100) & (np.arange(4000) % 8 == 0)
    candidates = Candidates.of(histograms(np.c_[confidence, 1 - confidence], 1 * wrong), 0.1)
    assert candidates.errors[0] / candidates.rows[0] > 0.1
    assert candidates.shares.sum() == pytest.approx(1) and candidates.choose() == [0.0]


def test_the_order_of_the_tests_does_not_depend_on_the_labels():
    logits, labels = draw(rng := np.random.default_rng(0), 2000)
    first, second = (
        Candidates.of(histograms(softmax(logits, 1), own, per_class=True), 0.1)
        for own in (labels, rng.permutation(labels))
    )
    assert np.array_equal(first.thresholds, second.thresholds)
    assert np.array_equal(first.shares, second.shares)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "per_class", "floor"), [(2, True, 1), (2, True, 5), (2, False, 1), (3, True, 1)]
)
def test_the_guarantee_holds_for_the_rows_that_are_accepted_beside_sets(classes, per_class, floor):
    rng, broken, given, trials = np.random.default_rng(classes + floor), 0, 0, 80
    probs = softmax(draw(rng, 20_000, classes)[0], 1)
    is_other = probs.argmax(1)[:, None] != np.arange(classes)
    for _ in range(trials):
        wanted = {"max_error": 0.1, "coverage": 0.8, "per_class": per_class}
        rule, _ = fit(*draw(rng, 1200 * (classes - 1), classes), floor, **wanted)
        if (accepted := rule.accepts(probs)).any():
            rows, errors = probs[accepted].sum(0), (probs * is_other)[accepted].sum(0)
            broken += (max(errors / rows) if per_class else errors.sum() / rows.sum()) > 0.1
            given += accepted.mean() > 0.3
    assert broken <= binom.ppf(0.999, trials, 0.05) and given > 0.8 * trials


@pytest.mark.parametrize(("classes", "per_class"), [(2, True), (2, False), (3, True), (3, False)])
def test_the_figures_count_the_accepted_rows_whose_sets_all_hold_their_label(classes, per_class):
    logits, labels = draw(np.random.default_rng(0), 3000, classes, spread=6.0)
    rule, _ = fit(logits, labels, max_error=0.15, coverage=0.7, per_class=per_class)
    probs = softmax(logits, 1)
    accepted, members = rule.accepts(probs), rule.members(probs)
    assert accepted.any() and not members.any(1).all()
    assert members[accepted, probs.argmax(1)[accepted]].all()
    assert (np.any(list(rule.doubts(probs).values()), 0) == ~accepted).all()
    measured = Evaluator(PLAIN, rule, "abc"[:classes]).evaluate(Pool.of(logits, labels, print))
    assert measured.measured.accepted == pytest.approx(accepted.mean())
    assert measured.measured.error == pytest.approx((probs.argmax(1) != labels)[accepted].mean())


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_model_that_never_predicts_a_class_accepts_nothing(classes, per_class):
    logits, labels = draw(np.random.default_rng(0), 3000, classes, spread=4.0)
    labels[:60], logits[:, -1] = classes - 1, -30
    keep = (labels != classes - 1) | (np.arange(3000) < 60)
    rule, [note] = fit(logits[keep], labels[keep], 5, max_error=0.3, per_class=per_class)
    assert rule.accept_threshold is None
    assert f"predicts none of the conformal rows of class {'abc'[classes - 1]}" in note


@pytest.mark.parametrize("classes", [2, 3])
def test_an_error_that_the_commonest_class_would_meet_is_not_promised(classes):
    rows = draw(np.random.default_rng(0), 6000, classes, spread=5.0, lean=13)
    rule, [note] = fit(*rows, 5, max_error=0.1)
    assert rule.accept_threshold is None and "always answering a" in note
    assert fit(*rows, 5, max_error=0.01)[0].accept_threshold is not None
    assert fit(*rows, 5, max_error=0.25, per_class=True)[0].accept_threshold is not None


def test_errors_by_class_do_not_show_how_a_block_divides():
    logits, correction = np.c_[np.zeros(5), [1.0, 1.1, 1.2, 1.3, 1.4]], {"bias": [1.25, 0]}
    calibrator = Calibrator(correction=SiteCorrection(scale=1, **correction))
    query = ConformalScores(calibrator=calibrator, per_class=True)
    # The last two rows are predicted as the second class, so each class has one error.
    rows = StoredPredictions(logits, np.array([1, 0, 0, 0, 1]), floor=5)
    assert query.compute(rows)["counts"][:, 1].sum(1).tolist() == [2, 2]


def test_tensors_get_the_decisions_of_arrays():
    undo = SiteCorrection(scale=0.8, bias=[0.5, -0.5])
    rule = Thresholds(
        max_error=0.1,
        accept_threshold=0.9,
        accept_thresholds=[0.9, 0.6],
        class_thresholds=[0.7, 0.5],
        risk_threshold=0.2,
        fallback=Fallback(kinds=["accept", "flags"], is_covered=True, undo=undo),
    )
    risks = expit(np.random.default_rng(0).normal(0, 2, 500))
    probs = np.c_[1 - risks, risks]
    for decide in (rule.accepts, rule.members, rule.flags):
        assert 0 < decide(probs).mean() < 1
        assert np.array_equal(decide(torch.tensor(probs)).numpy(), decide(probs))
