"""The accept-or-refer threshold, for all rows or for each true class, and why there may be none."""

import math
from collections.abc import Sequence

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.evaluation.decisions import EDGES, at_or_above, error_bound, rows_for_threshold

# The walk starts where this many errors would still pass, so that one unlucky row cannot end it.
_SPARE_ERRORS = 3


def _first_cell(rows: Floats, max_error: float) -> int:
    """The highest cell to test, or -1. It depends on confidences alone, never on errors."""
    spare = max(
        (k for k in range(_SPARE_ERRORS + 1) if error_bound(k, rows[0] / 2) <= max_error), default=0
    )
    return sum(error_bound(spare, count) <= max_error for count in rows) - 1


def accept_threshold(counts: Floats, max_error: float) -> float | None:
    """The lowest confidence at which to accept, or None if the rows support no promise.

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
    """Why `accept_threshold` gave None. `classes` name the histograms, and `unit` their rows."""
    above = at_or_above(counts.reshape(-1, 3, len(EDGES)))
    kinds = [f"reserved {unit} of class {name}" for name in classes or ()] or [f"reserved {unit}"]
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
