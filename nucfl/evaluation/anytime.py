"""A test that a guaranteed rate of misses still holds, valid however often it is looked at.

The evidence is an e-process: a mixture of likelihood ratios, each for a higher rate that began at
one of the looks. While the guarantee holds its mean is at most 1, so by Ville's inequality the
chance that it ever reaches 1 / level is at most that level.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nucfl.calibration.metrics import Mask

# Each higher rate lies this far along the way from the guaranteed rate to 1.
_EXCESSES = np.array([0.02, 0.05, 0.1, 0.2, 0.4])


@dataclass(frozen=True)
class MonitoredGuarantee:
    """A guarantee as a rate of misses, and how some new labelled rows fare under it."""

    name: str  # what a miss is; the history knows the guarantee by it
    guaranteed: float  # the rate of misses
    allowed: float  # the highest rate that does not break the guarantee
    level: float  # the chance that its test ever raises a false alarm
    applies: Mask
    missed: Mask

    def count(self, among: Mask) -> tuple[int, int]:
        """The misses among these rows, and the rows that the guarantee applies to."""
        applies = self.applies & among
        return int((self.missed & applies).sum()), int(applies.sum())


def log_evidence(looks: Iterable[tuple[int, int]], rate: float, earlier_looks: int = 0) -> float:
    """The log of the e-value against `rate`, after looks of (misses, rows) at different rows.

    Only each look's totals count, so a file sorted by class or site gives what a shuffled one does.
    To start again after an alarm, give the later looks alone and the number of `earlier_looks`.
    """
    from scipy.special import logsumexp

    higher = rate + (1 - rate) * _EXCESSES
    for_miss, for_hit = np.log(higher / rate), np.log1p(-_EXCESSES)
    wealth = np.full(len(higher), -np.inf)
    number = earlier_looks
    for misses, rows in looks:
        number += 1
        # These stakes add up to 1. Each begins a new bet, so a late change is found too.
        wealth = np.logaddexp(wealth, -math.log(number * (number + 1)))
        wealth += misses * for_miss + (rows - misses) * for_hit
    unstaked = -math.log(number + 1)
    return float(np.logaddexp(logsumexp(wealth) - math.log(len(higher)), unstaked))


def plausible_miss_rate(coverage: float, rows: int, level: float) -> float:
    """The rate of misses that a conformal threshold from `rows` rows exceeds with chance `level`.

    Coverage is guaranteed on average over holdouts. One holdout's threshold, the k-th largest of n
    scores, misses at a rate that follows Beta(n + 1 - k, k).
    """
    from scipy.special import betaincinv

    rank = math.ceil(round(coverage * (rows + 1), 9))
    if rank > rows:
        raise ValueError(f"{rows} rows support no threshold for a coverage of {coverage}")
    return float(betaincinv(rows + 1 - rank, rank, 1 - level))
