"""A model's saved outputs, and telling logits from probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels, Mask, are_probabilities
from nucfl.errors import InputError

# Names for the true labels, the least ambiguous first.
TRUTH_NAMES = (
    *("true_label", "true_labels", "true_class", "y_true", "ground_truth", "truth", "actual"),
    *("target", "targets", "label", "labels", "y", "class"),
)


@dataclass(frozen=True)
class RiskOptions:
    """The positive class, and the columns or arrays that say more about each row."""

    positive: str | None = None
    subgroups: Sequence[str] = ()
    site: str | None = None
    group: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(filter(None, [*self.subgroups, self.site, self.group]))


@dataclass(frozen=True)
class Outputs:
    scores: Floats  # rows x classes, or rows x 1 for the second of two classes
    labels: Labels
    name: str  # what the file calls the scores
    place: Callable[[int], str]  # a row's place in the file, for a message
    classes: list[str]


@dataclass(frozen=True)
class TopLabels:
    confidence: Floats
    correct: Mask


@dataclass(frozen=True)
class Saved:
    """A file's contents, with the `assumptions` that were made in reading it."""

    rows: Outputs | TopLabels
    calibration: Outputs | None  # rows that the file sets apart for fitting a temperature
    assumptions: list[str]
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)  # as text, for `rows`


def restore_decimals(values: Floats) -> Floats:
    """Saved as float32, 0.7 is 0.699999988, which would fall short of a threshold of 0.7."""
    for kind in (np.float16, np.float32):
        with np.errstate(over="ignore"):
            narrow = values.astype(kind)
        if (narrow == values).all():
            short = values.round(np.finfo(kind).precision)
            return np.where(short.astype(kind) == narrow, short, values)
    return values


def kind_of(outputs: Outputs, stated: str | None) -> tuple[str, str]:
    """Return logits, probabilities or percentages, with the reason. Doubt is an InputError."""
    scores = outputs.scores
    if stated == "logits":
        return stated, "as --kind says"
    fits = are_probabilities(scores)
    if fits.all():
        check = "each lies in [0, 1]" if scores.shape[1] == 1 else "each row sums to 1"
        return "probabilities", "as --kind says" if stated else f"because {check}"
    if scores.shape[1] > 1 and are_probabilities(scores / 100).all():
        return "percentages", "because each row sums to 100"
    name = outputs.name.lower()
    log_named = "log" in name
    bounded = scores.min() >= 0 and scores.max() <= 1
    mostly = fits.mean() > (0.5 if scores.shape[1] > 1 else 0.9)
    if stated or (not log_named and ("prob" in name or bounded or mostly)):
        row = int(fits.argmin())
        raise InputError(
            f"{outputs.place(row)}: these look like probabilities, but they run from "
            f"{scores[row].min():g} to {scores[row].max():g} and sum to {scores[row].sum():g}. "
            "Probabilities lie in [0, 1], and over all classes sum to 1. Correct the row, or give "
            "--kind logits."
        )
    check = "some lie outside [0, 1]" if scores.shape[1] == 1 else "rows do not sum to 1"
    return "logits", f"because {check}"
