"""The masked sums that sites may have confirmed, kept until a checkpoint makes them needless.

A site confirms one cohort for a slot, so a resumed server must finish from here.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from pydantic import BaseModel, Field
from safetensors.numpy import save

from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.messages import RevealedShares, Slot
from nucfl.privacy.secagg.bonawitz.server import Cohort, Unmasker
from nucfl.privacy.secagg.bonawitz.values import sha256
from nucfl.protocol.faults import Failure
from nucfl.protocol.messages import ENVELOPE
from nucfl.protocol.records import METRICS, records_of
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 2  # format 1 lacks only fields that have defaults


@dataclass(frozen=True)
class StoredSum:
    cohort: Cohort
    total: Vector
    failures: dict[str, Failure]
    beside: dict[str, RecordDict]  # what each site sent without masks, in the order of adding
    state_name: str


class _Starts(BaseModel):
    count: int


class _Beside(BaseModel, ser_json_inf_nan="constants"):
    """Packed arrays can be large, so they lie among the file's arrays, under `SITE/KEY`."""

    texts: dict[str, str]
    packed: list[str]
    numbers: dict[str, float]


class _Entry(BaseModel):
    cohort: Cohort
    failures: dict[str, Failure]
    beside: dict[str, _Beside] = Field(default_factory=dict)
    state_name: str | None = None  # in format 1, the round alone named the sites' state


class _Shares(BaseModel):
    by_site: dict[str, RevealedShares]


class _Sites(BaseModel):
    sites: tuple[str, ...]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / "starts.safetensors"
        starts = read_tensors(path, "np", FORMAT, _Starts)[1].count + 1 if path.exists() else 0
        _write(path, _Starts(count=starts))
        self._attempt = starts << 32

    def next_attempt(self) -> int:
        """Higher than any before it, those of earlier starts included."""
        self._attempt += 1
        return self._attempt

    def save_sum(self, stored: StoredSum) -> None:
        arrays, beside = {"total": stored.total}, {}
        for site, content in stored.beside.items():
            fields = records_of(content, ConfigRecord).get(ENVELOPE, ConfigRecord())
            numbers = records_of(content, MetricRecord).get(METRICS, MetricRecord())
            packed = {key: value for key, value in fields.items() if isinstance(value, bytes)}
            arrays |= {f"{site}/{k}": np.frombuffer(v, np.uint8) for k, v in packed.items()}
            beside[site] = _Beside(
                texts={key: value for key, value in fields.items() if isinstance(value, str)},
                packed=list(packed),
                numbers={k: v for k, v in numbers.items() if not isinstance(v, list)},
            )
        cohort, name = stored.cohort, stored.state_name
        entry = _Entry(cohort=cohort, failures=stored.failures, beside=beside, state_name=name)
        _write(self._path(cohort.context.slot, "sum"), entry, **arrays)

    def load_sum(self, slot: Slot) -> StoredSum | None:
        if not self._path(slot, "sum").exists():
            return None
        arrays, entry = read_tensors(self._path(slot, "sum"), "np", FORMAT, _Entry)
        beside = {site: RecordDict() for site in entry.beside or entry.cohort.sites}
        for site, own in entry.beside.items():
            packed = {key: arrays[f"{site}/{key}"].tobytes() for key in own.packed}
            beside[site][ENVELOPE] = ConfigRecord({**own.texts, **packed})
            beside[site][METRICS] = MetricRecord({**own.numbers})
        total, name = np.require(arrays["total"], requirements="W"), entry.state_name
        return StoredSum(entry.cohort, total, entry.failures, beside, name or f"{slot.round}-0")

    def save_shares(self, unmasker: Unmasker) -> None:
        _write(self._path(unmasker.context.slot, "shares"), _Shares(by_site=unmasker.shares))

    def load_shares(self, slot: Slot) -> dict[str, RevealedShares]:
        path = self._path(slot, "shares")
        return read_tensors(path, "np", FORMAT, _Shares)[1].by_site if path.exists() else {}

    def save_cohort(self, rows: str, sites: tuple[str, ...]) -> None:
        """The sites behind every sum over one model and split. They are kept for the whole run."""
        _write(self._folder / "cohorts" / rows, _Sites(sites=sites))

    def load_cohort(self, rows: str) -> tuple[str, ...] | None:
        path = self._folder / "cohorts" / rows
        return read_tensors(path, "np", FORMAT, _Sites)[1].sites if path.exists() else None

    def forget(self, slot: Slot) -> None:
        for part in ("sum", "shares"):
            self._path(slot, part).unlink(missing_ok=True)

    def forget_before(self, round_number: int) -> None:
        for folder in self._folder.iterdir():
            if folder.name.isdecimal() and int(folder.name) < round_number:
                shutil.rmtree(folder)

    def _path(self, slot: Slot, part: str) -> Path:
        return self._folder / str(slot.round) / f"{sha256(slot.to_bytes()).hex()}.{part}"


def _write(path: Path, facts: BaseModel, **arrays: Vector) -> None:
    write_atomically(path, save(arrays, header(FORMAT, facts)))
