"""Progress through a long pass over rows: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Bars that are shown at the same time must share one console.
console = Console(stderr=True)
log = logging.getLogger("nucfl")

_SECONDS_PER_LINE = 10


def make_bar(task: str) -> Progress:
    """Return a bar for a terminal, with each update's description after it."""
    description = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), description
    return Progress(
        TextColumn(task, markup=False),
        *columns,
        console=console,
        refresh_per_second=2,
        transient=True,
    )


@contextmanager
def progress_bar(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of rows just finished."""
    if console.is_terminal:
        with make_bar(task) as bar:
            task_id = bar.add_task("", total=total)
            yield lambda rows: bar.advance(task_id, rows)
        return
    done, last_line = 0, time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        done += rows
        if time.monotonic() - last_line > _SECONDS_PER_LINE:
            log.info(f"{task}: {done:,} of {total:,}")
            last_line = time.monotonic()

    yield advance
