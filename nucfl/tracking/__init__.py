"""Experiment trackers, which listen to a run and can never hold it up."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from nucfl.errors import InputError, missing_extra, suggestion
from nucfl.runs.events import Event, RoundEvaluated, RoundFinished, RunFinished, RunStarted
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import RoundRecord, Summary
from nucfl.runtime.system import is_disk_full

Ending = Literal["finished", "failed", "stopped"]
log = logging.getLogger("nucfl")

# Each is a module here, with its class, and has a folder of its name in a run that it tracks.
TRACKERS = {"mlflow": "MlflowTracker", "tensorboard": "TensorBoardTracker"}
# Seconds that the end of a run waits for a tracker. An upload gets one more for each megabyte.
WAIT_SECONDS: dict[Ending, float] = {"finished": 30, "failed": 10, "stopped": 10}


class Scalar(NamedTuple):
    name: str
    round: int
    value: float


class Tracker(Protocol):
    """Any step may raise or hang. After an error the tracker is dropped, and another is made."""

    def __init__(self, folder: RunFolder) -> None:
        """Start the folder's tracked run, or reopen it, and log the settings."""

    def read_scalars(self) -> list[Scalar]:
        """Return the scalars that the tracked run already holds, oldest first."""

    def log_scalars(self, scalars: Sequence[Scalar]) -> None: ...

    def log_results(self) -> None:
        """Log the report and the model."""

    def close(self, ending: Ending) -> None: ...


def list_scalars(event: RoundFinished | RoundEvaluated | RunFinished) -> list[Scalar]:
    values: Mapping[str, object]
    if isinstance(event, RoundFinished):
        number, values = event.record.round, _describe_round(event.record)
    elif isinstance(event, RoundEvaluated):
        number, values = event.round, event.metrics
    else:
        number, values = event.summary.rounds, _describe_results(event.summary)
    return [Scalar(k, number, float(v)) for k, v in values.items() if isinstance(v, int | float)]


def _describe_round(record: RoundRecord) -> dict[str, object]:
    """Summarise a round over all sites. Each site's own metrics stay in the run folder."""
    losses = [(own.loss, own.examples) for own in record.clients.values() if own.loss is not None]
    return {
        **(record.metrics or {}),
        **record.model_dump(include={"seconds", "bytes_sent", "bytes_received", "pressure"}),
        "train_loss": fmean(*zip(*losses, strict=True)) if losses else None,
        "mean_beta": fmean(record.betas) if record.clients else None,
        "sites": len(record.clients),
        "left_out": len(record.left_out),
    }


def _describe_results(summary: Summary) -> dict[str, object]:
    stored, sections = summary.model_dump(), ("raw", "calibrated", "clinical", "privacy")
    metrics = {f"{s}/{key}": value for s in sections for key, value in (stored[s] or {}).items()}
    metrics |= {f"baselines/{name}": each.log_loss for name, each in summary.baselines.items()}
    return {"temperature": summary.temperature, "network_share": summary.network_share, **metrics}


class Relay:
    """A listener that feeds one tracker from a thread, so that no round waits for it."""

    def __init__(self, name: str, kind: type[Tracker]) -> None:
        self._name, self._kind = name, kind
        self._folder = RunFolder(Path())  # until the run says where it is
        self._queue: SimpleQueue[list[Scalar] | Ending] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"nucfl-{name}", daemon=True)
        self._reported = threading.Lock()
        self._tracker: Tracker | None = None
        self._held: dict[tuple[str, int], float] = {}  # what the tracked run has

    def __enter__(self) -> Self:
        return self

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._folder = RunFolder(event.out.absolute())
            return
        if not self._thread.ident:
            # This waits for the first round, so that a refused run leaves no trace. By now a
            # resume has also repaired its history, some of which the tracker may have missed.
            for record in self._folder.history():
                self._queue.put(list_scalars(RoundFinished(record)))
            self._thread.start()
        self._queue.put(list_scalars(event))

    def __exit__(self, raised: type[BaseException] | None, *details: object) -> None:
        if not self._thread.ident:
            return
        ending: Ending = "finished"
        if raised:
            ending = "stopped" if issubclass(raised, KeyboardInterrupt) else "failed"
        self._queue.put(ending)
        upload = 0 if raised else self._folder.model_path.stat().st_size / 1e6
        self._thread.join(seconds := WAIT_SECONDS[ending] + upload)
        if self._thread.is_alive():
            self._report(f"did not answer in {seconds:.0f} s")

    def _work(self) -> None:
        unsent: dict[tuple[str, int], Scalar] = {}
        ending: Ending | None = None
        while not ending:
            if isinstance(item := self._queue.get(), str):
                ending = item
            else:
                unsent |= {(scalar.name, scalar.round): scalar for scalar in item}
                if not self._queue.empty():
                    continue
            try:
                self._send(list(unsent.values()), ending)
                unsent.clear()
            except Exception as error:  # noqa: BLE001 - it is tried again with the next event
                self._tracker = None
                self._report(f"failed ({type(error).__name__}: {error})")
                if is_disk_full(error):  # each further try would leave more half-written files
                    return

    def _send(self, scalars: list[Scalar], ending: Ending | None) -> None:
        if not self._tracker:
            (self._folder.path / self._name).mkdir(exist_ok=True)
            self._tracker = self._kind(self._folder)
            self._held = {(s.name, s.round): s.value for s in self._tracker.read_scalars()}
        if fresh := [scalar for scalar in scalars if not self._is_held(scalar)]:
            self._tracker.log_scalars(fresh)
            self._held |= {(s.name, s.round): s.value for s in fresh}
        if ending == "finished":
            self._tracker.log_results()
        if ending:
            self._tracker.close(ending)

    def _is_held(self, scalar: Scalar) -> bool:
        # TensorBoard keeps float32, and a resume may restore a round's time a little shorter.
        held = self._held.get((scalar.name, scalar.round))
        return held is not None and (
            scalar.name == "seconds" or bool(np.isclose(held, scalar.value, rtol=1e-6, atol=0))
        )

    def _report(self, problem: str) -> None:
        if self._reported.acquire(blocking=False):
            log.warning(
                f"Tracking with {self._name} {problem}. The run is not affected, and "
                f"{self._folder.path} holds everything. A resume sends what is still missing."
            )


@contextmanager
def track_run(names: Sequence[str], resumed: Path | None) -> Iterator[list[Relay]]:
    """Yield a listener for each of `names`, and for each tracker that the `resumed` run had."""
    kinds = {name: _import_tracker(name) for name in names}
    for name in TRACKERS:
        if resumed and (resumed / name).is_dir() and name not in kinds:
            try:
                kinds[name] = _import_tracker(name)
            except InputError as error:
                log.warning(f"This run goes on without its tracker. {error}")
    with ExitStack() as stack:
        yield [stack.enter_context(Relay(name, kind)) for name, kind in kinds.items()]


def _import_tracker(name: str) -> type[Tracker]:
    if name not in TRACKERS:
        raise InputError(f"There is no tracker {name!r}. {suggestion(str(name), TRACKERS)}")
    try:
        kind: type[Tracker] = getattr(import_module(f"{__name__}.{name}"), TRACKERS[name])
    except ImportError as error:
        raise missing_extra(f"Tracking needs {name} ({error})", "tracking") from error
    return kind
