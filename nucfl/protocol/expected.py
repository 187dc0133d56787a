"""What each answer must look like before the server adds it to the others."""

from functools import lru_cache

import numpy as np

from nucfl.calibration.assessment import assess, bin_sums
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import EDGES
from nucfl.calibration.metrics import Floats
from nucfl.calibration.temperature import LOG_GRID
from nucfl.protocol.questions import DONATED_ROWS, Question, check_shapes, under
from nucfl.protocol.records import Arrays

Shapes = dict[str, tuple[int, ...]]
_COUNTS = (
    "count",
    "counts",
    "risk",
    "changed",
    "accepted",
    "accepted_errors",
    "covered",
    "members",
)
_MOST_ROWS, _LARGEST_SUM = 1e12, 1e100


def check_answer(
    question: Question, answer: Arrays, given: Arrays, classes: int, bins: int
) -> None:
    """ValueError, with the reason, if the answer cannot be used."""
    shapes: Shapes
    match question:
        case "samples":
            rows = min(DONATED_ROWS, np.size(answer.get("labels", [])))
            shapes = {"logits": (rows, classes), "labels": (rows,)}
        case "scaler":
            shapes = {**_shapes(under("scaler", given)), "rows": ()}
        case "moments":
            count, width = len(given["classes"]), int(given["width"])
            shapes = {"count": (count,), "sum": (count, width), "products": (count, width, width)}
        case _:
            shapes = _fixed_shapes(classes, bins)[question]
    check_shapes(answer, shapes)
    if not all(_is_possible(name, values, classes) for name, values in answer.items()):
        raise ValueError("its answer holds impossible values")


def _is_possible(name: str, values: Floats, classes: int) -> bool:
    kind = name.rpartition("/")[2]
    if kind == "labels":
        return bool(np.isin(values, np.arange(classes)).all())
    if values.dtype != np.float64 or np.abs(values).max(initial=0) > _LARGEST_SUM:
        return False
    if kind in ("top", "by_class"):
        rows, scores, hits = values
        bounded = (scores >= 0) & (scores <= rows * 1.001) & (hits <= rows)
        return _are_counts(values[::2]) and bool(rows.sum() >= 1 and bounded.all())
    if kind in ("rows", "sums"):
        return _are_counts(rows := values.reshape(-1)[0]) and bool(rows >= 1)
    return kind not in _COUNTS or _are_counts(values)


def _are_counts(values: Floats) -> bool:
    return bool(((values >= 0) & (values <= _MOST_ROWS) & (values % 1 == 0)).all())


@lru_cache(maxsize=1)
def _fixed_shapes(classes: int, bins: int) -> dict[Question, Shapes]:
    row, label = np.full((1, classes), 1 / classes), np.zeros(1, np.int64)
    return {
        "test": _shapes(bin_sums(row, label, bins)),
        "holdout": _shapes(bin_sums(row, label, bins)),
        "assessment": _shapes(assess(row, label, bins, Calibrator.none(), np.zeros(2))),
        "gap": {"sums": (2,)},
        "slopes": {"slopes": LOG_GRID.shape, "rows": ()},
        "promise": {"counts": (3, len(EDGES))},
    }


def _shapes(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}
