"""Cross-validation on a page and in the terminal: the method, a summary and forest plots."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nucfl.config.sections import BY_SITE
from nucfl.evaluation.intervals import Interval
from nucfl.evaluation.validation import FEWEST_TO_PREDICT, PooledMeasure, Validation
from nucfl.report.drawing import AFTER, BEFORE, GREY, Gallery, canvas
from nucfl.runs.records import Summary
from nucfl.tasks.wording import TextTable, label

_MOST_SITES = 60


@dataclass(frozen=True)
class ValidationSection:
    method: str
    validation: Validation
    table: TextTable | None
    plots: list[tuple[str | None, str, str]]  # each with its title and caption


def describe_validation(gallery: Gallery, summary: Summary) -> ValidationSection | None:
    if not (validation := summary.validation):
        return None
    plots = []
    for name, measure in validation.measures.items():
        figure, caption = _draw_forest(measure, validation.folds == BY_SITE)
        plot = gallery.add(f"forest-{name.replace('_', '-')}", figure)
        plots.append((plot, measure.title, caption))
    return ValidationSection(state_method(summary), validation, tabulate_pooled(summary), plots)


def state_method(summary: Summary) -> str:
    if not (validation := summary.validation):
        return ""
    method = (
        "each site was left out in turn, and measured by a fit to the others"
        if validation.folds == BY_SITE
        else f"the rows were cut into {validation.folds} folds, and each was measured by a fit to "
        "the others"
    )
    which = "The folds' figures" if summary.evaluated_on == "server" else "The figures"
    kept = "that were not held out" if summary.decision or summary.posthoc else ""
    fitted = " ".join(filter(None, ["The model itself is fitted to all the rows", kept]))
    return f"{which} are cross-validated: {method}. {fitted}."


def tabulate_pooled(summary: Summary) -> TextTable | None:
    """A range for a new site needs sites that were new to the fit that judged them."""
    if not (validation := summary.validation):
        return None
    is_new, rows = validation.folds == BY_SITE, []
    for measure in validation.measures.values():
        if pooled := measure.summary:
            row = [measure.title, f"{len(measure.sites):,}", f"{pooled.estimate:z.2f}"]
            row += [_span(pooled.interval), *[_span(pooled.new_site_interval)] * is_new]
            rows.append([*row, f"{pooled.tau:.2f}", f"{pooled.i_squared:.0%}"])
    if not rows:
        return None
    footnote = (
        "τ is the deviation between sites, of the log of O/E and the log-odds of AUROC or "
        "accuracy. I² is the share of their spread that is not chance."
    )
    if is_new:
        footnote += (
            " 95% of new sites like these would lie in the range for a new site, before any "
            "correction of their own."
        )
    headings = ["Measure", "Sites", "Average", "95% interval", *["A new site"] * is_new]
    caption = "A random-effects summary of the sites whose figures can be shown:"
    return TextTable([*headings, "τ", "I²"], rows, caption, footnote)


def _span(interval: Interval | None) -> str:
    return (
        "{:z.2f} to {:z.2f}".format(*interval) if interval else f"under {FEWEST_TO_PREDICT} sites"
    )


def _draw_forest(measure: PooledMeasure, is_new: bool) -> tuple[Figure, str]:
    widths = {name: own.interval[1] - own.interval[0] for name, own in measure.sites.items()}
    names = sorted(sorted(widths, key=widths.__getitem__)[:_MOST_SITES])
    figure, axes = canvas(height=1.3 + 0.19 * len(names))
    for place, own in enumerate(measure.sites[name] for name in names):
        axes.plot(own.interval, [place, place], color=AFTER, linewidth=1.2)
        axes.plot(own.estimate, place, "s", color=AFTER, markersize=4)
    ticks, sentences = [label(name, 22) for name in names], ["Strokes are 95% intervals."]
    if pooled := measure.summary:
        (low, high), place = pooled.interval, len(ticks)
        corners = [low, pooled.estimate, high, pooled.estimate]
        axes.fill(corners, place + np.array([0, 0.35, 0, -0.35]), color=BEFORE)
        ticks.append("Average site")
        sentences.append("The diamond is the random-effects summary, with its interval.")
        if is_new and pooled.new_site_interval:
            axes.plot(pooled.new_site_interval, [place + 1] * 2, color=BEFORE, linewidth=3)
            ticks.append("A new site")
    if measure.ideal is not None:
        axes.axvline(measure.ideal, linestyle="--", color=GREY, linewidth=1, zorder=0)
        sentences.append("The dashed line is the ideal.")
    if len(names) < len(widths):
        sentences.append(f"These are the {len(names)} of {len(widths):,} sites measured best.")
    axes.set_yticks(range(len(ticks)), ticks, fontsize=8)
    axes.set(ylim=(len(ticks) - 0.4, -0.6), xlabel=measure.title)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure, " ".join(sentences)
