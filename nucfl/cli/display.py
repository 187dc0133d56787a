"""What a finished run shows on the screen."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nucfl.evaluation.classes import ClassMetrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.class_verdict import find_shortfalls, state_faults
from nucfl.report.html import percent
from nucfl.report.names import label
from nucfl.report.site_gain import (
    Comparison,
    compare_models,
    compare_simulated_sites,
    state_coverage_range,
    state_gain,
)
from nucfl.report.verdict import judge, verdict
from nucfl.runs.model import Card
from nucfl.runs.records import Summary
from nucfl.runs.site_models import SiteSummary

_MOST_CLASSES = 10


def show_summary(summary: Summary, path: Path) -> None:
    figures, decision = summary.figures, summary.decision
    faults = state_faults(summary.by_class, summary.base_rate)
    if faults:
        print("Warning:", *faults)
    if raw := summary.raw:
        table = Table("", box=box.SIMPLE_HEAD)
        forms = {"accuracy": ".2%", "ece": ".2%", "sce": ".2%", "nll": ".3f"}
        shown = {key: form for key, form in forms.items() if key in raw}  # noised bins give two
        for heading in ("Accuracy", "ECE", "SCE", "NLL")[: len(shown)]:
            table.add_column(heading, justify="right")
        stages = {"As trained": raw}
        if summary.calibrated and summary.posthoc:
            temperature = summary.temperature
            name = summary.posthoc.method.capitalize()
            name += f" {temperature:.2f}" if temperature else ""
            stages[name] = summary.calibrated
        for name, metrics in stages.items():
            table.add_row(name, *(format(metrics[key], form) for key, form in shown.items()))
        Console().print(table)
        print(
            f"Measured on {raw['count']:,} test rows, where noise alone gives an ECE of about "
            f"{list(stages.values())[-1]['noise_floor']:.2%}."
        )
    if figures and figures.by_class and (faults or decision or figures.clinical):
        _show_classes(figures.by_class)
    if figures and (figures.clinical or summary.external):
        whole = judge(figures, "calibration", external=summary.external)
        said = [*faults, *verdict(figures.raw, figures.calibrated, "calibration").sentences]
        print(*(line for line in whole.lines if line not in said), sep="\n")
    for line in _state_promises(decision, summary.by_class) if decision else ():
        print(line)
    _show_comparison(compare_simulated_sites(path))
    print(f"Run folder: {path}\nReport:     {path / 'report.html'}")


def show_site(card: Card, summary: SiteSummary, out: Path) -> None:
    if summary.own and (faults := state_faults(summary.own.by_class, summary.own.base_rate)):
        print("Warning:", *faults)
    _show_comparison(compare_models([summary]))
    promises = _state_promises(card, summary.own.by_class if summary.own else [])
    for line in filter(None, [state_gain(summary), *promises, state_coverage_range(card)]):
        print(line)
    for note in summary.notes:
        print(f"Warning: {note}", file=sys.stderr)
    print(f"Model:  {out}\nReport: {out / 'report.html'}")


def _show_comparison(comparison: Comparison | None) -> None:
    if comparison:
        table = Table("Model", box=box.SIMPLE_HEAD)
        for heading in comparison.headings:
            table.add_column(heading, justify="right")
        for row in comparison.rows:
            table.add_row(*row)
        print(comparison.caption)
        Console().print(table)
        if comparison.footnote:
            print(comparison.footnote)


def _show_classes(by_class: Sequence[ClassMetrics]) -> None:
    """Those that are missed most often."""
    ranked = sorted((each for each in by_class if each.rows), key=lambda each: -(each.error or 0))
    names = {"error": "Missed", "covered": "In its set", "accepted_error": "Wrong if accepted"}
    keys = [key for key in names if any(getattr(each, key) is not None for each in ranked)]
    table = Table("True class", box=box.SIMPLE_HEAD)
    for heading in ("Rows", *(names[key] for key in keys)):
        table.add_column(heading, justify="right")
    for each in ranked[:_MOST_CLASSES]:
        shares = (percent(getattr(each, key)) for key in keys)
        table.add_row(Text(label(each.name)), f"{each.rows:,}", *shares)
    Console().print(table)


def _state_promises(decision: Thresholds, by_class: Sequence[ClassMetrics]) -> Iterator[str]:
    yield from find_shortfalls(decision, by_class)
    scope = " in each class" if decision.per_class else ""
    if decision.max_error and (threshold := decision.accept_threshold) is not None:
        which = (
            f"Accept from confidence {threshold:.2%}" if threshold else "Accept every prediction"
        )
        if not threshold and find_shortfalls(decision, by_class):
            which = "Over all classes together, with no row referred"
        yield (
            f"{which}: at most {100 * decision.max_error:g}% of those accepted are wrong{scope}, "
            "with 95% confidence."
        )
    if decision.coverage and decision.has_sets:
        yield (
            f"Prediction sets cover at least {100 * decision.coverage:g}% of rows{scope}, on "
            "average over holdouts."
        )
    if decision.sensitivity and decision.risk_threshold is not None:
        yield (
            f"Flag from risk {decision.risk_threshold:.2%}: that finds at least "
            f"{100 * decision.sensitivity:g}% of the cases, with 95% confidence."
        )
