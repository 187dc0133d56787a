"""The mathematics of the guarantees: thresholds from summed histograms of scores.

There are three: a bound on the error of accepted rows, the coverage of prediction sets, and the
sensitivity of a risk threshold.
"""

import math
from collections.abc import Sequence

import numpy as np

from nucfl.calibration.metrics import Floats, Labels

CONFIDENCE_LEVEL = 0.95
# Lower edges of the histograms. Even steps in log-odds stay fine near both 0 and 1.
EDGES = np.concatenate([[0.0], 1 / (1 + np.exp(-np.linspace(-16, 16, 641)))])


def histograms(probs: Floats, labels: Labels, per_class: bool = False) -> Floats:
    """Count rows by confidence, errors by confidence, and rows by the true class's probability.

    With `per_class`, the same three are counted for the rows of each true class.
    """
    by_confidence = np.searchsorted(EDGES, probs.max(1), side="right") - 1
    by_truth = np.searchsorted(EDGES, probs[np.arange(len(labels)), labels], side="right") - 1
    tables, start = (probs.shape[1], labels * len(EDGES)) if per_class else (1, 0 * labels)
    wrong = probs.argmax(1) != labels
    cells = (start + by_confidence, (start + by_confidence)[wrong], start + by_truth)
    counts = np.array([np.bincount(cell, minlength=tables * len(EDGES)) for cell in cells], float)
    return counts.reshape(3, tables, -1).swapaxes(0, 1).copy() if per_class else counts


def at_or_above(counts: Floats) -> Floats:
    """For each edge, the count in its cell and all higher ones."""
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]


def error_bound(errors: float, rows: float) -> float:
    """The one-sided Clopper-Pearson upper bound on an error rate."""
    from scipy.special import betaincinv

    return 1.0 if errors >= rows else float(betaincinv(errors + 1, rows - errors, CONFIDENCE_LEVEL))


def rows_for_threshold(max_error: float) -> int:
    """The fewest rows that can support the guarantee, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log1p(-max_error))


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


# The walk starts where this many errors would still pass, so that one unlucky row cannot end it.
_SPARE_ERRORS = 3


def _first_cell(rows: Floats, max_error: float) -> int:
    """The highest cell to test, or -1. It depends on confidences alone, never on errors."""
    spare = max(
        (k for k in range(_SPARE_ERRORS + 1) if error_bound(k, rows[0] / 2) <= max_error), default=0
    )
    return sum(error_bound(spare, count) <= max_error for count in rows) - 1


def accept_threshold(counts: Floats, max_error: float) -> float | None:
    """The lowest confidence at which to accept, or None if the rows support no guarantee.

    `counts` are `histograms`, or one for each class. Thresholds are tested from high to low until
    one fails for some class, so the whole walk is one 95% test.
    """
    above = at_or_above(counts.reshape(-1, 3, len(EDGES)))
    threshold = None
    for cell in range(min(_first_cell(rows, max_error) for rows in above[:, 0]), -1, -1):
        if any(error_bound(errors, rows) > max_error for rows, errors in above[:, :2, cell]):
            break
        threshold = float(EDGES[cell])
    return threshold


def explain_no_threshold(
    counts: Floats, max_error: float, classes: Sequence[str] | None, unit: str
) -> str:
    """Say why there is no threshold. `classes` name the histograms, and `unit` their rows."""
    above = at_or_above(counts.reshape(-1, 3, len(EDGES)))
    kinds = [f"conformal {unit} of class {name}" for name in classes or ()] or [f"conformal {unit}"]
    fewest, needed = int(above[:, 0, 0].argmin()), rows_for_threshold(max_error)
    if (found := int(above[fewest, 0, 0])) < needed:
        return (
            f"the holdout is too small (it takes {needed} {kinds[fewest]}, and there are {found})"
        )

    cell = min(_first_cell(rows, max_error) for rows in above[:, 0])
    bounds = [error_bound(errors, rows) for rows, errors in above[:, :2, cell]]
    worst = int(np.argmax(bounds))
    rows, errors = above[worst, :2].astype(int)
    cause = (
        f"the model got {errors[cell]} of the {rows[cell]} most confident {kinds[worst]} wrong, "
        "so even there its error could be as high as "
        f"{math.ceil(1000 * bounds[worst]) / 10:g}%"
    )
    passing = [n for n, e in zip(rows, errors, strict=True) if error_bound(e, n) <= max_error]
    if surest := max((n for n in passing if n < rows[cell]), default=0):
        cause += (
            f". The {surest} most confident would pass alone, but a start chosen after seeing the "
            "errors would void the 95% confidence"
        )
    return cause
