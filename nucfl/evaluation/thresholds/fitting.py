"""A model's decision thresholds, fitted to summed histograms of the conformal split's scores.

Each gives one guarantee: a bound on the error of accepted rows, the coverage of prediction sets,
or the sensitivity of a risk threshold.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.core import Arrays, Federation, UnansweredError
from nucfl.errors import listing
from nucfl.evaluation.scores import EDGES, ConformalScores, at_or_above
from nucfl.evaluation.thresholds.rule import Guarantees, Thresholds

CONFIDENCE_LEVEL = 0.95


def error_bound(errors: float, rows: float) -> float:
    """The one-sided Clopper-Pearson upper bound on an error rate."""
    from scipy.special import betaincinv

    return 1.0 if errors >= rows else float(betaincinv(errors + 1, rows - errors, CONFIDENCE_LEVEL))


def rows_for_threshold(max_error: float) -> int:
    """The fewest rows that can support the guarantee, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log1p(-max_error))


def rows_for_sets(coverage: float, sites: int) -> int:
    return math.ceil(round(coverage * sites / (1 - coverage), 9))


def set_threshold(counts: Floats, coverage: float, sites: int) -> float | None:
    """The probability from which a class joins the set (Lu et al. 2023); None if rows are too few.

    Taking the lower edge of the quantile's cell can only make the sets larger.
    """
    covered = at_or_above(counts[2])
    rank = math.ceil(round(coverage * (covered[0] + sites), 9))
    return float(EDGES[covered >= rank][-1]) if rank <= covered[0] else None


def class_set_thresholds(counts: Floats, coverage: float) -> list[float]:
    """For each class, the probability from which it joins the set: 0 if its rows are too few.

    Which site a row of one class comes from is a matter of chance, so the pooled rows are one
    sample of that class in the federation, and need no allowance for the number of sites.
    """
    return [set_threshold(own, coverage, 1) or 0.0 for own in counts]


def sensitivity_threshold(counts: Floats, sensitivity: float) -> float | None:
    """The highest risk threshold that finds this share of positives, with 95% confidence.

    `counts` are the positive class's histograms. Misses only grow with the threshold, so trying
    every threshold is still one test.
    """
    found = at_or_above(counts[2])
    threshold = None
    for edge, hits in zip(EDGES, found, strict=True):
        if error_bound(found[0] - hits, found[0]) > 1 - sensitivity:
            break
        threshold = float(edge)
    return threshold


# The walk starts where this many errors would still pass, so that one unlucky row cannot end it.
_SPARE_ERRORS = 3


def _first_cell(rows: Floats, max_error: float) -> int:
    """The highest cell to test, or -1. It depends on confidences alone, never on errors."""
    spare = max(
        (k for k in range(_SPARE_ERRORS + 1) if error_bound(k, rows[0] / 2) <= max_error), default=0
    )
    return sum(error_bound(spare, count) <= max_error for count in rows) - 1


def _count_accepted(
    counts: Floats, straddling: Floats | None, max_error: float
) -> tuple[Floats, int]:
    """Each table's rows and errors that count as accepted at each edge, and the first to test."""
    from scipy.special import betaincinv

    counts = counts.reshape(-1, 3, len(EDGES))
    above = at_or_above(counts)[:, :2]
    first = min(_first_cell(rows, max_error) for rows in above[:, 0])
    if straddling is None or first < 0 or not straddling.any():
        return above, first
    # Near the top, blocks that straddle outweigh the whole ones, and would end the walk at once. So
    # it starts where the confidences alone, taken at their word, promise the lowest bound.
    straddling = straddling.reshape(-1, 2, len(EDGES))
    correct = at_or_above(counts[:, 0] * EDGES)
    errors = above[:, 0] - correct + straddling[:, 0] * (1 - EDGES)
    bounds = betaincinv(errors + 1, correct, CONFIDENCE_LEVEL)[:, : first + 1].max(0)
    return above + straddling[:, 1:], int(np.nan_to_num(bounds, nan=1).argmin())


def accept_threshold(
    counts: Floats, max_error: float, straddling: Floats | None = None
) -> float | None:
    """The lowest confidence at which to accept, or None if the rows support no guarantee.

    `counts` are `histograms`, or one for each class. Thresholds are tested from high to low until
    one fails for some class, so the whole walk is one 95% test.
    """
    (above, first), threshold = _count_accepted(counts, straddling, max_error), None
    for cell in range(first, -1, -1):
        if any(error_bound(errors, rows) > max_error for rows, errors in above[:, :, cell]):
            break
        threshold = float(EDGES[cell])
    return threshold


