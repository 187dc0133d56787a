"""Confidence intervals and tests for a proportion, and the design effect of grouped rows.

Rows that come in groups, such as one patient's visits, need wider intervals. Each metric is, to
first order, a sum over rows of a value that depends only on the row's cell in a histogram: its
influence. Beside the histogram, the variance of that sum needs only the number of pairs of rows
that share a group, for each two cells. That table adds up over sites, and gives the usual
cluster-robust variance. Counts that are divided by a design effect need not be whole numbers.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer

from nucfl.calibration.metrics import Floats, Labels, Mask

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
    """A two-sided p-value. It is conservative where `chance` is the mean of unequal chances."""
    tail = upper_tail(hits / inflation, rows / inflation, min(chance, 1.0))
    return 2 * min(tail, 1 - tail)


# The weight, in rows of typical influence, given to a group's rows being all alike.
_PRIOR_ROWS = 2
# One group supports no interval. Counting it as a little more gives a very wide one.
_FEWEST_GROUPS = 1.5


def count_pairs(cells: Labels, groups: Labels, size: int, floor: int = 1) -> Floats:
    """Ordered pairs of rows in one group, by their two cells. A row also pairs with itself.

    Pairs of a kind that fewer than `floor` groups have are spread over the diagonal, as if each
    were of two rows alike. That tells only their total, and errs towards wider intervals.
    """
    from scipy.sparse import csr_array

    names, group = np.unique(groups, return_inverse=True)
    by_group = csr_array((np.ones(len(cells)), (group, cells)), shape=(len(names), size))
    pairs = np.asarray((by_group.T @ by_group).toarray())
    if floor <= 1 or not len(cells):
        return pairs
    present, rows = by_group.sign(), np.bincount(cells, minlength=size)
    behind = (present.T @ present).toarray()
    np.fill_diagonal(behind, (by_group > 1).sum(0))
    others = pairs - np.diag(rows)
    spread = np.rint(others[behind < floor].sum() * rows / len(cells))
    return np.asarray(others * (behind >= floor) + np.diag(rows + spread))


@dataclass(frozen=True)
class Grouping:
    """A histogram's rows, and how they pair up. Without `pairs`, rows are independent."""

    counts: Floats  # rows in each cell
    pairs: Floats | None
    blocks: Labels  # `pairs` may be coarser than the histogram: each cell's place in it

    def inflation(self, influence: Floats, among: Mask | None = None) -> float:
        """The factor on a measure's variance: its design effect, and more where groups are few.

        `influence` has a value for each cell. `among` marks the cells that the measure reads.
        """
        counts = self.counts if among is None else self.counts * among
        if self.pairs is None or not counts.any():
            return 1.0
        used = np.bincount(self.blocks, counts, len(self.pairs)) > 0
        rows = np.bincount(self.blocks, self.counts, len(used))[used]
        pairs = self.pairs[np.ix_(used, used)]
        # The size of the group that the average row is in. No design effect can be much larger.
        if (group_size := pairs.sum() / rows.sum()) == 1:
            return 1.0

        centred = influence - counts @ influence / counts.sum()
        means = np.bincount(self.blocks, counts * centred, len(used))[used] / rows
        independent, visible = counts @ centred**2, rows @ means**2
        effect = group_size
        if independent > 0:
            # `pairs` cannot show what varies inside a block, and few errors say little about how
            # errors cluster. The more of either, the nearer the effect is taken to its largest.
            unknown = (independent - visible) ** 2 + _PRIOR_ROWS * counts @ centred**4
            unknown /= independent
            effect = max(1.0, (means @ pairs @ means + group_size * unknown) / (visible + unknown))
        return float(effect * _small_sample_factor(counts.sum() / group_size))


def _small_sample_factor(groups: float) -> float:
    """Student's t in place of the normal, and the usual G / (G - 1)."""
    from scipy.special import stdtrit

    groups = max(groups, _FEWEST_GROUPS)
    return float(groups / (groups - 1) * (stdtrit(groups - 1, 0.975) / Z) ** 2)
