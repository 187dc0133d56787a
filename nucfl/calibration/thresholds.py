"""Fitting the accept-or-refer threshold and the prediction sets on the reserved rows."""

from pydantic import BaseModel, Field

from nucfl.calibration import decisions
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.calibration.query import Federation, UnansweredError
from nucfl.calibration.statistics.scores import ReservedScores
from nucfl.config.sections import Decision


class Thresholds(BaseModel):
    """A threshold is None where it was not asked for or, with a note, cannot be promised."""

    rows: int = 0
    max_error: float | None = None
    coverage: float | None = None
    accept_threshold: float | None = None
    set_threshold: float | None = None
    sites: tuple[str, ...] = Field(default=(), exclude=True)  # those whose rows they rest on


def fit_thresholds(federation: Federation, calibrator: Calibrator, wanted: Decision) -> Thresholds:
    result = Thresholds(max_error=wanted.max_error, coverage=wanted.coverage)
    try:
        total = federation.sum(ReservedScores(calibrator=calibrator))
    except UnansweredError as cause:
        federation.note(f"No promise is given, because {cause}.")
        return result
    counts, sites = total.sums["counts"], len(total.sites)
    result.rows, result.sites = int(counts[0].sum()), total.sites
    if wanted.max_error is not None:
        result.accept_threshold = _fit_accept_threshold(federation, counts, wanted.max_error)
    if wanted.coverage is not None:
        result.set_threshold = decisions.set_threshold(counts, wanted.coverage, sites)
        if result.set_threshold is None:
            federation.note(
                f"No prediction sets are promised: {100 * wanted.coverage:g}% coverage takes "
                f"{decisions.rows_for_sets(wanted.coverage, sites)} reserved rows, and there are "
                f"{result.rows}. Raise data.holdout."
            )
    return result


def _fit_accept_threshold(federation: Federation, counts: Floats, max_error: float) -> float | None:
    rows, needed = int(counts[0].sum()), decisions.rows_for_threshold(max_error)
    threshold = decisions.accept_threshold(counts, max_error) if rows >= needed else None
    if threshold is None:
        cause = f"the holdout is too small (it takes {needed} reserved rows, and there are {rows})"
        if rows >= needed:
            cause = f"the {rows} reserved rows hold too many errors, even among the most confident"
        federation.note(
            f"No accept threshold is promised for an error of at most {100 * max_error:g}%: "
            f"{cause}. Raise data.holdout or decision.max_error."
        )
    return threshold
