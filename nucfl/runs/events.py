"""A run's progress. The history file, the progress bar and trackers all listen to these."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nucfl.config.sections import Config
from nucfl.runs.records import RoundMetrics, RoundRecord, Summary


@dataclass(frozen=True)
class RunStarted:
    config: Config
    out: Path
    resumed: bool


@dataclass(frozen=True)
class RoundFinished:
    """It is sent once the round's checkpoint is safe."""

    record: RoundRecord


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
                text = f"accuracy {metrics['accuracy']:.1%}  ECE {metrics['ece']:.1%}"
                text += f" (after round {measured})" if measured < number else ""
            self._show(number, text)
