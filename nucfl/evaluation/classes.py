"""How each class fares, and whether the model beats always answering the commonest class."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.blocks import count_people
from nucfl.calibration.merging import choose_withheld
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.core import Arrays
from nucfl.evaluation.intervals import Interval, upper_tail, wilson_interval

_BY_TRUTH = ("rows", "people", "pairs", "correct", "accepted", "accepted_errors", "covered")
_BY_PREDICTION = ("predicted", "predicted_people", "predicted_correct")
# The last is the number of sites that withheld the class's sums by prediction.
CLASS_SUMS = (*_BY_TRUTH, *_BY_PREDICTION, "predicted_withheld")


class ClassMetrics(BaseModel):
    """All fields but `predicted` and `precision` describe the rows whose true class this is."""

    name: str
    rows: int
    predicted: int | None  # None where it is too few people to show
    error: float | None = None
    error_interval: Interval | None = None
    precision: float | None = None
    accepted: float | None = None
    accepted_error: float | None = None
    covered: float | None = None
    covered_interval: Interval | None = None


class BaseRate(BaseModel):
    """How always answering the commonest class compares with the model."""

    name: str
    accuracy: float
    # The chance of the model's lead, or a larger one, if it were really no better.
    p_value: float


def sum_by_class(
    predicted: Labels,
    labels: Labels,
    accepted: Mask,
    covered: Mask,
    classes: int,
    groups: Labels | None = None,
) -> dict[str, Floats]:
    """Return one array for each of CLASS_SUMS. `pairs` counts pairs of rows in one group."""
    people = np.arange(len(labels)) if groups is None else np.unique_inverse(groups)[1]
    _, place, sizes = np.unique(people * classes + labels, return_inverse=True, return_counts=True)
    weights = {
        "rows": None,
        "pairs": sizes[place],
        "correct": predicted == labels,
        "accepted": accepted,
        "accepted_errors": accepted & (predicted != labels),
        "covered": covered,
    }
    sums: Arrays = {name: np.bincount(labels, own, classes) for name, own in weights.items()}
    sums |= {
        "people": count_people(people, labels, classes),
        "predicted": np.bincount(predicted, minlength=classes),
        "predicted_people": count_people(people, predicted, classes),
        "predicted_correct": sums["correct"],
        "predicted_withheld": np.zeros(classes),
    }
    return {name: value.astype(np.float64) for name, value in sums.items()}


def withhold_classes(sums: Mapping[str, Floats], floor: int, rows: float) -> dict[str, Floats]:
    """Zero the classes of too few people, or predicted for too few, and their complements.

    `rows` is the number of all rows, which is more than the classes' if sites withheld some.
    """
    kept = {name: own.copy() for name, own in sums.items()}
    for names in (_BY_TRUTH, _BY_PREDICTION):
        counts, people = (sums[name] for name in names[:2])
        hidden = np.append(people, rows - counts.sum())[:, None]
        withheld = [place for place in choose_withheld(hidden, floor) if place < len(people)]
        for name in names:
            kept[name][withheld] = 0
    kept["predicted_withheld"] += kept["predicted"] < sums["predicted"]
    return kept


def are_class_sums(sums: Mapping[str, Floats], total: float) -> bool:
    rows = sums["rows"]
    parts = [sums[name] <= rows for name in ("people", "correct", "accepted", "covered")]
    parts += [rows <= sums["pairs"], sums["predicted_correct"] <= sums["predicted"]]
    return bool(rows.sum() <= total and np.all(parts))


def describe_classes(
    sums: Mapping[str, Floats], names: Sequence[str], accepts: bool, sets: bool
) -> list[ClassMetrics]:
    """`accepts` and `sets` say which thresholds exist. A group's rows count as one in intervals."""
    metrics = []
    for name, *counts in zip(names, *(sums[key].tolist() for key in CLASS_SUMS), strict=True):
        rows, _, pairs, correct, accepted, accepted_errors, covered, *by_prediction = counts
        predicted, _, predicted_correct, withheld = by_prediction
        times = None if withheld and not predicted else round(predicted)
        own = ClassMetrics(name=name, rows=round(rows), predicted=times)
        own.precision = predicted_correct / predicted if predicted else None
        if rows:
            own.error = 1 - correct / rows
            own.error_interval = wilson_interval(rows - correct, rows, pairs / rows)
        if rows and accepts:
            own.accepted = accepted / rows
            own.accepted_error = accepted_errors / accepted if accepted else None
        if rows and sets:
            own.covered = covered / rows
            own.covered_interval = wilson_interval(covered, rows, pairs / rows)
        metrics.append(own)
    return metrics


def compare_with_base_rate(
    sums: Mapping[str, Floats], names: Sequence[str], labels: Floats, correct: float
) -> BaseRate | None:
    """Apply McNemar's test to the rows that only one of the two answers rightly.

    `labels` and `correct` count all rows, including those of classes that `sums` lacks.
    """
    rows, commonest = sums["rows"], int(labels.argmax())
    if not rows[commonest]:
        return None
    both = min(correct, sums["correct"][commonest] * labels[commonest] / rows[commonest])
    wins, losses = correct - both, labels[commonest] - both
    group_size = sums["pairs"].sum() / rows.sum()
    return BaseRate(
        name=names[commonest],
        accuracy=labels[commonest] / labels.sum(),
        p_value=upper_tail(wins / group_size, (wins + losses) / group_size, 0.5),
    )
