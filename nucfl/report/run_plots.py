"""How training went, round by round and site by site."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nucfl.evaluation.evaluator import Measurement
from nucfl.report.drawing import AFTER, BEFORE, COLOURS, GREY, canvas
from nucfl.runs.records import RoundRecord
from nucfl.tasks.wording import label

RoundRecords = Sequence[RoundRecord]
_MOST_NAMED_SITES = 30


def by_round(history: RoundRecords, series: Mapping[str, str], unit: str) -> Figure | None:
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


def beta_by_site(history: RoundRecords) -> Figure | None:
    names = sorted({name for line in history for name in line.clients})
    place = {name: index for index, name in enumerate(names)}
    betas = np.full((len(names), len(history)), np.nan)
    for column, line in enumerate(history):
        for name, client in line.clients.items():
            betas[place[name], column] = client.beta
    if not np.nansum(betas):
        return None
    named = len(names) <= _MOST_NAMED_SITES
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
