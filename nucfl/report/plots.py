"""The plots of a model's calibration and risks, and of how its training went."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from nucfl.calibration.metrics import Floats
from nucfl.evaluation.evaluator import MeasuredDecision, Measurement, Metrics
from nucfl.evaluation.intervals import exact_interval
from nucfl.evaluation.risk_metrics import (
    Agreement,
    ClinicalMetrics,
    OperatingPoint,
)
from nucfl.evaluation.survival import SurvivalMetrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.drawing import AFTER, BEFORE, COLOURS, GREY, WIDTH, Gallery, canvas
from nucfl.report.outcomes import plot_kaplan_meier
from nucfl.report.risk_distribution import plot_risks_by_outcome
from nucfl.runs.records import RoundRecord, Summary
from nucfl.tasks import Task
from nucfl.tasks.wording import label

# A stage is the model before or after the post-hoc step: its title, metrics and colour.
Stage = tuple[str, Measurement, str]
# An error rate among fewer rows than this is mostly noise, and would set the axis.
_FEWEST_ACCEPTED = 20
_MOST_NAMED = 30  # sites or subgroups along an axis


def plot_model(
    metrics: Metrics | None,
    method: str,
    max_error: float | None,
    untouched: str = "As trained",
    has_bins: bool = True,
) -> dict[str, Figure | None]:
    """Draw the plots of a model's page, by name. Those that its metrics cannot give are None."""
    raw, calibrated = (metrics.raw, metrics.calibrated) if metrics and has_bins else (None, None)
    clinical, measured = (metrics.clinical, metrics.measured) if metrics else (None, None)
    before = (f"Before {method}" if calibrated else untouched, raw, BEFORE) if raw else None
    after = (f"After {method}", calibrated, AFTER) if calibrated else None
    stages = [stage for stage in (before, after) if stage]
    has_curve = raw and "risk_curve" in raw  # a private run's sites send none
    # Under a floor, few people may leave no threshold at which they can be divided.
    acted_on = clinical if clinical and clinical.named and clinical.thresholds else None
    return {
        "reliability-before": reliability(*before) if before else None,
        "reliability-after": reliability(*after) if after else None,
        "ece": ece_and_noise(stages) if stages else None,
        "error-coverage": error_by_coverage(stages, max_error, measured) if has_curve else None,
        "risk-curve": plot_risk_curve(clinical.curve) if clinical else None,
        "risk-by-outcome": plot_risks_by_outcome(clinical.curve) if clinical else None,
        "thresholds": plot_thresholds(acted_on) if acted_on else None,
        "net-benefit": plot_net_benefit(acted_on) if acted_on else None,
    }


