"""The one way to start a run: its config, its folder, an engine, and its report."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from nucfl import report
from nucfl.config.sections import Config
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder, claim_next_folder
from nucfl.study.config import Source, load_config
from nucfl.study.resume import config_for_resume

if TYPE_CHECKING:
    from nucfl.runs.events import Listener, RunFinished
    from nucfl.server.app import Started

# It connects to the sites for the length of a run.
Engine = Callable[[Config, RunFolder], AbstractContextManager["Started"]]


def prepare(source: Source, assignments: Sequence[str], out: Path | None, resume: bool) -> Config:
    """Check the config and the folder, before anything that is slow to import."""
    if out is None:
        if resume:
            raise InputError("To resume, name the run's folder with --out.")
        return load_config(source, assignments)
    if resume:
        return config_for_resume(out, source, assignments)
    config = load_config(source, assignments)
    RunFolder(out).check(resume)
    return config


def launch(
    config: Config,
    engine: Engine,
    out: Path | None = None,
    resume: bool = False,
    listeners: Sequence["Listener"] = (),
    with_report: bool = True,
) -> "RunFinished":
    from nucfl.runs.events import Event, RunFinished, RunStarted

    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    folder = RunFolder(out or claim_next_folder())
    with folder.opened(resume, is_ours=out is None):
        emit(RunStarted(config, folder.path, resume))
        with engine(config, folder) as started:
            # These come after the engine, which may load them while it waits for Ray.
            from nucfl.server.app import coordinate
            from nucfl.study.parts import make_study

            study = make_study(config, folder, started.real_sites)
            summary = coordinate(study, started, folder, emit)
    if with_report:
        report.write_report(folder.path)
    emit(finished := RunFinished(summary, folder.path))
    return finished
