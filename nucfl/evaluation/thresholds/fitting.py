"""Fitting a model's thresholds to the summed histograms of the conformal split's scores.

Each gives one guarantee: a bound on the error of accepted rows, the coverage of prediction sets,
or the sensitivity of a risk threshold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.core import Arrays, Federation, UnansweredError
from nucfl.errors import listing
from nucfl.evaluation.scores import ConformalScores
from nucfl.evaluation.thresholds.accepting import Candidates, error_bound, rows_for_threshold
from nucfl.evaluation.thresholds.rule import Guarantees, Kind, Thresholds
from nucfl.evaluation.thresholds.sets import (
    class_set_thresholds,
    rows_for_sets,
    sensitivity_threshold,
    set_threshold,
)

# With fewer rows of a class, chance alone could make the model miss them all.
_FEWEST_MISSED = 10
_NO_ACCEPTING = "To act on a rare outcome, flag its risk with decision.threshold"


@dataclass(frozen=True)
class Gap:
    """Why a guarantee that was asked for is not given."""

    lack: str
    cause: str
    advice: str = ""
    wants_rows: bool = True  # if not, more rows would not help

    @property
    def note(self) -> str:
        return (
            f"{self.lack}: {self.cause}. {self.advice}."
            if self.advice
            else f"{self.lack}, because {self.cause}."
        )


def fit_thresholds(
    federation: Federation, calibrator: Calibrator, wanted: Guarantees, classes: Sequence[str]
) -> Thresholds:
    """Each guarantee that is wanted gets its threshold, or else a note that says why not."""
    result, gaps = choose_thresholds(federation, calibrator, wanted, classes, "Raise data.holdout")
    for note in dict.fromkeys(gap.note for gap in gaps.values()):
        federation.note(note)
    result.lacks_guarantee = bool(gaps)
    return result


def choose_thresholds(
    federation: Federation,
    calibrator: Calibrator,
    wanted: Guarantees,
    classes: Sequence[str],
    advice: str,
) -> tuple[Thresholds, dict[Kind, Gap]]:
    """`advice` tells the user how to get more conformal rows."""
    result = Thresholds(**wanted.model_dump(include=set(Guarantees.model_fields)))
    result.risk_threshold = result.threshold
    # A row is accepted only if its set holds its label, so the sets come first.
    asked: dict[Kind, float | None] = {
        "sets": wanted.coverage,
        "accept": wanted.max_error,
        "flags": wanted.sensitivity,
    }
    if not (levels := {kind: level for kind, level in asked.items() if level}):
        return result, {}
    by_class = wanted.per_class or wanted.sensitivity is not None
    with_classes = "accept" in levels and not by_class
    query = ConformalScores(calibrator=calibrator, per_class=by_class, with_classes=with_classes)
    try:
        total = federation.sum(query)
    except UnansweredError as cause:
        return result, dict.fromkeys(levels, Gap("No guarantee is given", str(cause)))
    counts, result.sites = total.sums["counts"], total.sites
    result.rows = int(counts[..., 0, :].sum())
    result.class_rows = counts[:, 0].sum(1).astype(int).tolist() if by_class else None
    fitter = _Fitter(result, total.sums, classes, advice, federation.floor)
    steps = {"sets": fitter.fit_sets, "accept": fitter.fit_accepting, "flags": fitter.fit_flags}
    gaps = {kind: gap for kind, level in levels.items() if (gap := steps[kind](level))}
    result.hide_counts(federation.floor)
    return result, gaps


class _Fitter:
    """Each step sets one kind of threshold in `result`, or says why the rows cannot support it."""

    def __init__(
        self, result: Thresholds, sums: Arrays, classes: Sequence[str], advice: str, floor: int
    ) -> None:
        self.result, self.sums, self.classes = result, sums, classes
        self.advice, self.floor, self.unit = advice, floor, result.unit
        self.pooled = self.by_class = sums["counts"]
        if result.class_rows:
            self.pooled = sums["counts"].sum(0)
            # A threshold from a class of a few people would describe them.
            self.by_class = sums["counts"] * (np.array(result.class_rows) >= floor)[:, None, None]

    def fit_sets(self, coverage: float) -> Gap | None:
        result, asked = self.result, f"{100 * coverage:g}% coverage"
        if result.per_class:
            result.class_thresholds = class_set_thresholds(self.by_class, coverage)
            needed, rows = max(rows_for_sets(coverage, 1), self.floor), self.by_class[:, 0].sum(1)
            rare = [name for name, own in zip(self.classes, rows, strict=True) if own < needed]
            cause = f"{asked} of a class takes {needed} of its conformal {self.unit}"
            cause += ", and there are fewer"
            lack = f"Every prediction set holds {listing(rare)}"
            return Gap(lack, cause, self.advice) if rare else None
        result.set_threshold = set_threshold(self.pooled, coverage, len(result.sites))
        if result.set_threshold is not None:
            return None
        needed = rows_for_sets(coverage, len(result.sites))
        cause = f"{asked} takes {needed} conformal {self.unit}, and there are {result.rows}"
        return Gap("No prediction sets are guaranteed", cause, self.advice)

    def fit_accepting(self, max_error: float) -> Gap | None:
        result, straddling = self.result, self.sums["straddling"]
        counts, names = (self.by_class, self.classes) if result.per_class else (self.pooled, None)
        if result.class_rows and not result.per_class:
            straddling = straddling.sum(0)
        sets_from = result.class_thresholds or [result.set_threshold or 0.0]
        candidates = Candidates.of(counts, max_error, straddling, sets_from)
        lack = f"No accept threshold can guarantee an error of at most {100 * max_error:g}%"
        if result.per_class and (cause := self._find_missed_class()):
            return Gap(f"{lack} in each class", cause, _NO_ACCEPTING, wants_rows=False)
        if (chosen := candidates.choose()) is None:
            cause = explain_no_threshold(counts, candidates, names, self.unit, self.floor)
            lack += " in each class" * result.per_class
            return Gap(lack, cause, f"{self.advice} or raise decision.max_error")
        if not result.per_class and (gap := self._refuse_empty_guarantee(max_error)):
            return gap
        result.accept_from(chosen)
        return None

    def fit_flags(self, sensitivity: float) -> Gap | None:
        cases = self.by_class[outcome := self.result.outcome]
        self.result.risk_threshold = sensitivity_threshold(cases, sensitivity)
        if self.result.risk_threshold is not None:
            return None
        needed = max(rows_for_threshold(1 - sensitivity), self.floor)
        cause = (
            f"{100 * sensitivity:g}% sensitivity takes {needed} conformal {self.unit} of class "
            f"{self.classes[outcome]}, and there are {_word_count(cases[0].sum(), self.floor)}"
        )
        advice = f"{self.advice}, lower decision.sensitivity, or agree on a decision.threshold"
        return Gap("No risk threshold is guaranteed, so flagged is left empty", cause, advice)

    def _count_classes(self) -> Floats:
        """Each class's rows, its correct rows, and its rows as the probabilities expect them."""
        if "classes" in self.sums:
            return np.asarray(self.sums["classes"])
        rows, errors = self.sums["counts"][:, :2].sum(2).T
        return np.array([rows, rows - errors, 0 * rows])

    def _find_missed_class(self) -> str | None:
        rows, correct, _ = self._count_classes()
        missed = (rows >= max(_FEWEST_MISSED, self.floor)) & (correct == 0)
        names = listing(self.classes[k] for k in np.flatnonzero(missed).tolist())
        cause = f"the model predicts none of the conformal {self.unit} of class {names} rightly"
        return cause if missed.any() else None

    def _refuse_empty_guarantee(self, max_error: float) -> Gap | None:
        """A guarantee over all classes is empty if it can be kept by giving up on the rare ones."""
        lack = "No prediction is accepted"
        if cause := self._find_missed_class():
            return Gap(lack, cause, _NO_ACCEPTING, wants_rows=False)
        sizes = self._count_classes().max(0)
        if sizes.max() < (1 - max_error) * self.result.rows:
            return None
        cause = (
            f"always answering {self.classes[sizes.argmax()]} would also err on at most "
            f"{100 * max_error:g}% of rows, so that guarantee would protect no other class"
        )
        advice = "Set decision.per_class = true, or lower decision.max_error"
        return Gap(lack, cause, advice, wants_rows=False)


