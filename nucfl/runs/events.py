"""A run's progress as events, and the listeners that keep its history and word its metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nucfl.config.sections import Config
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import RoundMetrics, RoundRecord, Summary
from nucfl.runtime.system import flush_to_disk


@dataclass(frozen=True)
class RunStarted:
    config: Config
    out: Path
    resumed: bool


@dataclass(frozen=True)
class RoundFinished:
    """It is sent once the round's checkpoint is safe."""

    record: RoundRecord
    is_risk: bool = False  # its model is judged by its risks, and not by its likeliest class


@dataclass(frozen=True)
class RoundEvaluated:
    """Metrics that arrived after their round had finished, and before the next one did."""

    round: int
    metrics: RoundMetrics


@dataclass(frozen=True)
class RunFinished:
    """It is sent once the model and the report are written."""

    summary: Summary
    out: Path


Event = RunStarted | RoundFinished | RoundEvaluated | RunFinished
Listener = Callable[[Event], object]


def word_metrics(metrics: RoundMetrics, is_risk: bool) -> str:
    """Accuracy says nothing of a rare outcome, which a good model never makes the likeliest."""
    if is_risk and "nll" in metrics:
        return f"log loss {metrics['nll']:.4f}"
    return f"accuracy {metrics['accuracy']:.1%}  ECE {metrics['ece']:.1%}"


class ProgressText:
    """A listener that knows the latest metrics, in words for a progress line."""

    def __init__(self, show: Callable[[int, str], object]) -> None:
        self._show = show
        self._latest: tuple[int, RoundMetrics] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, RoundEvaluated):
            self._latest = event.round, event.metrics
        elif isinstance(event, RoundFinished):
            number, text = event.record.round, ""
            if event.record.metrics:
                self._latest = number, event.record.metrics
            if self._latest:
                measured, metrics = self._latest
                text = word_metrics(metrics, event.is_risk)
                text += f" (after round {measured})" if measured < number else ""
            self._show(number, text)


class HistoryWriter:
    """A listener that appends a line to rounds.jsonl for each round.

    A crash can tear the last two lines, so they are restored from the checkpoint's `latest`.
    """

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
                flush_to_disk(file.fileno())
        except OSError as error:
            error.filename = str(self._path)
            raise
        self._last, self._start, self._end = record, offset, offset + len(line)
