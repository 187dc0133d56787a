"""What each answer must look like before the server adds it to the others."""

from functools import lru_cache

import numpy as np

from nucfl.calibration.assessment import assess, bin_sums
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import EDGES
from nucfl.calibration.temperature import LOG_GRID
from nucfl.protocol.questions import DONATED_ROWS, Question, check_shapes, under
from nucfl.protocol.records import Arrays

Shapes = dict[str, tuple[int, ...]]
_COUNTS = ("rows", "count", "counts", "top", "by_class", "risk")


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
    for name, values in answer.items():
        kind = name.rpartition("/")[2]
        if kind in _COUNTS and (values.min() < 0 or (kind in ("rows", "top") and values.max() < 1)):
            raise ValueError("its answer holds impossible counts")
        if kind == "top" and not (values[0] >= np.maximum(values[2], 0)).all():
            raise ValueError("its answer counts more correct rows than rows")
        if kind == "labels" and not np.isin(values, np.arange(classes)).all():
            raise ValueError("its labels are not among the classes")
    if question == "gap" and answer["sums"][0] < 1:
        raise ValueError("its answer holds impossible counts")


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
