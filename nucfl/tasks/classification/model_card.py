"""The parts of a model card that depend on there being one class for each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nucfl.errors import listing
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.intervals import wilson_interval
from nucfl.evaluation.risk_metrics import ClinicalMetrics
from nucfl.tasks.wording import CardParts, TextTable, quote

if TYPE_CHECKING:
    from nucfl.runs.model import Card

# With fewer of either outcome, measures of calibration are imprecise (Van Calster et al. 2016).
_FEW = 100
_HEADINGS = ("Measure", "Value", "95% interval")


def describe_for_card(card: Card, risk_class: str | None, metrics: Metrics | None) -> CardParts:
    classes, column = card.data_schema.classes, card.reading.label
    name = "the label" if column == "label" else column
    if risk_class is None:
        purpose = (
            f"It says which of {len(classes):,} classes {name} is ({listing(classes)}), and gives "
            "the probability of each."
        )
    else:
        others = listing((quote(each) for each in classes if each != risk_class), most=6)
        purpose = f"It gives the risk that {name} is {quote(risk_class)}, and not {others}."
    if metrics is None:
        return CardParts(purpose)
    rows = _list_risk_measures(metrics.clinical) if metrics.clinical else _list_measures(metrics)
    counts = {each.name: each.rows for each in metrics.by_class}
    outcomes = listing(f"{count:,} {quote(name)}" for name, count in counts.items())
    if risk := metrics.clinical:
        counts = {risk.positive: risk.observed}
        outcomes = f"{risk.observed:,} events ({risk.prevalence:.1%})"
    limits = []
    if risk and (fewest := min(risk.observed, risk.rows - risk.observed)) < _FEW:
        kind = "events" if fewest == risk.observed else "rows without the event"
        limits.append(f"It was measured on only {fewest:,} {kind}, so the figures are imprecise.")
    elif not risk and (rare := [quote(name) for name, count in counts.items() if count < _FEW]):
        limits.append(f"It was measured on under {_FEW} rows of {listing(rare, most=6)}.")
    if metrics.is_risk and not risk:
        limits.append("Its AUROC, and its observed against predicted risk, could not be reported.")
    return CardParts(purpose, outcomes, TextTable(_HEADINGS, list(rows)), limits)


def _list_risk_measures(risk: ClinicalMetrics) -> Iterator[list[str]]:
    named = {
        "auroc": "AUROC: how often a case has a higher risk than a non-case (0.5 is chance)",
        "observed_to_expected": "Observed to expected events (ideally 1)",
        "slope": "Calibration slope (ideally 1; under 1, risks are too extreme)",
        "intercept": "Calibration intercept (ideally 0; over 0, risks are too low)",
    }
    for key, name in named.items():
        yield _row(name, getattr(risk, key), getattr(risk, f"{key}_interval"), "z.2f")
    if point := risk.at_threshold:
        named = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV"}
        for key, name in (named | {"npv": "NPV"}).items():
            interval = getattr(point, f"{key}_interval")
            yield _row(f"{name} of the flag", getattr(point, key), interval, ".0%")


def _list_measures(metrics: Metrics) -> Iterator[list[str]]:
    final = metrics.final
    # However alike one person's rows are, they tell as much as one row.
    people, noise = final.get("people") or final["count"], 2 * final.get("privacy_noise", 0)
    low, high = wilson_interval(min(1, max(0, final["accuracy"])) * people, people)
    interval = max(0, low - noise), min(1, high + noise)
    name = "Accuracy"
    if base := metrics.base_rate:
        name += f" (always saying {quote(base.name)} gives {base.accuracy:.1%})"
    yield _row(name, final["accuracy"], interval, ".1%")
    floor = f" (chance alone gives {final['noise_floor']:.1%})" if "noise_floor" in final else ""
    name = f"Calibration error: the gap between confidence and accuracy{floor}"
    yield _row(name, final["ece"], final.get("ece_interval"), ".1%")


def _row(name: str, value: float | None, interval: Sequence[float] | None, style: str) -> list[str]:
    ends = " to ".join(format(end, style) for end in interval or ())
    return [name, "not estimable" if value is None else format(value, style), ends]
