"""ECE's interval covers the truth where errors are rare, and where rows come in groups."""

import numpy as np
import pytest
from scipy.stats import binom

from nucfl.calibration.metrics import bin_index, bin_totals, binned_ece
from nucfl.evaluation.bins import count_bin_pairs, ece_uncertainty


@pytest.mark.parametrize(("confidence", "rows"), [(0.995, 30), (0.995, 200), (1, 60), (0.6, 30)])
def test_one_confidence_for_every_row_is_covered_at_any_accuracy(confidence, rows):
    correct = np.arange(rows + 1)
    tops = (np.array([[rows], [confidence * rows], [count]], float) for count in correct)
    low, high = np.array([ece_uncertainty(top)["ece_interval"] for top in tops]).T
    for accuracy in np.linspace(0.3, 1, 351):
        truth = abs(accuracy - confidence)
        covers = (low <= truth + 1e-12) & (truth <= high)
        assert binom.pmf(correct, rows, accuracy) @ covers >= 0.95
    assert high[-1] < abs(1 - confidence) + 6 / rows


@pytest.mark.parametrize(("gap", "bins"), [(0, 20), (0.15, 50)])
def test_the_interval_and_the_noise_allow_for_groups(gap, bins):
    rng, trials = np.random.default_rng(0), 60
    missed, alarms = {True: 0, False: 0}, {True: 0, False: 0}
    for _ in range(trials):
        groups = np.repeat(np.arange(100), 6)
        confidence = rng.uniform(0.7, 1, 100)[groups]
        correct = rng.random(100)[groups] < confidence - gap
        top = bin_totals(bin_index(confidence, bins), confidence, correct, bins)
        for grouped in (True, False):
            pairs = count_bin_pairs(confidence, correct, groups, bins) if grouped else None
            found = ece_uncertainty(top, pairs)
            missed[grouped] += not found["ece_interval"][0] <= gap <= found["ece_interval"][1]
            alarms[grouped] += binned_ece(top) > found["noise_ceiling"]
    allowed = binom.ppf(0.99, trials, 0.05)
    assert missed[True] <= allowed < missed[False]
    assert alarms[True] > trials / 2 if gap else alarms[True] <= allowed < alarms[False]
