"""The thresholds of prediction sets and of a sensitivity, from the true class's probabilities."""

import math

from nucfl.calibration.metrics import Floats
from nucfl.evaluation.scores import EDGES, at_or_above
from nucfl.evaluation.thresholds.accepting import error_bound


def rows_for_sets(coverage: float, sites: int) -> int:
    return math.ceil(round(coverage * sites / (1 - coverage), 9))


def set_threshold(counts: Floats, coverage: float, sites: int) -> float | None:
    """The probability from which a class joins the set (Lu et al. 2023); None if rows are too few.

    Taking the lower edge of the quantile's cell can only make the sets larger.
    """
    covered = at_or_above(counts[2])
    rank = math.ceil(round(coverage * (covered[0] + sites), 9))
    return float(EDGES[covered >= rank][-1]) if rank <= covered[0] else None


def class_set_thresholds(counts: Floats, coverage: float) -> list[float]:
    """For each class, the probability from which it joins the set: 0 if its rows are too few.

    Which site a row of one class comes from is a matter of chance, so the pooled rows are one
    sample of that class in the federation, and need no allowance for the number of sites.
    """
    return [set_threshold(own, coverage, 1) or 0.0 for own in counts]


def sensitivity_threshold(counts: Floats, sensitivity: float) -> float | None:
    """The highest risk threshold that finds this share of positives, with 95% confidence.

    `counts` are the positive class's histograms. Misses only grow with the threshold, so trying
    every threshold is still one test.
    """
    found = at_or_above(counts[2])
    threshold = None
    for edge, hits in zip(EDGES, found, strict=True):
        if error_bound(found[0] - hits, found[0]) > 1 - sensitivity:
            break
        threshold = float(edge)
    return threshold
