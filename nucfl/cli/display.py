"""What a run shows on the screen."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from nucfl.runs.events import Listener, ProgressText
from nucfl.runs.records import Summary


@contextmanager
def show_progress(rounds: int) -> Iterator[Listener]:
    """A bar on a terminal, and a line a round in a log."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(
        "Round",
        *columns,
        TextColumn("{task.description}"),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
        transient=True,
    )
    task = bar.add_task("", total=rounds)

    def show(number: int, text: str) -> None:
        bar.update(task, completed=number, description=text or None)
        if bar.disable:
            print(f"Round {number}/{rounds}  {text}".rstrip(), file=sys.stderr, flush=True)

    bar.start()
    try:
        yield ProgressText(show)
    finally:
        if not bar.disable:
            bar.stop()


def show_summary(summary: Summary, path: Path) -> None:
    if raw := summary.raw:
        table = Table("", box=box.SIMPLE_HEAD)
        for heading in ("Accuracy", "ECE", "SCE", "NLL"):
            table.add_column(heading, justify="right")
        stages = {"As trained": raw}
        if summary.calibrated and summary.posthoc:
            temperature = summary.temperature
            name = summary.posthoc.method.capitalize()
            name += f" {temperature:.2f}" if temperature else ""
            stages[name] = summary.calibrated
        for name, metrics in stages.items():
            shares = (f"{metrics[key]:.2%}" for key in ("accuracy", "ece", "sce"))
            table.add_row(name, *shares, f"{metrics['nll']:.3f}")
        Console().print(table)
        print(
            f"Measured on {raw['count']:,} test rows, where noise alone gives an ECE of about "
            f"{list(stages.values())[-1]['noise_floor']:.2%}."
        )
    decision = summary.decision
    if decision and decision.max_error and (threshold := decision.accept_threshold) is not None:
        which = f"from confidence {threshold:.2%}" if threshold else "every prediction"
        print(
            f"Accept {which}: at most {100 * decision.max_error:g}% of those accepted are "
            "wrong, with 95% confidence."
        )
    if decision and decision.coverage and decision.set_threshold is not None:
        print(f"Prediction sets cover at least {100 * decision.coverage:g}% of rows.")
    print(f"Run folder: {path}\nReport:     {path / 'report.html'}")
