"""What a tracker does, and the numbers that it is given."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple, Protocol

from nucfl.runs.events import Event, RoundEvaluated, RoundFinished, RunFinished
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import RoundRecord, Summary

Ending = Literal["finished", "failed", "stopped"]


class Scalar(NamedTuple):
    name: str
    round: int
    value: float


class Tracker(Protocol):
    """Any step may raise or hang. After an error the tracker is dropped, and another is made."""

    def __init__(self, folder: RunFolder) -> None:
        """Start the folder's tracked run, or reopen it, and log the settings."""

    def read_scalars(self) -> list[Scalar]:
        """Those that the tracked run holds already, oldest first."""

    def log_scalars(self, scalars: Sequence[Scalar]) -> None: ...

    def log_results(self) -> None:
        """The report and the model."""

    def close(self, ending: Ending) -> None: ...


def list_scalars(event: Event) -> list[Scalar]:
    if isinstance(event, RoundFinished):
        return _number_at(event.record.round, _describe_round(event.record))
    if isinstance(event, RoundEvaluated):
        return _number_at(event.round, event.metrics)
    if isinstance(event, RunFinished):
        return _number_at(event.summary.rounds, _describe_results(event.summary))
    return []


def _describe_round(record: RoundRecord) -> dict[str, object]:
    """Over all sites. One site's own figures stay in the run folder."""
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
    stored = summary.model_dump()
    sections = ("raw", "calibrated", "clinical", "privacy")
    figures = {
        f"{s}/{key}": value for s in sections for key, value in (stored.get(s) or {}).items()
    }
    return {"temperature": summary.temperature, **figures}


def _number_at(number: int, values: Mapping[str, object]) -> list[Scalar]:
    return [Scalar(k, number, float(v)) for k, v in values.items() if isinstance(v, int | float)]
