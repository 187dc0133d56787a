"""The plots of a time to an event, and of each of several findings."""

from matplotlib.figure import Figure

from nucfl.evaluation.survival import SurvivalMetrics
from nucfl.report.drawing import COLOURS, GREY, canvas
from nucfl.tasks.wording import label

_MOST_NAMED = 6


def plot_kaplan_meier(metrics: SurvivalMetrics) -> Figure | None:
    if not (metrics.curve and metrics.curve.times):
        return None
    figure, axes = canvas(3.4)
    is_named = len(metrics.site_curves) <= _MOST_NAMED
    for place, (name, own) in enumerate(metrics.site_curves.items()):
        colour, legend = (COLOURS[place], label(name, 16)) if is_named else (GREY, None)
        risks = [100 * risk for risk in (0, *own.risks)]
        axes.plot([0, *own.times], risks, linewidth=0.9, alpha=0.7, color=colour, label=legend)
    times, (lows, highs) = (
        [0, *metrics.curve.times],
        zip((0, 0), *metrics.curve.intervals, strict=True),
    )
    low, high, risks = ([100 * v for v in own] for own in (lows, highs, (0, *metrics.curve.risks)))
    axes.fill_between(times, low, high, color="black", alpha=0.15, linewidth=0)
    axes.plot(times, risks, "o-", color="black", markersize=3, label="All sites")
    axes.set(xlabel="Time", ylabel="Have had the event (%)", xlim=(0, None), ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    return figure
