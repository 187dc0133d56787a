"""A model's decision thresholds, and how they are fitted on the conformal split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, UnansweredError, are_counts
from nucfl.errors import listing
from nucfl.evaluation import guarantees


class Rule(BaseModel):
    """How probabilities become decisions: accept or refer, a prediction set, and a risk flag.

    Where a threshold is missing, the rule is cautious: it refers, lists every class, and flags.
    """

    accept_threshold: float | None = None
    set_threshold: float | None = None
    class_thresholds: list[float] | None = None  # in place of set_threshold, one for each class
    positive: int | None = None  # the place of the class that evaluation.positive names
    risk_threshold: float | None = None

    @property
    def has_sets(self) -> bool:
        return self.set_threshold is not None or self.class_thresholds is not None

    @property
    def guarantee_kinds(self) -> int:
        """How many of the three kinds of threshold there are."""
        has_risk = self.risk_threshold is not None
        return (self.accept_threshold is not None) + self.has_sets + has_risk

    def accepts(self, probs: Floats) -> Mask:
        least = np.inf if self.accept_threshold is None else self.accept_threshold
        return np.asarray(probs.max(1) >= least)

    def members(self, probs: Floats) -> Mask:
        """Whether each class is in each row's prediction set, as rows x classes."""
        return probs >= np.asarray(self.class_thresholds or self.set_threshold or 0.0)

    def flags(self, probs: Floats) -> Mask:
        """Whether each row's risk is high enough to act on. It needs `positive`."""
        return probs[:, self.positive] >= (self.risk_threshold or 0.0)


class ConformalScores(Query):
    """The histograms from which the thresholds are chosen."""

    name = "scores"
    wording = "histograms of the conformal holdout"
    split = "conformal"

    calibrator: Calibrator
    per_class: bool = False

    def compute(self, predictions: Predictions) -> Arrays:
        probs = self.calibrator(predictions.logits)
        return {"counts": guarantees.histograms(probs, predictions.labels, self.per_class)}

    def shapes(self, classes: int) -> Shapes:
        return {
            "counts": (classes, 3, len(guarantees.EDGES))
            if self.per_class
            else (3, len(guarantees.EDGES))
        }

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["counts"])


class Guarantees(BaseModel):
    """The guarantees that are asked for: the keys of [decision], and what they depend on."""

    max_error: float | None = None
    coverage: float | None = None
    per_class: bool = False
    sensitivity: float | None = None
    positive: int | None = None
    grouped: bool = False  # the conformal rows are then one for each group

    @property
    def wanted(self) -> bool:
        return bool(self.max_error or self.coverage or self.sensitivity)

    @property
    def unit(self) -> str:
        return "groups" if self.grouped else "rows"


class Thresholds(Rule, Guarantees):
    """A threshold is None where it was not asked for or, with a note, cannot be guaranteed."""

    rows: int = 0
    class_rows: list[int] | None = None  # where a guarantee rests on the rows of single classes
    sites: tuple[str, ...] = Field(default=(), exclude=True)  # those whose rows they rest on
    lacks_guarantee: bool = Field(default=False, exclude=True)  # one that was asked for

    def thresholds(self) -> dict[str, object]:
        """Return this class's fields alone, for a model's card or a summary."""
        return self.model_dump(include=set(Thresholds.model_fields))


# Where the conformal rows came from decides how a user can get more of them.
RowSource = Literal["holdout", "file"]
_MORE_ROWS = {"holdout": "Raise data.holdout", "file": "Give more labelled rows"}


@dataclass(frozen=True)
class _Unmet:
    """A guarantee that the rows cannot support."""

    cause: str
    relax: str = ""  # how to ask for less, if that would help

    def word(self, source: RowSource) -> str:
        return f"{self.cause}. {' or '.join(filter(None, [_MORE_ROWS[source], self.relax]))}."


def fit_thresholds(
    federation: Federation,
    calibrator: Calibrator,
    wanted: Guarantees,
    classes: Sequence[str],
    source: RowSource = "holdout",
) -> Thresholds:
    """Each guarantee that is wanted gets its threshold, or else a note that says why not."""
    result = Thresholds(**wanted.model_dump(include=set(Guarantees.model_fields)))
    if not result.wanted:
        return result
    by_class = wanted.per_class or wanted.sensitivity is not None
    try:
        total = federation.sum(ConformalScores(calibrator=calibrator, per_class=by_class))
    except UnansweredError as cause:
        federation.note(f"No guarantee is given, because {cause}.")
        result.lacks_guarantee = True
        return result
    counts = total.sums["counts"]
    pooled = counts.sum(0) if by_class else counts
    result.rows, result.sites = int(pooled[0].sum()), total.sites
    result.class_rows = counts[:, 0].sum(1).astype(int).tolist() if by_class else None

    outcomes = [
        _fit_acceptance(result, counts if wanted.per_class else pooled, classes),
        _fit_class_sets(result, counts, classes) if wanted.per_class else _fit_sets(result, pooled),
        _fit_sensitivity(result, counts, classes),
    ]
    for unmet in filter(None, outcomes):
        federation.note(unmet.word(source))
    result.lacks_guarantee = any(outcomes)
    return result


# Each of these sets its threshold if it was asked for, and says why if it cannot.


def _fit_acceptance(result: Thresholds, counts: Floats, classes: Sequence[str]) -> _Unmet | None:
    if (max_error := result.max_error) is None:
        return None
    result.accept_threshold = guarantees.accept_threshold(counts, max_error)
    if result.accept_threshold is not None:
        return None
    names = classes if result.per_class else None
    return _Unmet(
        f"No accept threshold can guarantee an error of at most {100 * max_error:g}%: "
        f"{guarantees.explain_no_threshold(counts, max_error, names, result.unit)}",
        "raise decision.max_error",
    )


def _fit_sets(result: Thresholds, counts: Floats) -> _Unmet | None:
    if (coverage := result.coverage) is None:
        return None
    result.set_threshold = guarantees.set_threshold(counts, coverage, len(result.sites))
    if result.set_threshold is not None:
        return None
    needed = guarantees.rows_for_sets(coverage, len(result.sites))
    return _Unmet(
        f"No prediction sets are guaranteed: {100 * coverage:g}% coverage takes {needed} "
        f"conformal {result.unit}, and there are {result.rows}"
    )


def _fit_class_sets(result: Thresholds, counts: Floats, classes: Sequence[str]) -> _Unmet | None:
    if (coverage := result.coverage) is None:
        return None
    result.class_thresholds = guarantees.class_set_thresholds(counts, coverage)
    needed = guarantees.rows_for_sets(coverage, 1)
    rare = [name for name, own in zip(classes, counts, strict=True) if own[0].sum() < needed]
    if not rare:
        return None
    return _Unmet(
        f"Every prediction set holds {listing(rare)}: {100 * coverage:g}% coverage of a class "
        f"takes {needed} of its conformal {result.unit}, and there are fewer"
    )


def _fit_sensitivity(result: Thresholds, counts: Floats, classes: Sequence[str]) -> _Unmet | None:
    if (sensitivity := result.sensitivity) is None or result.positive is None:
        return None
    own = counts[result.positive]
    result.risk_threshold = guarantees.sensitivity_threshold(own, sensitivity)
    if result.risk_threshold is not None:
        return None
    return _Unmet(
        f"No risk threshold is guaranteed, so every row is flagged: {100 * sensitivity:g}% "
        f"sensitivity takes {guarantees.rows_for_threshold(1 - sensitivity)} conformal "
        f"{result.unit} of class {classes[result.positive]}, and there are {own[0].sum():.0f}",
        "lower decision.sensitivity",
    )