def explain_no_threshold(
    counts: Floats,
    max_error: float,
    classes: Sequence[str] | None,
    unit: str,
    straddling: Floats | None = None,
    floor: int = 1,
) -> str:
    """Say why there is no threshold. `classes` name the histograms, and `unit` their rows."""
    above, cell = _count_accepted(counts, straddling, max_error)
    kinds = [f"conformal {unit} of class {name}" for name in classes or ()] or [f"conformal {unit}"]
    fewest, needed = int(above[:, 0, 0].argmin()), max(rows_for_threshold(max_error), floor)
    if (found := int(above[fewest, 0, 0])) < needed:
        there_are = f"there are {_word_count(found, floor)}"
        return f"the holdout is too small (it takes {needed} {kinds[fewest]}, and {there_are})"
    if floor > 1:  # the counts below would be those of a few blocks
        return "the model is wrong too often even on its most confident blocks of people"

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
            f". The {surest} most confident would pass alone, but picking them once their errors "
            "are known would void the 95% confidence"
        )
    return cause


def _word_count(count: float, floor: int) -> str:
    return f"fewer than {floor}" if count < floor and floor > 1 else f"{count:.0f}"


def fit_thresholds(
    federation: Federation,
    calibrator: Calibrator,
    wanted: Guarantees,
    classes: Sequence[str],
    advice: str = "Raise data.holdout",
) -> Thresholds:
    """Each guarantee that is wanted gets its threshold, or else a note that says why not.

    `advice` tells the user how to get more conformal rows.
    """
    result = Thresholds(**wanted.model_dump(include=set(Guarantees.model_fields)))
    result.risk_threshold = result.threshold
    if not result.wanted:
        return result
    by_class = wanted.per_class or wanted.sensitivity is not None
    try:
        total = federation.sum(ConformalScores(calibrator=calibrator, per_class=by_class))
    except UnansweredError as cause:
        federation.note(f"No guarantee is given, because {cause}.")
        result.lacks_guarantee = True
        return result
    counts, result.sites = total.sums["counts"], total.sites
    result.rows = int(counts[..., 0, :].sum())
    result.class_rows = counts[:, 0].sum(1).astype(int).tolist() if by_class else None
    for note in _set_thresholds(result, total.sums, classes, advice, federation.floor):
        federation.note(note)
        result.lacks_guarantee = True
    result.hide_counts(federation.floor)
    return result


def _set_thresholds(
    result: Thresholds, sums: Arrays, classes: Sequence[str], advice: str, floor: int
) -> Iterator[str]:
    """Set each threshold that was asked for, and yield a note where the rows cannot support it."""
    counts, straddling, unit = sums["counts"], sums["straddling"], result.unit
    pooled = counts.sum(0) if result.class_rows else counts
    if result.class_rows:  # a threshold from a class of a few people would describe them
        counts = counts * (np.array(result.class_rows) >= floor)[:, None, None]
    if (max_error := result.max_error) is not None:
        tested, names = (counts, classes) if result.per_class else (pooled, None)
        if result.class_rows and not result.per_class:
            straddling = straddling.sum(0)
        result.accept_threshold = accept_threshold(tested, max_error, straddling)
        if result.accept_threshold is None:
            cause = explain_no_threshold(tested, max_error, names, unit, straddling, floor)
            yield (
                f"No accept threshold can guarantee an error of at most {100 * max_error:g}%: "
                f"{cause}. {advice} or raise decision.max_error."
            )
    if (coverage := result.coverage) is not None and result.per_class:
        result.class_thresholds = class_set_thresholds(counts, coverage)
        needed = max(rows_for_sets(coverage, 1), floor)
        if rare := [name for k, name in enumerate(classes) if counts[k, 0].sum() < needed]:
            yield (
                f"Every prediction set holds {listing(rare)}: {100 * coverage:g}% coverage of a "
                f"class takes {needed} of its conformal {unit}, and there are fewer. {advice}."
            )
    elif coverage is not None:
        result.set_threshold = set_threshold(pooled, coverage, len(result.sites))
        if result.set_threshold is None:
            yield (
                f"No prediction sets are guaranteed: {100 * coverage:g}% coverage takes "
                f"{rows_for_sets(coverage, len(result.sites))} conformal {unit}, and there are "
                f"{result.rows}. {advice}."
            )
    if (sensitivity := result.sensitivity) is not None and result.positive is not None:
        cases = counts[result.positive]
        result.risk_threshold = sensitivity_threshold(cases, sensitivity)
        if result.risk_threshold is None:
            yield (
                f"No risk threshold is guaranteed, so every row is flagged: {100 * sensitivity:g}% "
                f"sensitivity takes {max(rows_for_threshold(1 - sensitivity), floor)} conformal "
                f"{unit} of class {classes[result.positive]}, and there are "
                f"{_word_count(cases[0].sum(), floor)}. {advice} or lower decision.sensitivity."
            )
