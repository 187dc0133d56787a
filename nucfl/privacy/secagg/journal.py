"""The masked sums that sites may have confirmed, kept until a checkpoint makes them needless.

A site confirms one cohort for a slot, so a resumed server cannot ask again. It finishes from here.
"""

import shutil
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.privacy.secagg.bonawitz.context import Slot
from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.messages import RevealedShares
from nucfl.privacy.secagg.bonawitz.server import Cohort, Unmasker
from nucfl.privacy.secagg.bonawitz.values import sha256
from nucfl.protocol.faults import Failure
from nucfl.runs.tensor_files import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 1


class _Starts(BaseModel):
    count: int


class _Entry(BaseModel):
    cohort: Cohort
    failures: dict[str, Failure]


class _Shares(BaseModel):
    by_site: dict[str, RevealedShares]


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

    def save_sum(self, cohort: Cohort, total: Vector, failures: dict[str, Failure]) -> None:
        entry = _Entry(cohort=cohort, failures=failures)
        _write(self._path(cohort.context.slot, "sum"), entry, total=total)

    def save_shares(self, unmasker: Unmasker) -> None:
        _write(self._path(unmasker.context.slot, "shares"), _Shares(by_site=unmasker.shares))

    def load(self, slot: Slot) -> tuple[Unmasker, Vector, dict[str, Failure]] | None:
        if not self._path(slot, "sum").exists():
            return None
        arrays, entry = read_tensors(self._path(slot, "sum"), "np", FORMAT, _Entry)
        unmasker = Unmasker(entry.cohort)
        if (path := self._path(slot, "shares")).exists():
            unmasker.shares = read_tensors(path, "np", FORMAT, _Shares)[1].by_site
        return unmasker, np.require(arrays["total"], requirements="W"), entry.failures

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
