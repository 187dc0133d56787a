"""A run's progress on the screen. It loads no PyTorch, so that Ray can start beside that."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from nucfl.runs.events import Listener, ProgressText
from nucfl.runtime.progress import console


@contextmanager
def show_progress(rounds: int) -> Iterator[Listener]:
    """A bar on a terminal, and a line a round in a log."""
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