def reliability(title: str, metrics: Measurement, colour: str) -> Figure:
    bins = np.array([metrics["bins"][key] for key in ("count", "confidence", "correct")], float)
    width, used = 100 / bins.shape[1], bins[0] > 0
    rows, summed, correct = bins[:, used]
    confidence, (low, high) = 100 * summed / rows, exact_interval(correct, rows)
    blur = 2 * metrics.get("privacy_noise", 0) * metrics.get("count", 0) / rows
    low, high = np.maximum(0, low - blur), np.minimum(1, high + blur)

    figure = Figure(figsize=(WIDTH, 4.8), layout="constrained")
    top, counts = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    top.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    top.vlines(confidence, 100 * low, 100 * high, color=colour, alpha=0.35, linewidth=2)
    top.plot(confidence, 100 * correct / rows, "o", color=colour, markersize=5, clip_on=False)
    top.text(3, 97, "underconfident", color=GREY, va="top")
    top.text(97, 3, "overconfident", color=GREY, ha="right")
    top.set(title=f"{title}: ECE {metrics['ece']:.2%}", ylabel="Accuracy (%)", ylim=(0, 100))

    edges = width * np.arange(bins.shape[1] + 1)
    counts.stairs(np.maximum(bins[0], 0.5), edges, baseline=0.5, fill=True, color=colour, alpha=0.6)
    counts.set(yscale="log", ylim=(0.5, max(10, 1.5 * bins[0].max())), ylabel="Rows")
    counts.set(xlabel="Confidence (%)", xlim=(0, 100))
    counts.yaxis.set_major_locator(LogLocator(numticks=4))
    counts.yaxis.set_minor_locator(NullLocator())
    counts.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def ece_and_noise(stages: list[Stage]) -> Figure:
    figure, axes = canvas(height=1.5 + 0.45 * len(stages))
    for place, (_, metrics, colour) in enumerate(stages):
        band = axes.barh(place, 100 * metrics["noise_ceiling"], 0.6, color="#d5d9dd")
        floor = axes.vlines(100 * metrics["noise_floor"], place - 0.3, place + 0.3, color=GREY)
        low, high = metrics["ece_interval"]
        axes.hlines(place, 100 * low, 100 * high, colour, linewidth=2)
        axes.plot(100 * metrics["ece"], place, "o", color=colour, clip_on=False)
    names = ["Before", "After"] if len(stages) == 2 else [stages[0][0]]
    axes.set_yticks(range(len(stages)), names)
    axes.set(xlabel="ECE (%)", xlim=(0, None), ylim=(len(stages) - 0.5, -0.5))
    axes.grid(False, axis="y")
    figure.legend(
        [band[0], floor], ["chance alone", "noise floor"], loc="outside upper center", ncols=2
    )
    return figure


