"""Guarantees for each class, the sensitivity threshold, and each class's metrics."""

import re
from functools import partial

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from scipy.special import expit, logit, softmax
from scipy.stats import binom, norm
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import precision_recall_fscore_support
from statsmodels.stats.proportion import proportion_confint

from nucfl.evaluation.classes import compare_with_base_rate, describe_classes, sum_by_class
from nucfl.evaluation.scores import EDGES, histograms
from nucfl.evaluation.thresholds.accepting import Candidates
from nucfl.evaluation.thresholds.fitting import explain_no_threshold
from nucfl.evaluation.thresholds.sets import class_set_thresholds, sensitivity_threshold

TRIALS = 300
histograms_by_class = partial(histograms, per_class=True)


def two_columns(risks):
    return np.column_stack([1 - risks, risks])


class Given(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose inputs are its probabilities."""

    def fit(self, x, y):
        self.classes_, self.n_features_in_ = np.arange(x.shape[1]), x.shape[1]
        return self

    def predict_proba(self, x):
        return x

    def predict(self, x):
        return x.argmax(1)


@pytest.mark.filterwarnings("ignore")
def test_each_classs_sets_are_mapies_on_that_class_rounded_outwards(outputs, split):
    logits, labels = outputs(0, rows=700, classes=3)
    probs = softmax(logits, 1)
    counts = sum(histograms_by_class(probs[rows], labels[rows]) for rows in split(0, 700))
    assert (counts.sum(0) == histograms(probs, labels)).all()
    for label, threshold in enumerate(class_set_thresholds(counts, 0.9)):
        oracle = SplitConformalClassifier(Given().fit(probs, labels), 0.9, "lac", prefit=True)
        oracle.conformalize(probs[labels == label], labels[labels == label])
        members = oracle.predict_set(probs)[1][:, label, 0]
        assert threshold == EDGES[probs[members, label].min() >= EDGES].max()


def test_a_class_with_too_few_rows_is_in_every_set():
    labels = np.repeat([0, 1, 2], [9, 8, 0])
    thresholds = class_set_thresholds(histograms_by_class(np.full((17, 3), 1 / 3), labels), 0.9)
    assert thresholds[0] > 0.3
    assert thresholds[1:] == [0, 0]


def test_a_rare_class_is_covered_across_sites_that_differ():
    # Each site's rows, its prevalence, and the mean log-odds that its positives get.
    sites = [(400, 0.03, -3.5), (150, 0.12, -1.0), (50, 0.2, 0.5), (20, 0.05, -5.0)]
    rows, prevalence, means = np.array(sites).T
    mix = rows * prevalence / (rows @ prevalence)
    rng, coverages, sensitivities = np.random.default_rng(0), [], []
    for _ in range(2 * TRIALS):
        risks = expit(rng.normal(np.repeat(means, rng.binomial(rows.astype(int), prevalence))))
        counts = histograms_by_class(two_columns(risks), np.ones(len(risks), int))
        for found, threshold in (
            (coverages, class_set_thresholds(counts, 0.9)[1]),
            (sensitivities, sensitivity_threshold(counts[1], 0.8)),
        ):
            found.append(mix @ norm.sf(np.log(threshold / (1 - threshold)), means))
    assert 0.9 - 3 * np.std(coverages) / np.sqrt(len(coverages)) <= np.mean(coverages) < 0.925
    assert np.sum(np.array(sensitivities) < 0.8) <= binom.ppf(0.999, 2 * TRIALS, 0.05)
    assert np.median(sensitivities) < 0.93


@pytest.mark.parametrize(
    ("positives", "spared"), [(28, None), (29, 0), (45, 0), (46, 1), (200, 12)]
)
def test_the_sensitivity_threshold_is_the_binomials_order_statistic(positives, spared):
    risks = np.linspace(0.05, 0.95, positives)
    found = sensitivity_threshold(histograms(two_columns(risks), np.ones(positives, int)), 0.9)
    if spared is None:
        assert found is None
    else:
        assert binom.cdf(spared, positives, 0.1) <= 0.05 < binom.cdf(spared + 1, positives, 0.1)
        assert found == EDGES[risks[spared] >= EDGES].max()


def test_the_error_guarantee_holds_for_the_rare_class_too():
    # Log-odds are normal about -2.5 for a negative and 1 for a positive, one row in five.
    rng, broken, pooled_broken, given = np.random.default_rng(0), 0, 0, 0

    def worst_error(thresholds):
        low, high = logit(np.maximum(np.broadcast_to(thresholds, 2), 0.5)) * [-1, 1]
        (rejected, missed), (alarms, found) = norm.cdf(low, [-2.5, 1]), norm.sf(high, [-2.5, 1])
        return max(missed / (missed + found), alarms / (alarms + rejected))

    for _ in range(TRIALS // 3):
        labels = 1 * (rng.random(2000) < 0.2)
        counts = histograms_by_class(two_columns(expit(rng.normal(3.5 * labels - 2.5))), labels)
        pooled_broken += worst_error(Candidates.of(counts.sum(0), 0.1).choose()) > 0.1
        if (thresholds := Candidates.of(counts, 0.1).choose()) is not None:
            given += 1
            broken += worst_error(thresholds) > 0.1
    assert given > 0.9 * TRIALS / 3
    assert broken <= binom.ppf(0.999, TRIALS // 3, 0.05)
    assert pooled_broken == TRIALS // 3


def test_no_threshold_is_blamed_on_the_rows_that_were_tested():
    rank = np.arange(400)
    wrong = rank % 4 == 0
    counts = histograms(two_columns(expit(-8 + rank * 0.0199)), 1 * wrong)
    candidates = Candidates.of(counts, 0.05)
    assert candidates.choose() is None
    errors, rows = re.search(
        r"got (\d+) of (\d+)", explain_no_threshold(counts, candidates, None, "rows")
    ).groups()
    assert int(rows) >= 153 and int(errors) == wrong[: int(rows)].sum()


def test_the_reason_names_the_class_at_fault():
    labels = np.repeat([0, 1], [500, 40])
    counts = histograms_by_class(two_columns(np.full(540, 0.06)), labels)
    candidates = Candidates.of(counts, 0.1)
    assert candidates.choose() is None
    reason = explain_no_threshold(counts, candidates, ["well", "ill"], "rows")
    assert "got 40 of 40 conformal rows of class ill wrong" in reason
    reason = explain_no_threshold(counts, Candidates.of(counts, 0.05), ["well", "ill"], "groups")
    assert "it takes 59 conformal groups of class ill, and there are 40" in reason


def test_each_classs_metrics_are_scikit_learns(outputs, split):
    logits, labels = outputs(0, classes=4)
    predicted, accepted, covered = logits.argmax(1), logits.max(1) > 3, logits[:, 0] > -3
    parts = [
        sum_by_class(predicted[r], labels[r], accepted[r], covered[r], 5) for r in split(0, 500)
    ]
    sums = {name: sum(part[name] for part in parts) for name in parts[0]}
    *found, absent = describe_classes(sums, "abcde", accepts=True, sets=True)
    assert (absent.rows, absent.error, absent.precision, absent.covered) == (0, None, None, None)
    precision, recall, _, rows = precision_recall_fscore_support(labels, predicted)
    for label, each in enumerate(found):
        own = labels == label
        assert (each.rows, each.precision) == (rows[label], pytest.approx(precision[label]))
        assert each.error == pytest.approx(1 - recall[label])
        wilson = proportion_confint(covered[own].sum(), rows[label], method="wilson")
        assert each.covered_interval == pytest.approx(wilson)
        assert each.accepted_error == pytest.approx((predicted != label)[own & accepted].mean())


def test_copies_of_a_row_in_one_group_add_no_evidence():
    labels = np.repeat([0, 1], [60, 40])
    predicted = np.where(np.arange(100) % 3 == 0, 1 - labels, labels)
    found = []
    for rows in (np.arange(100), np.tile(np.arange(100), 4)):
        flags = np.ones(len(rows), bool)
        sums = sum_by_class(predicted[rows], labels[rows], flags, flags, 2, groups=rows)
        interval = describe_classes(sums, "ab", False, False)[1].error_interval
        base_rate = compare_with_base_rate(sums, "ab", sums["rows"], sums["correct"].sum())
        found.append([*interval, base_rate.p_value])
    assert found[0] == pytest.approx(found[1])
    assert found[0][2] == pytest.approx(binom.sf(26, 46, 0.5) + binom.pmf(26, 46, 0.5) / 2)
