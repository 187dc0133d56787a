"""The one way to start a run: its config, its folder, an engine, and its report."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from nucfl import report
from nucfl.config.sections import Config
from nucfl.engines.ray_start import check_ray, is_ray_running, start_ray
from nucfl.errors import InputError, suggestion
from nucfl.runs.folder import RunFolder, claim_next_folder
from nucfl.study.config import Source, config_for_resume, load_config, load_real_config

if TYPE_CHECKING:
    from nucfl.data.memory import InMemory
    from nucfl.runs.events import Listener, RunFinished
    from nucfl.server.app import Started

log = logging.getLogger("nucfl")

ENGINES = ("auto", "ray", "inline")
# An engine connects to the sites for the length of a run.
Engine = Callable[[Config, RunFolder], AbstractContextManager["Started"]]


def prepare(
    source: Source,
    assignments: Sequence[str],
    out: Path | None,
    resume: bool,
    real_sites: bool = False,
) -> Config:
    """Check the config and the folder, before anything that is slow to import."""
    load = load_real_config if real_sites else load_config  # a resumed run keeps what it had
    if out is None:
        if resume:
            raise InputError("To resume, name the run's folder with --out.")
        return load(source, assignments)
    if resume:
        return config_for_resume(out, source, assignments)
    config = load(source, assignments)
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
    """`with_report` also keeps the run's status up to date."""
    from nucfl.runs.events import Event, RunFinished, RunStarted

    told = list(listeners)

    def emit(event: Event) -> None:
        for listener in told:
            listener(event)

    folder = RunFolder(out or claim_next_folder())
    with folder.opened(resume, is_ours=out is None):
        emit(RunStarted(config, folder.path, resume))
        with engine(config, folder) as started, ExitStack() as stack:
            # These come after the engine, which may load them while it waits for Ray.
            from nucfl.server.app import coordinate
            from nucfl.status.board import posting_status
            from nucfl.study.parts import make_study

            if with_report:
                posting = posting_status(folder, config, started.aggregator.transport)
                told.insert(0, stack.enter_context(posting))
            study = make_study(config, folder, started)
            if started.real_sites and not study.changed and _lacks_only_report(folder):
                summary = folder.summary()
            else:
                summary = coordinate(study, started, folder, emit)
    if with_report:
        report.write_report(folder.path)
    emit(finished := RunFinished(summary, folder.path))
    return finished


def _lacks_only_report(folder: RunFolder) -> bool:
    """Real sites leave once they have the model, so a resume after that cannot ask them."""
    if not folder.finished or folder.summary().undelivered or folder.pending_config_path.exists():
        return False
    if (folder.path / "report.html").exists():
        log.info(
            f"The run in {folder.path} has finished, and its results stay. To ask its sites again, "
            "this resume needs them to be started. nucfl report needs none."
        )
        return False
    log.info("The run has finished, and lacks only its report.")
    return True


@dataclass(frozen=True)
class Simulation:
    """The engine for a whole federation on this machine, or on a Ray cluster."""

    engine: str
    ray_address: str | None = None
    given: Sequence["InMemory"] = ()

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            hint = suggestion(self.engine, ENGINES)
            raise InputError(f"There is no engine {self.engine!r}. {hint}")
        if self.engine == "inline" and self.ray_address:
            raise InputError("A Ray address needs the ray engine.")
        if self.engine == "ray" or self.ray_address:
            check_ray()

    @contextmanager
    def __call__(self, config: Config, folder: RunFolder) -> Iterator["Started"]:
        engine = self.engine
        if engine == "auto" and (self.ray_address or is_ray_running()):
            engine = "ray"
        # PyTorch and Ray each take seconds to start, so they do it side by side.
        load = partial(import_module, "nucfl.engines.local_run")
        with start_ray(self.ray_address, meanwhile=load) if engine == "ray" else nullcontext():
            from nucfl.engines.local_run import start_sites

            with start_sites(config, folder, self.given, engine, not self.ray_address) as started:
                yield started