def explain_no_threshold(
    counts: Floats, candidates: Candidates, classes: Sequence[str] | None, unit: str, floor: int = 1
) -> str:
    """Say why no candidate passed. `classes` name the histograms, and `unit` their rows."""
    kinds = [f"conformal {unit} of class {name}" for name in classes or ()] or [f"conformal {unit}"]
    sizes = counts[..., 0, :].sum(-1).reshape(-1)
    needed = max(rows_for_threshold(candidates.max_error), floor)
    if sizes.min() < needed:
        there_are = f"there are {_word_count(sizes.min(), floor)}"
        return (
            f"the holdout is too small (it takes {needed} {kinds[sizes.argmin()]}, and {there_are})"
        )
    if floor > 1:  # the counts below would be those of a few blocks
        return "the model is wrong too often even on its most confident blocks of people"
    rows, errors = candidates.rows[0].astype(int), candidates.errors[0].astype(int)
    bounds = list(map(error_bound, errors, rows))
    worst = int(np.argmax(bounds))
    return (
        f"where its confidences promised most, the model got {errors[worst]} of {rows[worst]} "
        f"{kinds[worst]} wrong, so even there its error could be as high as "
        f"{math.ceil(1000 * bounds[worst]) / 10:g}%"
    )


def _word_count(count: float, floor: int) -> str:
    return f"fewer than {floor}" if count < floor and floor > 1 else f"{count:.0f}"
