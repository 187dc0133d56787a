"""How each class fares, and whether the model beats always answering the commonest class."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.evaluation.intervals import Interval, upper_tail, wilson_interval

CLASS_SUMS = ("rows", "pairs", "predicted", "correct", "accepted", "accepted_errors", "covered")


class ClassMetrics(BaseModel):
    """All fields but `predicted` and `precision` describe the rows whose true class this is."""

    name: str
    rows: int
    predicted: int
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
    alike = np.ones(len(labels))
    if groups is not None:
        key = np.unique(groups, return_inverse=True)[1] * classes + labels
        _, place, sizes = np.unique(key, return_inverse=True, return_counts=True)
        alike = sizes[place].astype(np.float64)
    weights = {
        "rows": None,
        "pairs": alike,
        "correct": predicted == labels,
        "accepted": accepted,
        "accepted_errors": accepted & (predicted != labels),
        "covered": covered,
    }
    sums = {name: np.bincount(labels, weight, classes) for name, weight in weights.items()}
    sums["predicted"] = np.bincount(predicted, minlength=classes)
    return {name: value.astype(np.float64) for name, value in sums.items()}


def are_class_sums(sums: Mapping[str, Floats], total: float) -> bool:
    rows = sums["rows"]
    parts = (sums[name] <= rows for name in ("correct", "accepted", "covered"))
    return bool(rows.sum() == total and np.all([*parts, rows <= sums["pairs"]]))


def describe_classes(
    sums: Mapping[str, Floats], names: Sequence[str], accepts: bool, sets: bool
) -> list[ClassMetrics]:
    """`accepts` and `sets` say which thresholds exist. A group's rows count as one in intervals."""
    metrics = []
    for name, *counts in zip(names, *(sums[key].tolist() for key in CLASS_SUMS), strict=True):
        rows, pairs, predicted, correct, accepted, accepted_errors, covered = counts
        own = ClassMetrics(name=name, rows=round(rows), predicted=round(predicted))
        own.precision = correct / predicted if predicted else None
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


def compare_with_base_rate(sums: Mapping[str, Floats], names: Sequence[str]) -> BaseRate:
    """Apply McNemar's test to the rows that only one of the two answers rightly."""
    rows, correct = sums["rows"], sums["correct"]
    commonest = int(rows.argmax())
    wins, losses = correct.sum() - correct[commonest], rows[commonest] - correct[commonest]
    group_size = sums["pairs"].sum() / rows.sum()
    return BaseRate(
        name=names[commonest],
        accuracy=rows[commonest] / rows.sum(),
        p_value=upper_tail(wins / group_size, (wins + losses) / group_size, 0.5),
    )
