"""Intervals and tests for a share of rows. Counts need not be whole: see grouping.py."""

import math
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer

from nucfl.calibration.metrics import Floats

# A list when dumped, so that a summary equals its own JSON.
Interval = Annotated[tuple[float, float], PlainSerializer(list)]
Z = 1.959963984540054


def wilson_interval(hits: float, rows: float, inflation: float = 1.0) -> Interval:
    """Wilson's 95% interval, for a share whose variance is `inflation` times the binomial's."""
    share, spread = hits / rows, Z**2 * inflation / rows
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return (centre - margin if hits else 0.0, centre + margin if hits < rows else 1.0)


def exact_interval(hits: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """Clopper and Pearson's 95% interval."""
    from scipy.special import betaincinv

    low = betaincinv(np.where(hits > 0, hits, 1), rows - hits + 1, 0.025)
    high = betaincinv(hits + 1, np.where(hits < rows, rows - hits, 1), 0.975)
    return np.where(hits > 0, low, 0.0), np.where(hits < rows, high, 1.0)


def upper_tail(hits: float, rows: float, chance: float) -> float:
    """The binomial's chance of more hits than these, and half its chance of as many (mid-p)."""
    from scipy.special import betainc

    at_least = betainc(hits, rows - hits + 1, chance) if hits > 0 else 1.0
    more = betainc(hits + 1, rows - hits, chance) if hits < rows else 0.0
    return float(at_least + more) / 2


def binomial_p_value(hits: float, rows: float, chance: float, inflation: float = 1.0) -> float:
    """Two-sided. It is cautious where the rows' chances differ and `chance` is their mean."""
    tail = upper_tail(hits / inflation, rows / inflation, min(chance, 1.0))
    return 2 * min(tail, 1 - tail)
