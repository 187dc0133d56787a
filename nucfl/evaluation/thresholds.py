"""Fitting the thresholds behind the promises, on the reserved rows."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.core.request import Federation, UnansweredError
from nucfl.errors import listing
from nucfl.evaluation import decisions
from nucfl.evaluation.acceptance import accept_threshold, explain_no_threshold
from nucfl.evaluation.rule import Rule
from nucfl.evaluation.statistics.scores import ReservedScores


class Guarantees(BaseModel):
    """What is asked for: the keys of [decision], and what they depend on."""

    max_error: float | None = None
    coverage: float | None = None
    per_class: bool = False
    sensitivity: float | None = None
    positive: int | None = None
    grouped: bool = False  # the reserved rows are then one for each group

    @property
    def wanted(self) -> bool:
        return bool(self.max_error or self.coverage or self.sensitivity)

    @property
    def unit(self) -> str:
        return "groups" if self.grouped else "rows"


class Thresholds(Rule, Guarantees):
    """A threshold is None where it was not asked for or, with a note, cannot be promised."""

    rows: int = 0
    class_rows: list[int] | None = None  # where a promise rests on the rows of single classes
    sites: tuple[str, ...] = Field(default=(), exclude=True)  # those whose rows they rest on

    def thresholds(self) -> dict[str, object]:
        """These fields alone, for a model's card or a summary."""
        return self.model_dump(include=set(Thresholds.model_fields))


def fit_thresholds(
    federation: Federation, calibrator: Calibrator, wanted: Guarantees, classes: Sequence[str]
) -> Thresholds:
    result = Thresholds(**wanted.model_dump(include=set(Guarantees.model_fields)))
    if not result.wanted:
        return result
    by_class = wanted.per_class or wanted.sensitivity is not None
    try:
        total = federation.sum(ReservedScores(calibrator=calibrator, per_class=by_class))
    except UnansweredError as cause:
        federation.note(f"No promise is given, because {cause}.")
        return result
    counts = total.sums["counts"]
    pooled = counts.sum(0) if by_class else counts
    result.rows, result.sites = int(pooled[0].sum()), total.sites
    result.class_rows = counts[:, 0].sum(1).astype(int).tolist() if by_class else None

    reasons = [
        _fit_acceptance(result, counts if wanted.per_class else pooled, classes),
        _fit_class_sets(result, counts, classes) if wanted.per_class else _fit_sets(result, pooled),
        _fit_sensitivity(result, counts, classes),
    ]
    for reason in filter(None, reasons):
        federation.note(reason)
    return result


# Each of these sets its threshold if it was asked for, and returns a note if it falls short.


def _fit_acceptance(result: Thresholds, counts: Floats, classes: Sequence[str]) -> str | None:
    if (max_error := result.max_error) is None:
        return None
    result.accept_threshold = accept_threshold(counts, max_error)
    if result.accept_threshold is not None:
        return None
    names = classes if result.per_class else None
    return (
        f"No accept threshold is promised for an error of at most {100 * max_error:g}%: "
        f"{explain_no_threshold(counts, max_error, names, result.unit)}. "
        "Raise data.holdout or decision.max_error."
    )


def _fit_sets(result: Thresholds, counts: Floats) -> str | None:
    if (coverage := result.coverage) is None:
        return None
    result.set_threshold = decisions.set_threshold(counts, coverage, len(result.sites))
    if result.set_threshold is not None:
        return None
    return (
        f"No prediction sets are promised: {100 * coverage:g}% coverage takes "
        f"{decisions.rows_for_sets(coverage, len(result.sites))} reserved {result.unit}, and there "
        f"are {result.rows}. Raise data.holdout."
    )


def _fit_class_sets(result: Thresholds, counts: Floats, classes: Sequence[str]) -> str | None:
    if (coverage := result.coverage) is None:
        return None
    result.class_thresholds = decisions.class_set_thresholds(counts, coverage)
    needed = decisions.rows_for_sets(coverage, 1)
    rare = [name for name, own in zip(classes, counts, strict=True) if own[0].sum() < needed]
    if not rare:
        return None
    return (
        f"Every prediction set holds {listing(rare)}: {100 * coverage:g}% coverage of a class "
        f"takes {needed} of its reserved {result.unit}, and there are fewer. Raise data.holdout."
    )


def _fit_sensitivity(result: Thresholds, counts: Floats, classes: Sequence[str]) -> str | None:
    if (sensitivity := result.sensitivity) is None or result.positive is None:
        return None
    own = counts[result.positive]
    result.risk_threshold = decisions.sensitivity_threshold(own, sensitivity)
    if result.risk_threshold is not None:
        return None
    return (
        f"No risk threshold is promised, so every row is flagged: {100 * sensitivity:g}% "
        f"sensitivity takes {decisions.rows_for_threshold(1 - sensitivity)} reserved "
        f"{result.unit} of class {classes[result.positive]}, and there are {own[0].sum():.0f}. "
        "Raise data.holdout or lower decision.sensitivity."
    )
