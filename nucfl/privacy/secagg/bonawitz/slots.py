"""What a site remembers of each slot. It is on disk before the reply that depends on it leaves."""

import json
import shutil
from pathlib import Path
from typing import Protocol

import numpy as np
from pydantic import Field

from nucfl.errors import InputError
from nucfl.privacy.secagg.bonawitz.context import Context, Slot
from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.messages import PublicKeys, RevealedShares, SealedShares
from nucfl.privacy.secagg.bonawitz.roster import IdentityRoster
from nucfl.privacy.secagg.bonawitz.values import RefusedError, Value, sha256
from nucfl.runtime.files import check_format, replacing, write_atomically

FORMAT = 1


class Secrets(Value):
    sealing: bytes
    masking: bytes
    seed: bytes


class SlotState(Value):
    format: int = FORMAT
    roster: IdentityRoster
    context: Context
    # Step 0. The secrets are erased in step 2, which is their last use.
    secrets: Secrets | None
    own_keys: PublicKeys
    # Step 1.
    keys: dict[str, PublicKeys] | None = None
    sealed: SealedShares | None = None
    # From step 1 its own, and from step 2 all of U2's: a seed's share, then a masking key's.
    # They are erased in step 4.
    held: dict[str, tuple[bytes, bytes]] = Field(default_factory=dict)
    senders: tuple[str, ...] | None = None  # step 2
    confirmed: tuple[str, ...] | None = None  # step 3
    revealed: RevealedShares | None = None  # step 4


class SlotStore(Protocol):
    def load(self, slot: Slot) -> SlotState | None: ...

    def save(self, state: SlotState) -> None: ...

    def save_vector(self, slot: Slot, masked: Vector) -> None: ...

    def load_vector(self, slot: Slot) -> Vector: ...


class DiskSlots:
    """Files in FOLDER/RUN/masks/ROUND, for a run's last two rounds. Earlier rounds are closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, slot: Slot) -> SlotState | None:
        if any(later > slot.round + 1 for later in self._rounds(slot)):
            raise RefusedError("slot-closed")
        path = self._path(slot)
        if not path.exists():
            return None
        content = path.read_bytes()
        try:
            check_format(dict(json.loads(content)).get("format"), FORMAT, path)
            return SlotState.from_bytes(content)
        except InputError:
            raise
        except (TypeError, ValueError):
            # To start the slot afresh could confirm a second cohort. The cause quotes secrets.
            raise InputError(f"{path} is damaged, so this site cannot join that sum.") from None

    def save(self, state: SlotState) -> None:
        slot = state.context.slot
        write_atomically(self._path(slot), state.to_bytes(), mode=0o600)
        if state.senders is None or state.confirmed is not None:
            self._vector_path(slot).unlink(missing_ok=True)
        for earlier, folder in self._rounds(slot).items():
            if earlier < slot.round - 1:
                shutil.rmtree(folder)

    def save_vector(self, slot: Slot, masked: Vector) -> None:
        with replacing(self._vector_path(slot), mode=0o600) as scratch:
            scratch.write_bytes(masked.data)

    def load_vector(self, slot: Slot) -> Vector:
        if not self._vector_path(slot).exists():
            raise RefusedError("out-of-order")
        return np.fromfile(self._vector_path(slot), np.uint8)

    def _rounds(self, slot: Slot) -> dict[int, Path]:
        folders = (self._folder / slot.run / "masks").glob("*")
        return {int(folder.name): folder for folder in folders if folder.name.isdecimal()}

    def _path(self, slot: Slot) -> Path:
        name = sha256(slot.question.encode()).hex()
        return self._folder / slot.run / "masks" / str(slot.round) / f"{name}.json"

    def _vector_path(self, slot: Slot) -> Path:
        return self._path(slot).with_suffix(".masked")
