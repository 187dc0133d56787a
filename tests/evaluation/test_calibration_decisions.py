import math

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom, binomtest

from nucfl.evaluation.scores import EDGES, at_or_above, histograms
from nucfl.evaluation.thresholds.accepting import Candidates, error_bound, rows_for_threshold
from nucfl.evaluation.thresholds.sets import rows_for_sets, set_threshold

TRIALS = 400


def accept_threshold(counts, max_error):
    chosen = Candidates.of(counts, max_error).choose()
    return chosen and chosen[0]


def binary(confidence, wrong):
    return histograms(np.column_stack([confidence, 1 - confidence]), 1 * wrong)


@pytest.mark.parametrize(("errors", "rows"), [(0, 59), (3, 40), (9, 10), (10, 10)])
def test_error_bound_is_clopper_pearson(errors, rows):
    exact = binomtest(errors, rows, alternative="less").proportion_ci(0.95).high
    assert error_bound(errors, rows) == pytest.approx(exact)


def test_summed_histograms_count_the_pooled_rows_at_each_threshold(outputs, split):
    logits, labels = outputs(0, temperature=8)
    probs = softmax(logits, 1)
    rows, errors, covered = at_or_above(sum(histograms(probs[p], labels[p]) for p in split(0, 500)))
    accepted = probs.max(1) >= EDGES[:, None]
    assert (rows == accepted.sum(1)).all()
    assert (errors == (accepted & (probs.argmax(1) != labels)).sum(1)).all()
    assert (covered == (probs[np.arange(500), labels] >= EDGES[:, None]).sum(1)).all()


@pytest.mark.parametrize("max_error", [0.01, 0.05, 0.3])
def test_too_few_rows_give_no_threshold(max_error):
    enough = rows_for_threshold(max_error)
    assert (1 - max_error) ** enough <= 0.05 < (1 - max_error) ** (enough - 1)
    for rows in (0, enough - 1, enough):
        counts = binary(np.full(rows, 0.99), np.zeros(rows, bool))
        assert (accept_threshold(counts, max_error) is not None) == (rows == enough)


# Confidence is uniform on [0.5, 1]. Each entry gives the chance of an error at a confidence.
MODELS = {
    "calibrated": lambda c: 1 - c,
    "overconfident": lambda c: 0.03 + 1.5 * (1 - c),
    "just too poor everywhere": lambda c: 0.101 + 0 * c,
    "worst where surest": lambda c: 0.3 * (c - 0.5) + 0.03,
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("rows", [150, 1500])
def test_the_error_guarantee_holds_in_95_percent_of_trials(model, rows):
    rng, chance = np.random.default_rng(rows), MODELS[model]
    broken, thresholds = 0, []
    for _ in range(TRIALS):
        confidence = rng.uniform(0.5, 1, rows)
        counts = binary(confidence, rng.random(rows) < chance(confidence))
        if (threshold := accept_threshold(counts, 0.1)) is not None:
            thresholds.append(threshold)
            broken += chance((max(threshold, 0.5) + 1) / 2) > 0.1  # exact, as chance is linear
    assert broken <= binom.ppf(0.999, TRIALS, 0.05)
    if model == "calibrated" and rows == 1500:  # not kept by refusing: the ideal is 0.8
        assert len(thresholds) > 0.95 * TRIALS
        assert 0.8 < np.median(thresholds) < 0.86


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.95])
def test_one_site_is_split_conformal_rounded_outwards(outputs, coverage):
    logits, labels = outputs(0, rows=199)
    probs = softmax(logits, 1)
    exact = np.sort(probs[np.arange(199), labels])[::-1][math.ceil(coverage * 200) - 1]
    assert set_threshold(histograms(probs, labels), coverage, 1) == EDGES[exact >= EDGES].max()


@pytest.mark.parametrize(("coverage", "sites"), [(0.9, 1), (0.9, 4), (0.95, 10), (0.8, 3)])
def test_too_few_rows_give_no_sets(coverage, sites):
    enough = rows_for_sets(coverage, sites)
    for rows in (enough - 1, enough):
        counts = binary(np.full(rows, 0.8), np.zeros(rows, bool))
        assert (set_threshold(counts, coverage, sites) is not None) == (rows == enough)


@pytest.mark.parametrize("sizes", [(99,), (10, 30, 120)])
def test_sets_cover_the_federations_mix_on_average(sizes):
    # At a site the true class's probability has the distribution function p ** power.
    rng, powers = np.random.default_rng(0), np.array([0.5, 1, 4][: len(sizes)])
    mix = (np.array(sizes) + 1) / (sum(sizes) + len(sizes))
    coverages = []
    for _ in range(5 * TRIALS):
        truths = [rng.random(n) ** (1 / power) for n, power in zip(sizes, powers, strict=True)]
        counts = sum(binary(truth, np.zeros(len(truth), bool)) for truth in truths)
        coverages.append(mix @ (1 - set_threshold(counts, 0.9, len(sizes)) ** powers))
    assert 0.9 - 3 * np.std(coverages) / math.sqrt(len(coverages)) <= np.mean(coverages) < 0.93
