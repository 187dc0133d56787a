"""What a site keeps between the steps of a sum, and of the sums that it has confirmed."""

import shutil
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from pydantic import Field

from nucfl.errors import InputError
from nucfl.privacy.secagg.bonawitz import messages
from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.values import RefusedError, Value, sha256
from nucfl.runtime.files import check_format, parse_json, replacing, write_atomically

FORMAT = 2  # format 1 lacks only fields that have defaults
Stored = TypeVar("Stored", bound=Value)


class Subject(Value):
    """What several sums of a run are about. The site remembers the last that it confirmed."""

    name: str
    has_one_cohort: bool = False  # they could be subtracted, so all must be over the same sites


class Confirmed(Value):
    format: int = FORMAT
    round: int
    request: bytes
    cohort: tuple[str, ...]


class Secrets(Value):
    sealing: bytes
    masking: bytes
    seed: bytes


class SlotState(Value):
    format: int = FORMAT
    roster: messages.IdentityRoster
    context: messages.Context
    # Step 0. The secrets are erased in step 2, which is their last use.
    secrets: Secrets | None
    own_keys: messages.PublicKeys
    # Step 1.
    keys: dict[str, messages.PublicKeys] | None = None
    sealed: messages.SealedShares | None = None
    # From step 1 its own, and from step 2 all of U2's: a seed's share, then a masking key's.
    # They are erased in step 4.
    held: dict[str, tuple[bytes, bytes]] = Field(default_factory=dict)
    # Step 2.
    senders: tuple[str, ...] | None = None
    details: dict[str, float] = Field(default_factory=dict)
    subject: Subject | None = None
    confirmed: tuple[str, ...] | None = None  # step 3
    revealed: messages.RevealedShares | None = None  # step 4


class SlotStore(Protocol):
    def load(self, slot: messages.Slot) -> SlotState | None: ...

    def save(self, state: SlotState) -> None: ...

    def save_vector(self, slot: messages.Slot, masked: Vector) -> None: ...

    def load_vector(self, slot: messages.Slot) -> Vector: ...

    def load_confirmed(self, run: str, subject: str) -> Confirmed | None: ...

    def save_confirmed(self, run: str, subject: str, confirmed: Confirmed) -> None: ...


class DiskSlots:
    """Files in FOLDER/RUN/masks/ROUND, for a run's last two rounds. Earlier rounds are closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, slot: messages.Slot) -> SlotState | None:
        if any(later > slot.round + 1 for later in self._rounds(slot)):
            raise RefusedError("slot-closed")
        return _read(self._path(slot), SlotState)

    def save(self, state: SlotState) -> None:
        slot = state.context.slot
        write_atomically(self._path(slot), state.to_bytes(), mode=0o600)
        if state.senders is None or state.confirmed is not None:
            self._vector_path(slot).unlink(missing_ok=True)
        for earlier, folder in self._rounds(slot).items():
            if earlier < slot.round - 1:
                shutil.rmtree(folder)

    def save_vector(self, slot: messages.Slot, masked: Vector) -> None:
        with replacing(self._vector_path(slot), mode=0o600) as scratch:
            scratch.write_bytes(masked.data)

    def load_vector(self, slot: messages.Slot) -> Vector:
        if not self._vector_path(slot).exists():
            raise RefusedError("out-of-order")
        return np.fromfile(self._vector_path(slot), np.uint8)

    def load_confirmed(self, run: str, subject: str) -> Confirmed | None:
        return _read(self._subject_path(run, subject), Confirmed)

    def save_confirmed(self, run: str, subject: str, confirmed: Confirmed) -> None:
        write_atomically(self._subject_path(run, subject), confirmed.to_bytes(), mode=0o600)

    def _rounds(self, slot: messages.Slot) -> dict[int, Path]:
        folders = (self._folder / slot.run / "masks").glob("*")
        return {int(folder.name): folder for folder in folders if folder.name.isdecimal()}

    def _path(self, slot: messages.Slot) -> Path:
        name = sha256(slot.question.encode()).hex()
        return self._folder / slot.run / "masks" / str(slot.round) / f"{name}.json"

    def _vector_path(self, slot: messages.Slot) -> Path:
        return self._path(slot).with_suffix(".masked")

    def _subject_path(self, run: str, subject: str) -> Path:
        return self._folder / run / "masks" / "confirmed" / f"{sha256(subject.encode()).hex()}.json"


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    if not path.exists():
        return None
    content = path.read_bytes()
    try:
        check_format(dict(parse_json(content)).get("format"), FORMAT, path)
        return kind.from_bytes(content)
    except InputError:
        raise
    except (TypeError, ValueError):
        # To start afresh could confirm a second cohort. The cause quotes secrets.
        raise InputError(f"{path} is damaged, so this site cannot join that sum.") from None
