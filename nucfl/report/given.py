"""How a given model did as it came, which is its validation, beside its recalibration."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.risk_metrics import RiskMetrics
from nucfl.report.drawing import Gallery
from nucfl.report.plots import plot_places, plot_risk_curve
from nucfl.runs.model import SiteSummary
from nucfl.runs.records import Summary
from nucfl.tasks import Task, task_of
from nucfl.tasks.wording import TextTable, Verdict

_AS_GIVEN = "As given"


def judge_as_given(task: Task, metrics: Metrics) -> Verdict:
    """No site has corrected it yet, so a gap at one site counts against it."""
    verdict = task.judge(metrics, "", delivered=False)
    lead = f"{_AS_GIVEN}, {verdict.headline[0].lower()}{verdict.headline[1:]}"
    if verdict.faults:
        return replace(verdict, faults=[lead, *verdict.faults[1:]])
    return replace(verdict, findings=[lead, *verdict.findings[1:]])


def describe_given(
    gallery: Gallery,
    task: Task,
    given: Metrics | None,
    after: Metrics | None,
    own: Mapping[str, SiteSummary] | None = None,
) -> dict[str, Any] | None:
    """`after` is None where nothing was fitted. `own` are a run's simulated sites."""
    if given is None:
        return None
    clinical = given.clinical
    sites = sorted(clinical.sites.items() if clinical else (), key=_by_evidence)
    # Without a recalibration, the page's usual sections are about the model as given.
    figures = {
        "given-risk-curve": plot_risk_curve(clinical.curve) if clinical and after else None,
        "given-risk-by-site": plot_places({n: s for n, s in sites if s}) if after else None,
    }
    corrected = {name: site.own.clinical for name, site in (own or {}).items() if site.own}
    return {
        "verdict": judge_as_given(task, given),
        "metrics": given,
        "after": after,
        "stages": _list_stages(given, after) if after else [],
        "sites": sites,
        "corrected": [(name, corrected[name]) for name, _ in sites if corrected.get(name)],
        "plots": {name: gallery.add(name, figure) for name, figure in figures.items()},
    }


def _by_evidence(site: tuple[str, RiskMetrics | None]) -> float:
    return site[1].p_value if site[1] else 2


def _list_stages(given: Metrics, after: Metrics | None) -> list[tuple[str, RiskMetrics]]:
    stages = {_AS_GIVEN: given.clinical, "Recalibrated": after and after.clinical}
    return [(name, risks) for name, risks in stages.items() if risks]


def state_given(summary: Summary) -> list[str | TextTable]:
    """For the terminal, before the lines about the recalibrated model."""
    if not (summary.given and (given := summary.given.metrics)):
        return []
    after = summary.metrics if summary.posthoc else None
    lines: list[str | TextTable] = []
    if after:
        lines += judge_as_given(task_of(summary), given).lines
    if stages := _list_stages(given, after):
        headings = ["", "Rows", "Predicted", "Observed", "O/E", "Slope", "Intercept", "AUROC"]
        lines.append(TextTable(headings, [[name, *_tabulate(risks)] for name, risks in stages]))
    return [*lines, "After recalibration:" if after else f"{_AS_GIVEN}:"]


def _tabulate(risks: RiskMetrics) -> list[str]:
    values = risks.observed_to_expected, risks.slope, risks.intercept, risks.auroc
    return [
        f"{risks.rows:,}",
        *(f"{share:.1%}" for share in (risks.mean_risk, risks.prevalence)),
        *("" if value is None else f"{value:z.3f}" for value in values),
    ]
