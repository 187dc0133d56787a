"""Where a site keeps its algorithm's state between rounds."""

from pathlib import Path
from typing import Protocol

from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.errors import InputError
from nucfl.protocol.records import Arrays
from nucfl.runs.tensor_files import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 1


class StateLostError(Exception):
    """The state that the server named is not here."""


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
            raise StateLostError(str(error)) from error

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None:
        path = self._path(experiment, token)
        write_atomically(path, save(state, header(FORMAT, _Label(token=token))), mode=0o600)
        # A late message may be handled after a newer one, so only older rounds are surely dead.
        for other in path.parent.glob("*-*.safetensors*"):
            if accepted and _round_of(other.name) < _round_of(accepted):
                other.unlink()

    def _path(self, experiment: str, token: str) -> Path:
        return self._folder / experiment / f"{token}.safetensors"


def _round_of(name: str) -> int:
    return int(name.partition("-")[0])
