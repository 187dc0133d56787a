"""A classifier's thresholds and guarantees in words, and the classes that they do not protect."""

from collections.abc import Sequence

from nucfl.evaluation.classes import ClassMetrics
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.intervals import wilson_interval
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.rule import Kind
from nucfl.tasks.wording import quote

# A model's file may be published, and must name no class for what became of fewer people.
_FEWEST_TO_KEEP = 10
_DO_NOT_PROTECT: dict[Kind, str] = {
    "accept": "The error guarantee does not protect",
    "sets": "The prediction sets do not protect",
}


def state_guarantees(
    rule: Thresholds, metrics: Metrics | None, classes: Sequence[str]
) -> list[str]:
    lines, scope = state_shortfalls(rule, metrics, classes), " in each class" * rule.per_class

    def add(kind: Kind, sentence: str) -> None:
        lines.append(f"{sentence} {state_fallback(rule, kind)}".strip())

    if rule.max_error and rule.accept_threshold is not None:
        add(
            "accept",
            f"{_word_accepting(rule, classes, warns=bool(lines))}: at most "
            f"{100 * rule.max_error:g}% of those accepted are wrong{scope}, with 95% confidence.",
        )
        if rule.needs_site:
            lines.append(
                "That does not cover all of the run's sites, so this model refers every row until "
                "a covered site is named with --site."
            )
    if rule.coverage and rule.has_sets:
        add(
            "sets",
            f"Prediction sets cover at least {100 * rule.coverage:g}% of rows{scope}, on average "
            "over holdouts.",
        )
    if rule.threshold:
        lines.append(
            f"Flag from the agreed risk of {100 * rule.threshold:g}% that a row is "
            f"{quote(classes[rule.outcome])}.{_word_point(metrics)}"
        )
    elif rule.sensitivity and rule.risk_threshold is not None:
        own = rule.flags_from(len(classes))
        risk = (
            f"the federation's risk {rule.risk_threshold:.2%}" if own is None else f"risk {own:.2%}"
        )
        add(
            "flags",
            f"Flag from {risk}: that finds at least {100 * rule.sensitivity:g}% of the cases, with "
            "95% confidence.",
        )
    return lines


def state_fallback(rule: Thresholds, kind: Kind) -> str:
    if not (rule.fallback and rule.borrows(kind)):
        return ""
    opening = "This site has too few rows for its own, so that is the federation's guarantee"
    if rule.fallback.is_covered:
        return f"{opening}: it is for the federation's mix of sites, and not for this site alone."
    return f"{opening}, which does not cover this site: none of its rows are behind it."


def _word_accepting(rule: Thresholds, classes: Sequence[str], warns: bool) -> str:
    least, chance = rule.accepts_from(len(classes)), 1 / len(classes)
    is_corrected = rule.fallback and rule.fallback.undo and rule.borrows("accept")
    confidence = "the federation's confidence" if is_corrected else "confidence"
    if max(least) <= chance:
        every = "Over all classes together, with no row referred"
        return every if warns else "Accept every prediction"
    if min(least) == max(least):
        return f"Accept from {confidence} {least[0]:.2%}"
    if len(classes) > 2:
        span = f"{max(min(least), chance):.2%} to {max(least):.2%}"
        return f"Accept from {confidence} {span}, depending on the class"
    first, second = (max(each, chance) for each in least)
    return (
        f"Accept {quote(classes[0])} from {confidence} {first:.2%}, and {quote(classes[1])} from "
        f"{second:.2%}"
    )


def _word_point(metrics: Metrics | None) -> str:
    point = metrics.clinical.at_threshold if metrics and metrics.clinical else None
    if not point or point.sensitivity is None or point.specificity is None:
        return ""
    return (
        f" That flagged {point.flagged:.0%} of the measured rows, with a sensitivity of "
        f"{point.sensitivity:.0%} and a specificity of {point.specificity:.0%}."
    )


def state_shortfalls(
    rule: Thresholds, metrics: Metrics | None, classes: Sequence[str]
) -> list[str]:
    """Give a sentence for each guarantee that some class's test rows clearly fall short of.

    Where the metrics are not at hand, the model's file still names the class.
    """
    sentences: dict[Kind, str] = {
        kind: f"{_DO_NOT_PROTECT[kind]} {quote(classes[place])}: that class's test rows fell short."
        for kind, place in rule.unprotected.items()
    }
    for kind, worst in _find_shortfalls(rule, metrics).items():
        figures = (
            f"of the accepted rows of that class, {worst.accepted_error:.0%} were wrong"
            if kind == "accept"
            else f"they held it for {worst.covered:.0%} of its {worst.rows:,} rows"
        )
        sentences[kind] = f"{_DO_NOT_PROTECT[kind]} {quote(worst.name)}: {figures}."
    advice = "With decision.per_class = true, the guarantees hold for each class."
    return [*sentences.values(), advice] if sentences else []


def find_unprotected(
    rule: Thresholds, metrics: Metrics | None, classes: Sequence[str]
) -> dict[Kind, int]:
    """The shortfalls that the model's file keeps, so that whoever uses it is warned too."""
    found = _find_shortfalls(rule, metrics, _FEWEST_TO_KEEP)
    return rule.unprotected | {kind: classes.index(each.name) for kind, each in found.items()}


def _find_shortfalls(
    rule: Thresholds, metrics: Metrics | None, fewest: int = 1
) -> dict[Kind, ClassMetrics]:
    # A guarantee for each class holds on average over holdouts, and some class will fall short.
    by_class = metrics.by_class if metrics and not rule.per_class else []
    wrong = [
        (wilson_interval(each.accepted_error * rows, rows)[0], each)
        for each in by_class
        if each.accepted_error is not None
        and (rows := round((each.accepted or 0) * each.rows)) >= fewest
    ]
    missed = [
        (1 - each.covered_interval[1], each)
        for each in by_class
        if each.covered_interval and each.rows >= fewest
    ]
    worst: dict[Kind, ClassMetrics | None] = {
        "accept": _find_worst(wrong, rule.max_error),
        "sets": _find_worst(missed, rule.coverage and 1 - rule.coverage),
    }
    return {kind: each for kind, each in worst.items() if each}


def _find_worst(
    bounds: Sequence[tuple[float, ClassMetrics]], allowed: float | None
) -> ClassMetrics | None:
    """`bounds` are the lower ends of each class's rate of failure."""
    bound, worst = max(bounds, key=lambda pair: pair[0], default=(0.0, None))
    return worst if allowed is not None and bound > allowed else None
