import itertools
import math

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import ks_2samp

from nucfl.evaluation.monitoring import (
    log_evidence,
    measure_drift,
    output_histograms,
    plausible_miss_rate,
)


def outputs(rng, rows, classes=4, shift=0.0):
    return softmax(rng.normal(0, 2, (rows, classes)) + shift * np.eye(classes)[1], 1)


def drift(old, new, level=0.05):
    return measure_drift(output_histograms(old), output_histograms(new), level, "abcdefghij")


@pytest.mark.parametrize("seed", range(5))
def test_the_distance_is_scipys_to_within_a_cell(seed):
    rng = np.random.default_rng(seed)
    old, new = outputs(rng, 300), outputs(rng, 200, shift=1.5)
    exact = max(ks_2samp(old[:, k], new[:, k]).statistic for k in range(4))
    found = drift(old, new)
    assert exact - output_histograms(new).max() / 200 <= found.distance <= exact + 1e-12
    assert (found.alarm, found.most_changed) == (True, "b")


@pytest.mark.parametrize(("classes", "old", "new"), [(2, 20, 300), (2, 150, 150), (10, 80, 40)])
def test_false_drift_alarms_stay_under_the_level(classes, old, new):
    rng = np.random.default_rng(0)
    looks = [drift(outputs(rng, old, classes), outputs(rng, new, classes)) for _ in range(600)]
    assert np.mean([look.alarm for look in looks]) < 0.05


def test_a_small_difference_raises_no_alarm_however_many_rows_show_it():
    rng = np.random.default_rng(0)
    old, new = outputs(rng, 40_000), outputs(rng, 40_000, shift=0.3)
    assert ks_2samp(old[:, 1], new[:, 1]).pvalue < 1e-9
    assert not drift(old, new).alarm


def test_probabilities_of_zero_and_one_are_counted():
    assert output_histograms(np.eye(2))[:, [0, -1]].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("sizes", [[1] * 10, [3, 1, 6]])
def test_the_mean_evidence_at_the_guaranteed_rate_is_one(sizes):
    mean = 0.0
    for misses in itertools.product(*(range(size + 1) for size in sizes)):
        looks = list(zip(misses, sizes, strict=True))
        chance = math.prod(math.comb(n, k) * 0.1**k * 0.9 ** (n - k) for k, n in looks)
        mean += chance * math.exp(log_evidence(looks, 0.1))
    assert mean == pytest.approx(1, abs=1e-12)


def first_alarm(misses, rows):
    looks = [(int(k), rows) for k in misses]
    passed = (n for n in range(1, len(looks) + 1) if log_evidence(looks[:n], 0.1) >= math.log(20))
    return next(passed, None)


def test_looking_again_and_again_keeps_false_alarms_under_the_level():
    streams = np.random.default_rng(0).binomial(100, 0.1, (300, 15))
    assert np.mean([first_alarm(stream, 100) is not None for stream in streams]) < 0.05


def test_a_late_change_is_found_soon_after_it_began():
    rng = np.random.default_rng(0)
    misses = np.concatenate([rng.binomial(100, 0.05, 40), rng.binomial(100, 0.3, 5)])
    assert first_alarm(misses, 100) in (41, 42)
    assert misses.sum() / 4500 < 0.1  # so a test of the total would never find it


def test_a_million_misses_do_not_overflow():
    assert 1e6 < log_evidence([(10**6, 10**6)], 0.1) < math.inf


def test_honest_thresholds_pass_the_beta_bound_at_its_level():
    scores = np.sort(np.random.default_rng(0).random((20_000, 30)), 1)
    miss_rates = scores[:, -28]  # the 28th largest of 30 uniform scores is its own rate of misses
    assert (miss_rates > plausible_miss_rate(0.9, 30, 0.05)).mean() == pytest.approx(
        0.05, abs=0.005
    )
    with pytest.raises(ValueError, match="8 rows"):
        plausible_miss_rate(0.9, 8, 0.05)
