"""The search for accept thresholds that keep an error guarantee (Learn then Test).

The confidences alone put the candidates in order, from the one that is likeliest to pass to the one
that accepts most. Each is then tested against the labels by the fallback procedure (Wiens 2003):
a few starts share the level, a candidate that passes hands its level on, and one that fails loses
it. So early errors cost the share of one start, and the whole search is still one 95% test.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nucfl.calibration.metrics import Floats, Labels
from nucfl.evaluation.scores import EDGES, at_or_above

LEVEL = 0.05
# Each start's share of the level, and how far it lies toward the last candidate that should pass.
_STARTS = ((0.8, 0.0), (0.1, 0.5), (0.1, 1.0))
# The first start has rows enough for this many errors, so that one unlucky row cannot fail it.
_SPARE_ERRORS = 3
# A margin is how many standard deviations the expected errors lie within the guarantee. At these,
# half of all holdouts pass, and nine in ten do.
_EVEN_MARGIN, _AMPLE_MARGIN = 1.65, 3.0


def error_bound(errors: float, rows: float) -> float:
    """The one-sided Clopper-Pearson upper bound on an error rate."""
    from scipy.special import betaincinv

    return 1.0 if errors >= rows else float(betaincinv(errors + 1, rows - errors, 1 - LEVEL))


def rows_for_threshold(max_error: float) -> int:
    """The fewest rows that can support the guarantee, if none of them is wrong."""
    return math.ceil(math.log(LEVEL) / math.log1p(-max_error))


class _Counts(NamedTuple):
    """The correct rows and the errors that count as accepted, as tables x edges."""

    correct: Floats
    errors: Floats


@dataclass(frozen=True)
class Candidates:
    """Thresholds in the order of their tests. Each array has one row for each candidate."""

    thresholds: Floats  # one column, or one for each of two predicted classes
    rows: Floats  # those that count as accepted, for each table
    errors: Floats
    shares: Floats  # of the level
    max_error: float

    @classmethod
    def of(
        cls,
        counts: Floats,
        max_error: float,
        straddling: Floats | None = None,
        sets_from: Sequence[float] = (0.0,),
    ) -> Self:
        """`counts` are `histograms`, or those of each true class, and `straddling` is as in
        `ConformalScores`. A class is accepted only from `sets_from`, where it joins the set."""
        counts = counts.reshape(-1, 3, len(EDGES))[:, :2]
        straddling = 0 * counts if straddling is None else straddling.reshape(counts.shape)
        above = at_or_above(counts)
        found = _Counts(above[:, 0] - above[:, 1], above[:, 1] + straddling[:, 1])
        in_set = np.searchsorted(EDGES, np.broadcast_to(sets_from, len(counts)))
        rows, across = counts[:, 0], straddling[:, 0]
        if is_paired := len(counts) == 2:
            # The errors of each true class are the other's predictions, so the tables can be turned
            # into those of the predicted classes, which say nothing of the labels.
            rows, across = (t[:, 0] - t[:, 1] + t[::-1, 1] for t in (counts, straddling))
            grid = np.meshgrid(*map(_distinct_cells, rows, across, in_set), indexing="ij")
            cells = own = np.stack(grid, -1).reshape(-1, 2)
            others = own[:, ::-1]
        else:
            cells = _distinct_cells(rows.sum(0), across.sum(0), in_set.min())[:, None]
            # Which class an error was taken for is not known, so it counts if any could accept it.
            own, others = np.maximum(cells, in_set), cells.repeat(len(counts), 1)
        doubt = at_or_above(rows * (1 - EDGES)) + across * (1 - EDGES)
        # A common class's doubtful rows are mostly its own, so the errors fall on the rarer ones.
        doubt = doubt[::-1] if is_paired else np.maximum(doubt, doubt.mean(0))
        expected = _Counts(at_or_above(rows * EDGES), doubt)

        tables = np.arange(len(counts))
        sizes = at_or_above(rows)[tables, own]
        guess = expected.correct[tables, own], expected.errors[tables, others]
        order, shares = _put_in_order(sizes, *guess, max_error)
        correct, errors = found.correct[tables, own[order]], found.errors[tables, others[order]]
        return cls(EDGES[cells[order]], correct + errors, errors, shares, max_error)

    def choose(self) -> list[float] | None:
        """The thresholds that accept most among those that pass, or None if none does.

        The tables of two true classes give one for each predicted class. Others give one in all.
        """
        from scipy.special import bdtr

        chances = bdtr(self.errors, self.rows.round().astype(int), self.max_error).max(1)
        level, chosen = 0.0, None
        for thresholds, chance, share in zip(self.thresholds, chances, self.shares, strict=True):
            level += share * LEVEL
            if level and chance <= level:
                chosen = thresholds.tolist()
            else:
                level = 0.0
        return chosen


def _distinct_cells(rows: Floats, across: Floats, lowest: int) -> Labels:
    """From high to low, the lowest cell of each run of cells that accept the same rows."""
    changes = np.flatnonzero((rows[:-1] > 0) | (across[:-1] != across[1:])) + 1
    return np.append(changes[changes > lowest][::-1], lowest)


def _put_in_order(
    sizes: Floats, correct: Floats, errors: Floats, max_error: float
) -> tuple[Labels, Floats]:
    """The candidates to test and their shares of the level, from the counts that are expected if
    the confidences are right. One that another beats in both rows and margin is left out."""
    rows, fewest = correct + errors, sizes.min(1)
    spread = np.sqrt(np.maximum(rows, 1) * max_error * (1 - max_error))
    margins = ((max_error * rows - errors) / spread).min(1)
    margins[fewest < max(1, _count_first_rows(fewest.max(), max_error))] = -np.inf
    by_size = np.lexsort((-margins, -sizes.sum(1)))
    best = np.maximum.accumulate(margins[by_size])
    order = by_size[np.append(True, best[1:] > best[:-1])][::-1]
    accepted, shares = sizes[order].sum(1), np.zeros(len(order))
    # A first start that has no margin to spare needs the whole level, so the others join it.
    is_ample = margins.max() >= _AMPLE_MARGIN
    last = accepted[margins[order] >= _EVEN_MARGIN].max() if is_ample else accepted[0]
    for share, part in _STARTS:
        shares[np.searchsorted(accepted, accepted[0] + part * (last - accepted[0]))] += share
    return order, shares


def _count_first_rows(most: float, max_error: float) -> float:
    """The rows with which the first start can spare some errors, if that is under half of all."""
    from scipy.special import gammainccinv

    spare = np.arange(_SPARE_ERRORS + 1)
    # The Poisson law asks for slightly more rows than the binomial, and has a closed form.
    needed = gammainccinv(spare + 1, LEVEL) / max_error
    return float(needed[needed <= most / 2].max(initial=min(needed[0], most)))
