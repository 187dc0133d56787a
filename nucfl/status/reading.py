"""A run's status, from its folder."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import RoundMetrics, RoundRecord
from nucfl.runs.status import FORMAT, Status
from nucfl.runs.stored import read_json

_RECENT_ROUNDS = 5


class Course:
    """The little of a history that a status shows."""

    def __init__(self, history: Sequence[RoundRecord] = ()) -> None:
        self._seconds: dict[int, float] = {}
        self._metrics: dict[int, RoundMetrics] = {}
        for record in history:
            self.add_round(record)

    def add_round(self, record: RoundRecord) -> None:
        self._seconds[record.round] = record.seconds
        self.add_metrics(record.round, record.metrics)

    def add_metrics(self, number: int, metrics: RoundMetrics | None) -> None:
        if metrics:
            self._metrics[number] = metrics

    def fill_in(self, status: Status, is_risk: bool) -> None:
        """Accuracy says nothing of a rare outcome, so a risk is shown by its log loss alone."""
        if seconds := list(self._seconds.values()):
            status.round = max(self._seconds)
            status.seconds_per_round = median(seconds[-_RECENT_ROUNDS:])
        for key in ("nll",) if is_risk else ("nll", "accuracy", "ece"):
            if curve := {n: own[key] for n, own in sorted(self._metrics.items()) if key in own}:
                status.curves[key] = curve


def was_risk(folder: RunFolder) -> bool:
    metrics = folder.summary().metrics if folder.finished else None
    return bool(metrics and metrics.is_risk)


def read_status(run: Path) -> Status:
    folder = RunFolder(run)
    if folder.status_path.is_file():
        return read_json(folder.status_path, Status, FORMAT)
    if not (folder.finished or folder.checkpoint_dir.is_dir()):
        raise InputError(f"{run} holds no run. Name the folder that was given as --out.")
    # The run is starting, or is a sweep's or an earlier release's, which keep no status.
    written = folder.history_path if folder.history_path.exists() else folder.path
    status = Status(
        state="finished" if folder.finished else "running",
        updated=datetime.fromtimestamp(written.stat().st_mtime, UTC),
    )
    Course(folder.history()).fill_in(status, was_risk(folder))
    return status
