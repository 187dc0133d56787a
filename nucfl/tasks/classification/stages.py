"""The finished model beside its baselines, and what each stage of a run added."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nucfl.calibration.posthoc import posthoc_method
from nucfl.evaluation.baselines import PREVALENCE, REGRESSION, UNCALIBRATED, Baseline
from nucfl.evaluation.evaluator import Metrics
from nucfl.tasks.wording import TextTable, quote

if TYPE_CHECKING:
    from nucfl.runs.records import Summary

_TITLES = {
    PREVALENCE: "The prevalence alone",
    REGRESSION: "The regression alone",
    UNCALIBRATED: "Before calibration",
}
_ROUNDING = 1e-6


def tabulate_baselines(metrics: Metrics, summary: Summary | None = None) -> TextTable | None:
    """With a run's `summary`, the footnote says what each of its stages added."""
    if not (baselines := metrics.baselines):
        return None
    last = list(baselines.values())[-1]
    rows, before, final = [], None, last.log_loss - last.gain
    for name, baseline in baselines.items():
        # A stage that changed nothing would repeat the row above it.
        if before is None or abs(baseline.log_loss - before) > _ROUNDING:
            rows.append([_TITLES[name], f"{baseline.log_loss:.4f}", _format_lead(baseline)])
        before = baseline.log_loss
    measure = f"the risk of {quote(metrics.risk_of)}" if metrics.risk_of else "all classes"
    return TextTable(
        ["Model", "Log loss", "This model's lead (95% interval)"],
        [*rows, ["This model", f"{final:z.4f}", ""]],
        caption=f"The log loss of {measure}, on the same rows. Lower is better.",
        footnote=" ".join(_state_stages(summary, final)) if summary else "",
    )


def _format_lead(baseline: Baseline) -> str:
    if abs(baseline.gain) <= _ROUNDING:
        return "none"
    interval = " ({:z.4f} to {:z.4f})".format(*ends) if (ends := baseline.gain_interval) else ""
    return f"{baseline.gain:z.4f}{interval}"


def _state_stages(summary: Summary, final: float) -> list[str]:
    losses = {name: baseline.log_loss for name, baseline in summary.baselines.items()}
    start, trained = losses.get(PREVALENCE), losses.get(UNCALIBRATED, final)
    first = "Training" if (regression := losses.get(REGRESSION)) is None else "The regression"
    first, sentences = "The given model" if summary.given else first, []
    if start is not None:
        sentences.append(_state_change(first, start, trained if regression is None else regression))
    if regression is not None and summary.rounds:
        share = 1.0 if summary.network_share is None else summary.network_share
        if share and summary.kept_round:
            kept = f"The network of round {summary.kept_round}, kept at {share:.0%} of its output,"
            sentences.append(_state_change(kept, regression, trained))
        else:
            sentences.append("A network was tried, and left out: held-out rows did not favour it.")
    if summary.posthoc and UNCALIBRATED in losses:
        method = posthoc_method(summary.posthoc.method).title
        sentences.append(_state_change(method[0].upper() + method[1:], trained, final))
    return sentences


def _state_change(stage: str, before: float, after: float) -> str:
    if not (change := round(before - after, 4)):
        return f"{stage} left the log loss as it was."
    return f"{stage} {'lowered' if change > 0 else 'raised'} the log loss by {abs(change):.4f}."
