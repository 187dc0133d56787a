"""The page of a look, with a plot of each measure over the looks."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nucfl.evaluation.reference import Estimate
from nucfl.report.drawing import AFTER, BEFORE, GREY, Gallery, canvas
from nucfl.report.html import write_html
from nucfl.runs.model import Card
from nucfl.use.monitor.checks import FALSE_ALARMS
from nucfl.use.monitor.findings import Findings, MeasureCheck
from nucfl.use.monitor.wording import judge, tabulate_measures, word_estimate

_MOST_INPUTS = 100


def write_page(findings: Findings, card: Card, out: Path) -> None:
    with Gallery(out / "plots") as gallery:
        plots = [(c, gallery.add(c.key, _plot_looks(c, findings))) for c in findings.measures]
    whose = f"The model for {findings.site}" if findings.site else "The federation's model"
    write_html(
        out / "report.html",
        "monitor.html",
        title=f"{whose}, on {findings.file}",
        identity=card.identity,
        findings=findings,
        verdict=judge(findings),
        measures=tabulate_measures(findings),
        plots=plots,
        word_estimate=word_estimate,
        false_alarms=FALSE_ALARMS,
        most_inputs=_MOST_INPUTS,
    )


def _plot_looks(check: MeasureCheck, findings: Findings) -> Figure | None:
    """A look that an earlier release made has no measures, and so no point."""
    looks = {
        number: look.measures[check.key]
        for number, look in enumerate(findings.looks, 1)
        if check.key in look.measures
    }
    own, so_far = (
        np.array([_unpack(getattr(figures, name)) for figures in looks.values()]).reshape(-1, 3).T
        for name in ("this_look", "so_far")
    )
    if np.isnan([own, so_far]).all():
        return None
    numbers, (figure, axes) = np.array(list(looks)), canvas(3.3)
    limits = np.array([figures.allowed for figures in looks.values()], float)
    # A small look's interval can be far too wide to set the scale.
    shown = [*own[0], *so_far[0], *so_far[1:, -1], *limits.ravel(), _unpack(check.reference)[0]]
    low, high = np.nanmin(shown), np.nanmax(shown)
    bottom, top = low - 0.2 * (high - low) - 0.01, high + 0.2 * (high - low) + 0.01
    edges = np.column_stack([numbers - 0.5, numbers + 0.5]).ravel()
    band = np.where(np.isnan(limits), [bottom, top], limits).repeat(2, 0).T
    axes.fill_between(edges, *band, color=AFTER, alpha=0.12, linewidth=0, label="Allowed")
    if check.reference:
        axes.axhline(check.reference.value, color=GREY, linestyle="--", lw=1, label="Reference")
    axes.plot(numbers, so_far[0], color="black", marker="_", linewidth=1.2, label="So far")
    raised = np.array([figures.departure is not None for figures in looks.values()])
    for among, colour, mark, name in (
        (~raised, AFTER, "o", "Look"),
        (raised, BEFORE, "D", "Alarm"),
    ):
        if among.any():
            axes.vlines(numbers[among], *own[1:, among], color=colour, linewidth=1.2)
            axes.plot(numbers[among], own[0, among], mark, color=colour, markersize=5, label=name)
    axes.set(title=check.name, xlabel="Look", xlim=edges[[0, -1]], ylim=(bottom, top))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if check.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=5, columnspacing=0.8, handlelength=1.3)
    return figure


def _unpack(estimate: Estimate | None) -> list[float]:
    return [estimate.value, *estimate.interval] if estimate else [np.nan] * 3
