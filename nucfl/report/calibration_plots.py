"""Reliability, ECE against its noise, and error against coverage."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from nucfl.evaluation.evaluator import Measurement
from nucfl.evaluation.intervals import exact_interval
from nucfl.report.drawing import AFTER, BEFORE, GREY, WIDTH, Gallery, canvas

# A stage is the model before or after the post-hoc step: its title, metrics and colour.
Stage = tuple[str, Measurement, str]
# An error rate among fewer rows than this is mostly noise, and would set the axis.
_FEWEST_ACCEPTED = 20


def add_calibration_plots(
    gallery: Gallery,
    raw: Measurement | None,
    calibrated: Measurement | None,
    method: str,
    decision: Mapping[str, Any] | None = None,
) -> dict[str, str | None]:
    before = (f"Before {method}" if calibrated else "As trained", raw, BEFORE) if raw else None
    after = (f"After {method}", calibrated, AFTER) if calibrated else None
    stages = [stage for stage in (before, after) if stage]
    has_curve = raw and "risk_curve" in raw  # a private run's sites send none
    figures = {
        "reliability-before": reliability(*before) if before else None,
        "reliability-after": reliability(*after) if after else None,
        "ece": ece_and_noise(stages) if stages else None,
        "error-coverage": error_by_coverage(stages, decision) if has_curve else None,
    }
    return {name: gallery.add(name, figure) for name, figure in figures.items()}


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


def error_by_coverage(stages: list[Stage], decision: Mapping[str, Any] | None) -> Figure:
    figure, axes = canvas()
    for title, metrics, colour in stages:
        accepted, errors = (np.array(metrics["risk_curve"][key]) for key in ("accepted", "errors"))
        shown = accepted >= min(_FEWEST_ACCEPTED, max(1, metrics["count"] // 2))
        share, error = accepted[shown] / metrics["count"], errors[shown] / accepted[shown]
        marker = "o" if len(np.unique(share)) == 1 else ""
        axes.plot(100 * share, 100 * error, color=colour, label=title, marker=marker, clip_on=False)
    if decision and decision["max_error"] is not None:
        axes.axhline(100 * decision["max_error"], color=GREY, linestyle="--", label="Error allowed")
        measured = decision["measured"]
        if measured and measured["error"] is not None:
            point = 100 * measured["accepted"], 100 * measured["error"]
            axes.plot(*point, "D", color="black", label="At the threshold", clip_on=False)
    axes.set(xlabel="Rows accepted, surest first (%)", xlim=(0, 100))
    axes.set(ylabel="Error among them (%)", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=2, columnspacing=0.8, handlelength=1.2)
    return figure
