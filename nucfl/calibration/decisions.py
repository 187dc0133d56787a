"""The accept-or-refer threshold and conformal prediction sets, from summed histograms."""

import math

import numpy as np

from nucfl.calibration.metrics import Floats, Labels

CONFIDENCE_LEVEL = 0.95
# Lower edges of the histograms. Even steps in log-odds stay fine near both 0 and 1.
EDGES = np.concatenate([[0.0], 1 / (1 + np.exp(-np.linspace(-16, 16, 641)))])
# The walk starts where this many errors would still pass, so that one unlucky row cannot end it.
_SPARE_ERRORS = 3


def histograms(probs: Floats, labels: Labels) -> Floats:
    """Rows by confidence, errors by confidence, and rows by the true class's probability."""
    by_confidence = np.searchsorted(EDGES, probs.max(1), side="right") - 1
    by_truth = np.searchsorted(EDGES, probs[np.arange(len(labels)), labels], side="right") - 1
    cells = (by_confidence, by_confidence[probs.argmax(1) != labels], by_truth)
    return np.array([np.bincount(cell, minlength=len(EDGES)) for cell in cells], dtype=np.float64)


def at_or_above(counts: Floats) -> Floats:
    """For each edge, the count in its cell and all higher ones."""
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]


def error_bound(errors: float, rows: float) -> float:
    """The one-sided Clopper-Pearson upper bound on an error rate."""
    from scipy.special import betaincinv

    return 1.0 if errors >= rows else float(betaincinv(errors + 1, rows - errors, CONFIDENCE_LEVEL))


def rows_for_threshold(max_error: float) -> int:
    """The fewest rows that can support the promise, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log1p(-max_error))


def accept_threshold(counts: Floats, max_error: float) -> float | None:
    """The lowest confidence at which to accept, or None if the rows support no promise.

    Thresholds are tested from high to low until one fails. The start depends on confidences
    alone, never on errors, so the whole walk is one 95% test.
    """
    rows, errors, _ = at_or_above(counts)
    spare = max(
        (k for k in range(_SPARE_ERRORS + 1) if error_bound(k, rows[0] / 2) <= max_error), default=0
    )
    threshold = None
    for cell in reversed(range(len(EDGES))):
        if error_bound(spare, rows[cell]) > max_error:
            continue
        if error_bound(errors[cell], rows[cell]) > max_error:
            break
        threshold = float(EDGES[cell])
    return threshold


def rows_for_sets(coverage: float, sites: int) -> int:
    return math.ceil(round(coverage * sites / (1 - coverage), 9))


def set_threshold(counts: Floats, coverage: float, sites: int) -> float | None:
    """The probability from which a class joins the set (Lu et al. 2023); None if rows are too few.

    Taking the lower edge of the quantile's cell can only make the sets larger.
    """
    covered = at_or_above(counts[2])
    rank = math.ceil(round(coverage * (covered[0] + sites), 9))
    return float(EDGES[covered >= rank][-1]) if rank <= covered[0] else None
