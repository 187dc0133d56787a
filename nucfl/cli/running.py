"""Launching a run from the command line, with its progress shown."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nucfl.config.plugins import is_custom
from nucfl.config.sections import Config
from nucfl.engines.launch import Engine, launch, prepare
from nucfl.runs.folder import RunFolder
from nucfl.runtime.terminal import show, word_command

if TYPE_CHECKING:
    from nucfl.runs.events import Listener


def run_and_show(
    file: Path | None,
    assignments: Sequence[str],
    out: Path | None,
    resume: bool,
    make_engine: Callable[[], Engine],
    command: list[str],
    track: Sequence[str] = (),
    real_sites: bool = False,
) -> None:
    """Run and print the summary. On Ctrl-C or SIGTERM, print `command` with the flags to resume."""
    config = prepare(file, assignments, out, resume, real_sites)
    started: list[Path] = []
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from nucfl.runs.events import Event, RunStarted
        from nucfl.tracking import track_run

        def note_folder(event: Event) -> None:
            if isinstance(event, RunStarted):
                started.append(event.out)

        resumed = out if resume else None
        with track_run(track, resumed) as trackers, show_progress(config.most_rounds) as progress:
            listeners: list[Listener] = [note_folder, *trackers, progress]
            finished = launch(config, make_engine(), out, resume, listeners)
    except KeyboardInterrupt:
        text = "Stopped before training began."
        if started and RunFolder(started[0]).checkpoint_path.exists():
            flags = [word for name in track for word in ("--track", name)]
            again = resume_command(command + flags, started[0], config, file)
            text = f"Stopped. Finished rounds are saved. Continue with:\n  {again}"
        show(text, err=True)
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    from nucfl.cli.display import show_summary

    show_summary(finished.summary, finished.out)


def resume_command(arguments: list[str], out: Path, config: Config, file: Path | None) -> str:
    """A resume reads no config file, so it must be told where the modules beside that file are."""
    names = (
        config.model.architecture or config.model.name,
        config.strategy.name,
        config.calibration.loss,
    )
    path = {"PYTHONPATH": file.parent} if file and any(map(is_custom, names)) else {}
    return word_command(["nucfl", *arguments, "--out", out, "--resume"], path)


@contextmanager
def show_progress(rounds: int) -> Iterator["Listener"]:
    """Show a bar on a terminal, and a line for each round in a log."""
    from nucfl.runs.events import ProgressText
    from nucfl.runtime.progress import console, make_bar

    def print_line(number: int, text: str) -> None:
        show(f"Round {number}/{rounds}  {text}".rstrip(), err=True)

    if not console.is_terminal:
        yield ProgressText(print_line)
        return
    with make_bar("Round") as bar:
        task = bar.add_task("", total=rounds, visible=rounds > 0)
        yield ProgressText(lambda done, text: bar.update(task, completed=done, description=text))
