"""What a finished run, or a site's own model, shows on the screen."""

from collections.abc import Iterable
from pathlib import Path

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from nucfl.errors import visible
from nucfl.report.given import state_given
from nucfl.report.pages import compare_simulated_sites, compare_with_regressions
from nucfl.report.regression.table import tabulate_briefly
from nucfl.report.validation import state_method, tabulate_pooled
from nucfl.runs.model import Card, SiteSummary
from nucfl.runs.records import Summary
from nucfl.runtime.terminal import show
from nucfl.tasks import task_of
from nucfl.tasks.wording import TextTable, state_coverage_range, state_gain


def show_summary(summary: Summary, path: Path) -> None:
    task, metrics, decision = task_of(summary), summary.metrics, summary.decision
    _warn(task.state_faults(metrics))
    _show([tabulate_briefly(summary)])
    _show(state_given(summary))
    _show([state_method(summary), *task.describe_run(summary), tabulate_pooled(summary)])
    _show(task.state_guarantees(decision, metrics) if decision else [])
    joining = compare_with_regressions(path)
    _show([compare_simulated_sites(task, path), joining.caption if joining else None])
    _show([str(summary.identity) if summary.identity else None])
    show(f"Run folder: {path}\nReport:     {path / 'report.html'}")


def show_site(card: Card, summary: SiteSummary, out: Path) -> None:
    task = task_of(summary)
    _warn(task.state_faults(summary.own))
    if summary.own and summary.own.is_risk:
        verdict = task.judge(summary.own, "")
        _show([*verdict.findings, *verdict.details, task.tabulate_baselines(summary.own)])
    _show([task.compare_models([summary]), state_gain(summary)])
    _show([*task.state_guarantees(card, summary.own), state_coverage_range(card)])
    for note in summary.notes:
        show(f"Warning: {note}", err=True)
    show(str(card.identity))
    show(f"Model:  {out}\nReport: {out / 'report.html'}")


def _warn(faults: list[str]) -> None:
    if faults:
        show(" ".join(["Warning:", *faults]))


def _show(blocks: Iterable[str | TextTable | None]) -> None:
    for block in filter(None, blocks):
        if isinstance(block, str):
            show(block)
            continue
        # A class's name must not be read as markup.
        headings, *rows = ([Text(visible(c)) for c in row] for row in (block.headings, *block.rows))
        table = rich.table.Table(box=box.SIMPLE_HEAD)
        for place, heading in enumerate(headings):
            table.add_column(heading, justify="right" if place else "left")
        for row in rows:
            table.add_row(*row)
        _show([block.caption])
        Console().print(table)
        _show([block.footnote])
