"""Where a site keeps its algorithm's state between rounds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from flwr.app import ArrayRecord, Context
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.errors import Fault, InputError
from nucfl.protocol.records import Arrays, from_record, to_record
from nucfl.runs.folder import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 1
STATE_PREFIX = "nucfl-state."


class StateStore(Protocol):
    """A token names one attempt at one round. Only the server knows which attempt counted."""

    def load(self, experiment: str, token: str) -> Arrays: ...

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None: ...


class _Label(BaseModel):
    token: str


class DiskStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, experiment: str, token: str) -> Arrays:
        try:
            return read_tensors(self._path(experiment, token), "np", FORMAT, _Label)[0]
        except InputError as error:
            raise InputError(str(error), public=Fault("state-lost")) from error

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None:
        path = self._path(experiment, token)
        write_atomically(path, save(state, header(FORMAT, _Label(token=token))), mode=0o600)
        # A late message may be handled after a newer one, so only older rounds are safe to delete.
        for other in path.parent.glob("*-*.safetensors*"):
            if accepted and _round_of(other.name) < _round_of(accepted):
                other.unlink()

    def _path(self, experiment: str, token: str) -> Path:
        return self._folder / experiment / f"{token}.safetensors"


@dataclass(frozen=True)
class ContextStore:
    """State in Flower's Context, for a node or worker that has no disk of its own."""

    context: Context
    keeps_accepted: bool = True

    def load(self, experiment: str, token: str) -> Arrays:
        record = self.context.state.get(STATE_PREFIX + token)
        if not isinstance(record, ArrayRecord):
            raise InputError(
                f"This node has lost its state of round {_round_of(token)}, as Flower's Context "
                "does on a restart. Start again, or use nucfl client, which keeps it on disk.",
                public=Fault("state-lost"),
            )
        return from_record(record)

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None:
        kept = f"{STATE_PREFIX}{accepted}" if self.keeps_accepted else None
        for key in [k for k in self.context.state if k.startswith(STATE_PREFIX) and k != kept]:
            del self.context.state[key]
        self.context.state[STATE_PREFIX + token] = to_record(state)


def _round_of(name: str) -> int:
    return int(name.partition("-")[0])