def error_by_coverage(
    stages: list[Stage], max_error: float | None, measured: MeasuredDecision | None = None
) -> Figure:
    figure, axes = canvas()
    for title, metrics, colour in stages:
        accepted, errors = (np.array(metrics["risk_curve"][key]) for key in ("accepted", "errors"))
        shown = accepted >= min(_FEWEST_ACCEPTED, max(1, metrics["count"] // 2))
        share, error = accepted[shown] / metrics["count"], errors[shown] / accepted[shown]
        marker = "o" if len(np.unique(share)) == 1 else ""
        axes.plot(100 * share, 100 * error, color=colour, label=title, marker=marker, clip_on=False)
    if max_error is not None:
        axes.axhline(100 * max_error, color=GREY, linestyle="--", label="Error allowed")
        if measured and measured.accepted and measured.error is not None:
            point = 100 * measured.accepted, 100 * measured.error
            axes.plot(*point, "D", color="black", label="At the threshold", clip_on=False)
    axes.set(xlabel="Rows accepted, surest first (%)", xlim=(0, 100))
    axes.set(ylabel="Error among them (%)", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=2, columnspacing=0.8, handlelength=1.2)
    return figure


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
    names = list(places)[:_MOST_NAMED]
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


def by_round(history: Sequence[RoundRecord], series: Mapping[str, str], unit: str) -> Figure | None:
    """`series` maps a metric's key to its name. A single point gives no plot."""
    lines = [line for line in history if line.metrics]
    if len(lines) < 2:
        return None
    figure, axes = canvas()
    rounds, marker = [line.round for line in lines], "." if len(lines) <= 40 else ""
    for (key, name), colour in zip(series.items(), (BEFORE, COLOURS[2]), strict=False):
        values = [100 * line.metrics[key] for line in lines if line.metrics]
        axes.plot(rounds, values, color=colour, label=name, marker=marker)
    axes.set(xlabel="Round", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(series) > 1:
        figure.legend(loc="outside upper center", ncols=2)
    else:
        axes.set_ylim(bottom=0)
    return figure


def beta_by_site(history: Sequence[RoundRecord]) -> Figure | None:
    names = sorted({name for line in history for name in line.clients})
    place = {name: index for index, name in enumerate(names)}
    betas = np.full((len(names), len(history)), np.nan)
    for column, line in enumerate(history):
        for name, client in line.clients.items():
            betas[place[name], column] = client.beta
    if not np.nansum(betas):
        return None
    named = len(names) <= _MOST_NAMED
    figure, axes = canvas(height=max(2.6, 1 + 0.16 * len(names)) if named else 4)
    extent = (history[0].round - 0.5, history[-1].round + 0.5, len(names) + 0.5, 0.5)
    image = axes.imshow(betas, aspect="auto", interpolation="none", extent=extent, vmin=0)
    figure.colorbar(image, label="β")
    if named:
        axes.set_yticks(range(1, len(names) + 1), [label(name, 18) for name in names], fontsize=8)
    else:
        axes.set_ylabel("Site, in order of name")
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.grid(False)
    return figure


def sites_calibration(
    sites: Sequence[tuple[str, Measurement]], calibrated: bool, marks_worst: bool
) -> Figure | None:
    """`sites` come worst first."""
    if not sites:
        return None
    confidence, accuracy, rows = np.array(
        [[100 * each["confidence"], 100 * each["accuracy"], each["count"]] for _, each in sites]
    ).T
    figure, axes = canvas(height=4)
    axes.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    areas = 8 + (90 if len(sites) <= 100 else 20) * rows / rows.max()
    colour = AFTER if calibrated else BEFORE
    axes.scatter(confidence, accuracy, areas, colour, alpha=0.55, linewidths=0, clip_on=False)
    if marks_worst:
        ring = {"markersize": 14, "fillstyle": "none", "clip_on": False}
        name = f"Worst: {label(sites[0][0])}"
        axes.plot(confidence[0], accuracy[0], "ko", label=name, **ring)  # type: ignore[arg-type]
        figure.legend(loc="outside upper center", borderpad=0.8)
    limits = (max(0, min(confidence.min(), accuracy.min()) - 5), 100)
    axes.set(xlabel="Mean confidence (%)", ylabel="Accuracy (%)", xlim=limits, ylim=limits)
    return figure


def _plot_curve(curve: SurvivalMetrics | list[Agreement] | None) -> Figure | None:
    if isinstance(curve, SurvivalMetrics):
        return plot_kaplan_meier(curve)
    return plot_risk_curve(curve) if curve else None


def describe_model(
    gallery: Gallery,
    task: Task,
    metrics: Metrics | None,
    thresholds: Thresholds | None,
    method: str,
    delivered: bool = True,
    summary: Summary | None = None,
) -> dict[str, Any]:
    """`method` is the post-hoc step's title. With `delivered`, the reader's model includes it."""
    thresholds, external = thresholds or Thresholds(), summary.external if summary else {}
    by_site = metrics.clinical.sites if metrics and metrics.clinical else {}
    sites = sorted(by_site.items(), key=lambda pair: pair[1].p_value if pair[1] else 2)
    is_given = summary.given if summary else getattr(thresholds, "given", None)
    sections, untouched = task.report_sections(metrics), "As given" if is_given else "As trained"
    has_bins = "reliability" in sections
    figures = plot_model(metrics, method, thresholds.max_error, untouched, has_bins)
    figures["risk-by-site"] = plot_places({name: own for name, own in sites if own})
    for name, curve in task.list_curves(metrics).items() if metrics else ():
        figures[name] = _plot_curve(curve)
    overviews = {name: task.tabulate_overview(own) for name, own in external.items()}
    return {
        "outcome": getattr(task, "outcome", None),
        "overview": metrics and task.tabulate_overview(metrics),
        "external_overviews": {name: table for name, table in overviews.items() if table},
        "sections": sections,
        "metrics": metrics,
        "thresholds": thresholds,
        "classes": task.classes,
        "external": external,
        "verdict": metrics and task.judge(metrics, method, delivered, external),
        "baselines": metrics and task.tabulate_baselines(metrics, summary),
        "shortfalls": task.state_shortfalls(thresholds, metrics),
        "risk_sites": sites,
        "plots": {name: gallery.add(name, figure) for name, figure in figures.items()},
    }
