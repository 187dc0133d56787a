"""rounds.jsonl while a run is going: a listener that appends a line for each round."""

import os

from nucfl.errors import InputError
from nucfl.runs.events import Event, RoundEvaluated, RoundFinished
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import RoundRecord


class HistoryWriter:
    """A crash can tear the last two lines, so they are restored from the checkpoint's `latest`."""

    def __init__(self, folder: RunFolder, latest: list[RoundRecord]) -> None:
        self._path = folder.history_path
        self._last: RoundRecord | None = None
        settled = latest[0].round - 1 if latest else 0
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        if len(lines) < settled:
            raise InputError(f"{self._path} has lost rounds. Restore it from a copy.")
        self._start = self._end = sum(map(len, lines[:settled]))  # of the last line
        for record in latest:
            self._write(record, self._end)

    def __call__(self, event: Event) -> None:
        if isinstance(event, RoundFinished):
            self._write(event.record, self._end)
        elif isinstance(event, RoundEvaluated) and self._last:
            self._write(self._last.model_copy(update={"metrics": event.metrics}), self._start)

    def _write(self, record: RoundRecord, offset: int) -> None:
        line = record.model_dump_json(exclude_defaults=True).encode() + b"\n"
        try:
            with self._path.open("ab") as file:
                file.truncate(offset)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            error.filename = str(self._path)
            raise
        self._last, self._start, self._end = record, offset, offset + len(line)
