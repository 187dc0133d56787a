from functools import reduce

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import binom
from sklearn.metrics import accuracy_score, log_loss

from nucfl.calibration import ece, sce
from nucfl.calibration.metrics import bin_index, bin_sums, bin_totals, compute_metrics
from nucfl.core import add_answers
from nucfl.evaluation.bins import ece_uncertainty


def by_definition(scores, hits, bins):
    total = 0.0
    for i in range(bins):
        inside = ((scores > i / bins) | (i == 0)) & (scores <= (i + 1) / bins)
        if inside.any():
            total += inside.mean() * abs(hits[inside].mean() - scores[inside].mean())
    return total


def merge(parts):
    return reduce(add_answers, parts)


@pytest.mark.parametrize("bins", [1, 7, 20])
def test_metrics_follow_their_definitions(outputs, bins):
    logits, labels = outputs(bins)
    probs = softmax(logits, 1)
    measured = compute_metrics(bin_sums(probs, labels, bins))
    assert measured == pytest.approx(
        {
            "accuracy": accuracy_score(labels, probs.argmax(1)),
            "ece": by_definition(probs.max(1), probs.argmax(1) == labels, bins),
            "sce": np.mean([by_definition(probs[:, k], labels == k, bins) for k in range(5)]),
            "nll": log_loss(labels, probs),
            "brier": np.square(probs - np.eye(5)[labels]).sum(1).mean(),
            "confidence": probs.max(1).mean(),
            "count": 500,
        }
    )
    assert (ece(probs, labels, bins), sce(probs, labels, bins)) == (
        measured["ece"],
        measured["sce"],
    )


def test_one_bin_gives_the_gap_between_accuracy_and_confidence(outputs):
    logits, labels = outputs(0)
    probs = softmax(logits, 1)
    gap = abs((probs.argmax(1) == labels).mean() - probs.max(1).mean())
    assert ece(probs, labels, bins=1) == pytest.approx(gap)


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_sce_is_bounded_by_the_missing_probability(outputs, classes):
    logits, labels = outputs(1, classes=classes, temperature=9)
    probs = softmax(logits, 1)
    assert 0 < sce(probs, labels) <= 2 / classes * (1 - probs[np.arange(500), labels]).mean()


@pytest.mark.parametrize("seed", range(25))
def test_merged_totals_equal_pooled_ones_under_any_split(outputs, split, seed):
    logits, labels = outputs(seed, rows=200, classes=2 + seed % 7)
    probs = softmax(logits, 1)
    parts = [bin_sums(probs[rows], labels[rows], 20) for rows in split(seed, 200)]
    assert compute_metrics(merge(parts)) == pytest.approx(
        compute_metrics(bin_sums(probs, labels, 20)), abs=1e-12
    )


def test_two_miscalibrated_sites_can_be_calibrated_together():
    probs = np.tile([0.8, 0.2], (10, 1))
    sites = [bin_sums(probs, 1 * (np.arange(10) >= correct), 20) for correct in (10, 6)]
    assert [compute_metrics(site)["ece"] for site in sites] == pytest.approx([0.2, 0.2])
    assert compute_metrics(merge(sites))["ece"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("probs", "labels", "bins", "expected"),
    [
        ([[0.95, 0.05], [1, 0]], [0, 1], 10, 0.475),
        ([[1, 0], [0.96, 0.04]], [1, 0], 20, 0.48),
        ([[0.6, 0.4], [0.61, 0.39]], [0, 1], 10, 0.505),  # 0.6 closes its bin
    ],
)
def test_bins_are_closed_above(probs, labels, bins, expected):
    assert ece(probs, labels, bins) == pytest.approx(expected)


def test_probabilities_of_exactly_zero():
    assert ece([[0, 1], [1, 0]], [1, 0]) == sce([[0, 1], [1, 0]], [1, 0]) == 0
    assert np.isfinite(compute_metrics(bin_sums(np.eye(2), np.array([1, 0]), 20))["nll"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rows_are_counted_exactly(dtype):
    probs = torch.tensor([[0.75, 0.25]], dtype=dtype, requires_grad=True).repeat(5000, 1)
    assert ece(probs, torch.zeros(5000, dtype=torch.int64)) == 0.25


@pytest.mark.parametrize(
    ("probs", "labels", "bins", "cause"),
    [
        ([[2.0, -1.0]], [0], 20, "softmax"),
        ([[0.2, 0.3]], [0], 20, "sum to 1"),
        ([[np.nan, 1]], [0], 20, "NaN"),
        ([0.5, 0.5], [0, 1], 20, "rows x classes"),
        (np.zeros((0, 2)), [], 20, "rows x classes"),
        ([[0.5, 0.5]], [0, 1], 20, "1 rows"),
        ([[0.5, 0.5]], [2], 20, "from 0 to 1"),
        ([[0.5, 0.5]], [0.5], 20, "whole numbers"),
        ([[0.5, 0.5]], [0], 0, "bins"),
    ],
)
def test_bad_input_names_its_cause(probs, labels, bins, cause):
    with pytest.raises(ValueError, match=cause):
        ece(probs, labels, bins)


def test_noise_of_one_bin_matches_the_binomial():
    found = ece_uncertainty(np.array([[0, 400.0], [0, 320], [0, 240]]))
    counts = np.arange(401)
    floor = (binom.pmf(counts, 400, 0.8) * abs(counts / 400 - 0.8)).sum()
    assert found["noise_floor"] == pytest.approx(floor, rel=0.05)
    assert found["noise_ceiling"] == pytest.approx(1.96 * 0.02, rel=0.08)
    interval = 0.8 - binom.ppf([0.975, 0.025], 400, 0.6) / 400
    assert found["ece_interval"] == pytest.approx(interval, abs=0.006)


@pytest.mark.parametrize("gap", [0, 0.01, 0.03, 0.1])
def test_the_interval_covers_the_true_ece_even_near_the_noise_floor(gap):
    rng, missed = np.random.default_rng(0), 0
    for _ in range(60):
        confidence = 1 - 0.7 * rng.beta(0.6, 3, 500)
        correct = rng.random(500) < confidence - gap
        top = bin_totals(bin_index(confidence, 20), confidence, correct, 20)
        low, high = ece_uncertainty(top)["ece_interval"]
        assert high - low < 0.1
        missed += not low <= gap <= high
    assert missed <= binom.ppf(0.99, 60, 0.05)


def test_noise_floor_is_what_a_calibrated_model_shows(outputs):
    shown, floors, alarms = [], [], 0
    for seed in range(100):
        logits, labels = outputs(seed, temperature=1)
        totals = bin_sums(softmax(logits, 1), labels, 20)
        noise = ece_uncertainty(totals["top"])
        shown.append(compute_metrics(totals)["ece"])
        floors.append(noise["noise_floor"])
        alarms += shown[-1] > noise["noise_ceiling"]
    assert np.mean(floors) == pytest.approx(np.mean(shown), rel=0.06)
    assert alarms <= binom.ppf(0.999, 100, 0.05)
