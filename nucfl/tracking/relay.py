"""A listener that feeds one tracker from a thread, so that no round waits for it."""

import logging
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Self

import numpy as np

from nucfl.runs.events import Event, RoundFinished, RunStarted
from nucfl.runs.folder import RunFolder
from nucfl.tracking.tracker import Ending, Scalar, Tracker, list_scalars

log = logging.getLogger("nucfl")

# Seconds that the end of a run waits for a tracker. An upload gets one more for each megabyte.
PATIENCE: dict[Ending, float] = {"finished": 30, "failed": 10, "stopped": 10}


class Relay:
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
            # Not at the start: a run that is refused should leave no trace, and by now a resume
            # has mended its history, of which the tracker may have missed some.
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
        self._thread.join(seconds := PATIENCE[ending] + upload)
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

    def _send(self, scalars: list[Scalar], ending: Ending | None) -> None:
        if not self._tracker:
            (self._folder.path / self._name).mkdir(exist_ok=True)
            self._tracker = self._kind(self._folder)
            self._held = {(s.name, s.round): s.value for s in self._tracker.read_scalars()}
        news = [scalar for scalar in scalars if not self._is_held(scalar)]
        if news:
            self._tracker.log_scalars(news)
            self._held |= {(s.name, s.round): s.value for s in news}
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
