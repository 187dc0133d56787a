"""The risk curve, measures by threshold, net benefit, and predicted against observed by place."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nucfl.calibration.metrics import Floats
from nucfl.evaluation.clinical.measures import Agreement, OperatingPoint
from nucfl.evaluation.clinical.metrics import ClinicalMetrics
from nucfl.report.drawing import AFTER, BEFORE, COLOURS, GREY, canvas
from nucfl.tasks.wording import label

_MOST_PLACES = 30


def plot_risk_curve(curve: Sequence[Agreement]) -> Figure:
    risk, observed, low, high = _to_percent(curve)
    figure, axes = canvas(height=4)
    limit = min(100, 1.1 * max(high.max(), risk.max()))
    axes.plot([0, limit], [0, limit], "--", color=GREY, linewidth=1)
    axes.vlines(risk, low, high, color=AFTER, alpha=0.35, linewidth=2)
    axes.plot(risk, observed, "o", color=AFTER, markersize=5, clip_on=False)
    axes.text(0.03, 0.97, "risk too low", color=GREY, va="top", transform=axes.transAxes)
    axes.text(0.97, 0.03, "risk too high", color=GREY, ha="right", transform=axes.transAxes)
    axes.set(xlabel="Predicted risk (%)", ylabel="Observed (%)", xlim=(0, limit), ylim=(0, limit))
    return figure


def plot_places(places: Mapping[str, Agreement]) -> Figure | None:
    """Plot the mean risk beside the observed share, for the sites or subgroups that come first."""
    names = list(places)[:_MOST_PLACES]
    if len(names) < 2:
        return None
    risk, observed, low, high = _to_percent([places[name] for name in names])
    figure, axes = canvas(height=1.3 + 0.3 * len(names))
    lines = np.arange(len(names))
    axes.hlines(lines, low, high, color=AFTER, alpha=0.35, linewidth=3)
    axes.plot(observed, lines, "o", color=AFTER, label="Observed", clip_on=False)
    axes.plot(risk, lines, "x", color=BEFORE, markeredgewidth=2, label="Predicted", clip_on=False)
    axes.set_yticks(lines, [label(name, 22) for name in names], fontsize=9)
    axes.set(xlabel="Percent of rows", ylim=(len(names) - 0.5, -0.5))
    axes.set_xlim(0, min(100, 1.1 * max(high.max(), risk.max())))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def plot_thresholds(clinical: ClinicalMetrics) -> Figure:
    figure, axes = canvas(height=3.6)
    points = _useful_points(clinical)
    names = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
    for (key, name), colour in zip(names.items(), COLOURS, strict=False):
        _draw_band(axes, points, key, name, colour)
    axes.set(ylabel="Percent", ylim=(0, 101))
    _finish(figure, axes, points, clinical.at_threshold)
    return figure


def plot_net_benefit(clinical: ClinicalMetrics) -> Figure:
    figure, axes = canvas(height=3.6)
    points = _useful_points(clinical)
    _draw_band(axes, points, "net_benefit", "Follow the model", AFTER)
    thresholds, of_all = 100 * np.array([(p.threshold, p.net_benefit_of_all) for p in points]).T
    axes.plot(thresholds, of_all, color=BEFORE, label="Act on all")
    axes.axhline(0, color="black", linewidth=1, label="Act on none")
    top = 105 * clinical.prevalence_interval[1]
    axes.set(ylabel="Net benefit, in cases per 100 rows", ylim=(-0.15 * top, top))
    _finish(figure, axes, points, clinical.at_threshold)
    return figure


def _to_percent(places: Sequence[Agreement]) -> Floats:
    rows = [(each.mean_risk, each.prevalence, *each.prevalence_interval) for each in places]
    return np.asarray(100 * np.transpose(rows))


def _useful_points(clinical: ClinicalMetrics) -> list[OperatingPoint]:
    """Beyond the highest risk that the model gives, every threshold has the same result."""
    flagging = sum(point.flagged > 0 for point in clinical.thresholds)
    return clinical.thresholds[: max(10, flagging + 2)]


def _draw_band(
    axes: Axes, points: Sequence[OperatingPoint], key: str, name: str, colour: str
) -> None:
    rows = [
        (point.threshold, getattr(point, key), *(getattr(point, f"{key}_interval") or (None, None)))
        for point in points
    ]
    thresholds, values, low, high = 100 * np.array(rows, dtype=np.float64).T  # None is not drawn
    axes.fill_between(thresholds, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(thresholds, values, color=colour, label=name)


def _finish(
    figure: Figure, axes: Axes, points: Sequence[OperatingPoint], chosen: OperatingPoint | None
) -> None:
    if chosen:
        axes.axvline(100 * chosen.threshold, color=GREY, linestyle=":", label="Chosen threshold")
    axes.set(xlabel="Risk threshold (%)", xlim=(0, 100 * points[-1].threshold + 1))
    figure.legend(loc="outside lower center", ncols=3, columnspacing=0.8, handlelength=1.2)
