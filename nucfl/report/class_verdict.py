"""What averages hide: a class that is never predicted or protected, or no skill at all."""

from collections.abc import Sequence

from nucfl.errors import listing
from nucfl.evaluation.classes import BaseRate, ClassMetrics
from nucfl.evaluation.intervals import wilson_interval
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.names import quote

_MOST_NAMED = 3
# On fewer rows than this, a lead that could be chance is no news.
_FEWEST_ROWS = 30


def state_faults(by_class: Sequence[ClassMetrics], base: BaseRate | None) -> list[str]:
    """A headline and its evidence, or nothing where the model has neither fault."""
    if base is None:  # a summary of an earlier nucfl, or an audit of top labels
        return []
    present = sorted((each for each in by_class if each.rows), key=lambda each: -each.rows)
    rows, faults, evidence = sum(each.rows for each in present), [], []
    if missed := [each for each in present if not each.predicted]:
        names = listing((quote(each.name) for each in missed), most=_MOST_NAMED)
        faults.append(f"never predicts {names}")
        lost = sum(each.rows for each in missed)
        evidence.append(f"It misses every such row: {lost:,} among the {rows:,} tested.")
    accuracy = 1 - sum(each.rows * (each.error or 0) for each in present) / rows
    is_behind = accuracy <= base.accuracy + 1e-12
    # Where the rows hold one class only, no model could beat the base rate.
    if len(present) > 1 and (is_behind or (base.p_value >= 0.05 and rows >= _FEWEST_ROWS)):
        faults.append(f"{'is' if is_behind else 'may be'} no better than the base rate")
        evidence.append(
            f"It is right {accuracy:.1%} of the time; always answering {quote(base.name)} is right "
            f"{base.accuracy:.1%} of the time."
        )
    return [f"The model {', and '.join(faults)}.", " ".join(evidence)] if faults else []


def find_shortfalls(thresholds: Thresholds, by_class: Sequence[ClassMetrics]) -> list[str]:
    """A sentence for each promise that some class's test rows clearly fall short of."""
    wrong = [
        (wilson_interval(each.accepted_error * rows, rows)[0], each)
        for each in by_class
        if each.accepted_error is not None and (rows := (each.accepted or 0) * each.rows)
    ]
    missed = [(1 - each.covered_interval[1], each) for each in by_class if each.covered_interval]
    sentences = []
    if worst := _find_worst(wrong, thresholds.max_error):
        sentences.append(
            f"The error promise does not protect {quote(worst.name)}: of the accepted rows of that "
            f"class, {worst.accepted_error:.0%} were wrong."
        )
    if worst := _find_worst(missed, thresholds.coverage and 1 - thresholds.coverage):
        sentences.append(
            f"The prediction sets do not protect {quote(worst.name)}: they held it for "
            f"{worst.covered:.0%} of its {worst.rows:,} rows."
        )
    # A promise for each class holds on average over holdouts, and some class will fall short.
    if not sentences or thresholds.per_class:
        return []
    return [*sentences, "With decision.per_class = true, the promises hold for each class."]


def _find_worst(
    bounds: Sequence[tuple[float, ClassMetrics]], allowed: float | None
) -> ClassMetrics | None:
    """`bounds` are the lower ends of each class's rate of failure."""
    bound, worst = max(bounds, key=lambda pair: pair[0], default=(0.0, None))
    return worst if allowed is not None and bound > allowed else None
