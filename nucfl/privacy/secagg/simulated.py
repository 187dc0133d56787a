"""A simulated site's masker, which keeps its slots in Flower's Context."""

from dataclasses import dataclass
from functools import lru_cache

from flwr.app import ConfigRecord, Context

from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.messages import MIN_COHORT, Identity, IdentityRoster, Slot
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.bonawitz.store import Confirmed, SlotState
from nucfl.privacy.secagg.bonawitz.values import RefusedError

_RECORD = "nucfl-masks"


@dataclass(frozen=True)
class ContextSlots:
    """A simulated site's slots of one round. Its replies are never lost, so no vector is kept.

    Its server is the user's own, so it keeps no record of what it confirmed either.
    """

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

    def load_confirmed(self, run: str, subject: str) -> Confirmed | None:
        return None

    def save_confirmed(self, run: str, subject: str, confirmed: Confirmed) -> None:
        return

    def _record(self) -> ConfigRecord:
        record = self.context.state.get(_RECORD)
        return record if isinstance(record, ConfigRecord) else ConfigRecord()


def simulated_masker(name: str, names: tuple[str, ...], context: Context) -> Masker:
    return Masker(Identity.simulate(name), _fingerprint(names), ContextSlots(context))


@lru_cache(maxsize=1)
def _fingerprint(names: tuple[str, ...]) -> str | None:
    return IdentityRoster.simulate(names).fingerprint if len(names) >= MIN_COHORT else None
