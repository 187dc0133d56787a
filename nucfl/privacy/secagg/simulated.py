"""Simulated sites run the real protocol, and keep its state in Flower's Context."""

from dataclasses import dataclass
from functools import lru_cache

from flwr.app import ConfigRecord, Context

from nucfl.privacy.secagg.bonawitz.context import Slot
from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.roster import Identity, IdentityRoster
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.bonawitz.slots import SlotState
from nucfl.privacy.secagg.bonawitz.values import RefusedError

_RECORD = "nucfl-masks"


@dataclass(frozen=True)
class ContextSlots:
    """It holds one round. A simulated reply is never lost, so the vector is not kept."""

    context: Context

    def load(self, slot: Slot) -> SlotState | None:
        stored = self._record().get(f"{slot.round} {slot.question}")
        return SlotState.from_bytes(stored) if isinstance(stored, bytes) else None

    def save(self, state: SlotState) -> None:
        slot = state.context.slot
        kept = {k: v for k, v in self._record().items() if k.startswith(f"{slot.round} ")}
        kept[f"{slot.round} {slot.question}"] = state.to_bytes()
        self.context.state[_RECORD] = ConfigRecord(kept)

    def save_vector(self, slot: Slot, masked: Vector) -> None:
        return

    def load_vector(self, slot: Slot) -> Vector:
        raise RefusedError("out-of-order")

    def _record(self) -> ConfigRecord:
        record = self.context.state.get(_RECORD)
        return record if isinstance(record, ConfigRecord) else ConfigRecord()


def simulated_masker(name: str, names: tuple[str, ...], context: Context) -> Masker:
    return Masker(Identity.simulate(name), _fingerprint(names), ContextSlots(context))


@lru_cache(maxsize=1)
def _fingerprint(names: tuple[str, ...]) -> str:
    return IdentityRoster.simulate(names).fingerprint
