"""Keeping status.json and status.html up to date, from a thread of the run's own process."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from nucfl.config.sections import Config
from nucfl.errors import InputError, RunError
from nucfl.report.html import render
from nucfl.runs.events import Event, RoundEvaluated, RoundFinished
from nucfl.runs.folder import RunFolder
from nucfl.runs.status import RunState, Status
from nucfl.runtime.files import write_atomically
from nucfl.server.transport import Transport
from nucfl.status import wording
from nucfl.status.reading import Course, was_risk

log = logging.getLogger("nucfl")

SECONDS_PER_UPDATE = 3


class Board:
    """A listener. The run's thread tells it of rounds, and its own asks the transport of sites."""

    def __init__(self, folder: RunFolder, config: Config, transport: Transport) -> None:
        self._folder, self._config, self._transport = folder, config, transport
        self._lock, self._has_warned = threading.Lock(), False
        self._is_risk = was_risk(folder)  # a resume may train no round that would say
        try:
            self._course = Course(folder.history())
        except InputError:  # a crash tore the last line, which the run mends before its next round
            self._course = Course()

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, RoundEvaluated):
                self._course.add_metrics(event.round, event.metrics)
            elif isinstance(event, RoundFinished):
                self._course.add_round(event.record)
                self._is_risk = event.is_risk

    def post(self, state: RunState = "running", cause: str = "") -> None:
        transport, folder, is_running = self._transport, self._folder, state == "running"
        status = Status(
            state=state,
            updated=datetime.now(UTC),
            doing=transport.doing if is_running else cause,
            rounds=self._config.most_rounds,
            timeout=self._config.strategy.timeout,
            sites=transport.list_sites() if is_running and not transport.is_simulated else {},
        )
        with self._lock:
            self._course.fill_in(status, self._is_risk)
        try:
            write_atomically(folder.status_path, status.model_dump_json())
            values = wording.for_page(status, folder, SECONDS_PER_UPDATE)
            write_atomically(folder.status_page_path, render("status.html", **values))
        except OSError as error:  # the run's own writes decide whether it can go on
            if not self._has_warned:
                log.warning("Cannot keep %s up to date: %s.", folder.status_path, error.strerror)
            self._has_warned = True


@contextmanager
def posting_status(folder: RunFolder, config: Config, transport: Transport) -> Iterator[Board]:
    board, ended = Board(folder, config, transport), threading.Event()

    def keep_posting() -> None:
        while not ended.wait(SECONDS_PER_UPDATE):
            board.post()

    board.post()
    (thread := threading.Thread(target=keep_posting, daemon=True)).start()
    outcome: tuple[RunState, str] = "stopped", ""
    try:
        yield board
        outcome = "finished", ""
    except Exception as error:
        # Any other error may quote data, and a run's folder is passed around.
        outcome = "failed", str(error) if isinstance(error, RunError) else "Its output says why."
        raise
    finally:
        ended.set()
        thread.join()
        board.post(*outcome)
