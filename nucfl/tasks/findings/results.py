"""Joining the findings' own metrics into those of their model, and wording them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nucfl.errors import listing
from nucfl.evaluation.evaluator import Measurement, Metrics
from nucfl.evaluation.risk_metrics import FEWEST_OUTCOMES, ClinicalMetrics
from nucfl.tasks.classification import verdict
from nucfl.tasks.wording import TextTable, Verdict, label, percent, quote

_AVERAGED = ("accuracy", "confidence", "ece", "sce", "nll", "brier")
_LEVEL = 0.05


def join_metrics(findings: Mapping[str, Metrics | None]) -> Metrics | None:
    """None if no finding was measured."""
    if not (measured := [own for own in findings.values() if own]):
        return None
    is_calibrated = any(own.calibrated for own in measured)
    return Metrics(
        raw=_average([own.raw for own in measured]),
        calibrated=_average([own.final for own in measured]) if is_calibrated else None,
        risk_of="each finding",
        findings=dict(findings),
        changed_predictions=None,
    )


def _average(stages: list[Measurement]) -> Measurement:
    means: dict[str, Any] = {key: float(np.mean([own[key] for own in stages])) for key in _AVERAGED}
    return means | {"count": max(own["count"] for own in stages)}


def list_judged(metrics: Metrics) -> dict[str, ClinicalMetrics]:
    """The findings that have enough cases, and enough others, for their figures to mean much."""
    risks = {name: own.clinical for name, own in metrics.findings.items() if own and own.clinical}
    return {
        name: own
        for name, own in risks.items()
        if min(own.observed, own.rows - own.observed) >= FEWEST_OUTCOMES
    }


def tabulate(metrics: Metrics, is_brief: bool = False) -> TextTable:
    """A brief one fits a terminal, and has no intervals or thresholds."""
    judged, rows = list_judged(metrics), []
    has_flags = not is_brief and any(own.at_threshold for own in judged.values())
    headings = ["Finding", "Rows", "Cases", "Observed", "Predicted", "AUROC", "Slope"]
    headings += ["Flagged from", "Sensitivity", "Specificity"] * has_flags
    for name in metrics.findings:
        cells = ["", "too few"]
        if own := judged.get(name):
            cells = [
                f"{own.rows:,}",
                f"{own.observed:,}",
                *map(percent, (own.prevalence, own.mean_risk)),
            ]
            for value, interval in (
                (own.auroc, own.auroc_interval),
                (own.slope, own.slope_interval),
            ):
                cells.append(_word(value, None if is_brief else interval))
            if has_flags and (point := own.at_threshold):
                cells += map(percent, (point.threshold, point.sensitivity, point.specificity))
        rows.append([label(name), *cells, *[""] * (len(headings) - len(cells) - 1)])
    footnote = (
        "Each finding is measured on the rows for which it is known. "
        f"Its figures take {FEWEST_OUTCOMES} such rows with it, and as many without."
    ) + " Brackets hold 95% intervals." * (not is_brief)
    return TextTable(headings, rows, footnote=footnote)


def tabulate_for_card(metrics: Metrics) -> TextTable | None:
    rows = [
        [f"AUROC of {label(name)}", f"{own.auroc:.2f}", "{:.2f} to {:.2f}".format(*interval)]
        for name, own in list_judged(metrics).items()
        if own.auroc is not None and (interval := own.auroc_interval)
    ]
    return TextTable(["Measure", "Value", "95% interval"], rows) if rows else None


def _word(value: float | None, interval: tuple[float, float] | None) -> str:
    bounds = " ({:.2f} to {:.2f})".format(*interval) if interval else ""
    return "" if value is None else f"{value:.2f}{bounds}"


def judge(metrics: Metrics) -> Verdict:
    """The findings share the chance of a false warning."""
    judged, count = list_judged(metrics), len(metrics.findings)
    few = [name for name in metrics.findings if name not in judged]
    lines = [f"Too few cases were measured to judge {listing(few, most=8)}."] * bool(few)
    if not judged:
        return Verdict(lines, is_unproven=True)
    ranks = {n: own.auroc_interval[0] > 0.5 for n, own in judged.items() if own.auroc_interval}
    unproven = [name for name in judged if not ranks.get(name)]
    wrong = [
        f"The risk of {quote(name)} is too {'low' if own.prevalence > own.mean_risk else 'high'}: "
        f"{own.mean_risk:.1%} on average, against {own.prevalence:.1%} observed."
        for name, own in judged.items()
        if own.p_value < _LEVEL / len(judged)
    ]
    for name, own in judged.items():
        sites = {site: each for site, each in own.sites.items() if each}
        if off := [
            s for s, each in sites.items() if each.p_value < _LEVEL / len(judged) / len(sites)
        ]:
            lines.append(f"The mean risk of {quote(name)} is off at {listing(off, most=6)}.")
    first = f"The model ranks {sum(ranks.values())} of {count} findings better than chance."
    lines = [*wrong, first, *lines]
    lines += [f"These rows do not show that it can rank {listing(unproven, most=8)}."] * bool(
        unproven
    )
    lines += ["No judged finding's mean risk is measurably off overall."] * (not wrong)
    aurocs = [own.auroc for own in judged.values() if own.auroc is not None]
    details = [f"The mean AUROC of {len(aurocs)} findings is {np.mean(aurocs or [0]):.2f}."]
    faults = state_faults(metrics)
    return Verdict(
        lines, details * bool(aurocs), bool(wrong or faults), faults, not any(ranks.values())
    )


def state_faults(metrics: Metrics | None) -> list[str]:
    """One finding without skill leaves the others of use, so it is a fault only if all lack it."""
    parts = [metrics.findings[name] for name in list_judged(metrics)] if metrics else []
    if parts and all(map(verdict.state_faults, parts)):
        return ["The model is of no use: it does no better than the prevalence for any finding."]
    return []
