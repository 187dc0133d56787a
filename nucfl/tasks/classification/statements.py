"""A classifier's metrics as the terminal's tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nucfl.errors import listing
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.thresholds.fallback import NAMES
from nucfl.tasks.classification.stages import tabulate_baselines
from nucfl.tasks.classification.verdict import judge
from nucfl.tasks.wording import TextTable, label, percent

if TYPE_CHECKING:
    from nucfl.runs.model import SiteSummary
    from nucfl.runs.records import Summary

_MOST_CLASSES = 10
_COLUMNS = {
    "accuracy": ("Accuracy", ".2%"),
    "ece": ("ECE", ".2%"),
    "sce": ("SCE", ".2%"),
    "nll": ("NLL", ".3f"),
}


def describe_run(summary: Summary) -> list[str | TextTable]:
    if (metrics := summary.metrics) is None:
        return []
    # The faults have been shown first.
    verdict = judge(metrics, "calibration", external=summary.external)
    baselines, blocks = tabulate_baselines(metrics, summary), list[str | TextTable | None]()
    if metrics.is_risk:
        blocks += [
            *verdict.findings,
            *verdict.details,
            baselines or _tabulate_stages(summary, metrics),
        ]
    else:
        # The table has the numbers on confidence.
        blocks += [_tabulate_stages(summary, metrics), baselines]
        blocks += verdict.findings if summary.external else []
    if summary.decision or (verdict.faults and not metrics.is_risk):
        blocks.append(_tabulate_classes(metrics))
    return list(filter(None, blocks))


def _tabulate_stages(summary: Summary, metrics: Metrics) -> TextTable:
    # Noised bins give only the accuracy and the ECE.
    shown = {key: column for key, column in _COLUMNS.items() if key in metrics.raw}
    stages = {"As given" if summary.given else "As trained": metrics.raw}
    if metrics.calibrated and summary.posthoc:
        name, temperature = summary.posthoc.method.capitalize(), summary.temperature
        if temperature and (intercept := summary.posthoc.intercept) is not None:
            name = f"Slope {1 / temperature:.2f}, intercept {intercept:+.2f}"
        elif temperature:
            name += f" {temperature:.2f}"
        stages[name] = metrics.calibrated
    return TextTable(
        ["", *(heading for heading, _ in shown.values())],
        [
            [name, *(format(stage[key], style) for key, (_, style) in shown.items())]
            for name, stage in stages.items()
        ],
        footnote=f"Measured on {metrics.raw['count']:,} test rows, where noise alone gives an ECE "
        f"of about {metrics.final['noise_floor']:.2%}.",
    )


def _tabulate_classes(metrics: Metrics) -> TextTable | None:
    """List the classes that are missed most often. Nobody acts on a risk by the likeliest class."""
    present = (each for each in metrics.by_class if each.rows)
    ranked = sorted(present, key=lambda each: -(each.error or 0))
    names = {"error": "Missed", "covered": "In its set", "accepted_error": "Wrong if accepted"}
    keys = [key for key in names if any(getattr(each, key) is not None for each in ranked)]
    if not (keys := [key for key in keys if key != "error" or not metrics.is_risk]):
        return None
    rows = [
        [label(each.name), f"{each.rows:,}", *(percent(getattr(each, key)) for key in keys)]
        for each in ranked[:_MOST_CLASSES]
    ]
    return TextTable(["True class", "Rows", *(names[key] for key in keys)], rows)


def compare_models(summaries: Sequence[SiteSummary]) -> TextTable | None:
    """Each site measured both models on its own rows."""
    pairs = [(each.federation, each.own) for each in summaries if each.federation and each.own]
    if not pairs:
        return None
    count, many = sum(own.raw["count"] for _, own in pairs), len(pairs) > 1
    kind = "test" if all(each.measured_on != "holdout" for each in summaries) else "held-out"
    caption = f"On {count:,} {kind} rows of this site:"
    if many:
        better = sum(own.raw["nll"] < before.raw["nll"] for before, own in pairs)
        caption = (
            f"On the sites' {count:,} {kind} rows, {better:,} of {len(pairs):,} have a lower log "
            "loss (NLL) with their own model:"
        )
        if plain := sum(not each.is_corrected for each in summaries):
            caption = (
                f"At {plain:,} of {len(summaries):,} sites the rows favour no correction. {caption}"
            )

    def describe(sites: tuple[Metrics, ...]) -> list[str]:
        accuracy, nll = (
            sum(site.raw[key] * site.raw["count"] for site in sites) / count
            for key in ("accuracy", "nll")
        )
        last = min(site.raw["accuracy"] for site in sites) if many else sites[0].raw["ece"]
        return [f"{accuracy:.2%}", f"{last:.2%}", f"{nll:.3f}"]

    short = [each.site for each in summaries if each.lacks_guarantee]
    is_left_out = any(each.measured_on == "sites" for each in summaries)
    footnotes = [f"Held-out rows cannot support every guarantee at {listing(short)}."] * bool(short)
    for kind, name in NAMES.items():
        if sites := [each.site for each in summaries if kind in each.borrowed]:
            footnotes.append(f"With too few rows, {listing(sites)} took the federation's {name}.")
    before, own = zip(*pairs, strict=True)
    return TextTable(
        ["Model", "Accuracy", "At worst" if many else "ECE", "NLL"],
        [
            ["Without the site" if is_left_out else "The federation's", *describe(before)],
            ["Each site's own" if many else "This site's own", *describe(own)],
        ],
        caption,
        " ".join(footnotes) if many else "",
    )
