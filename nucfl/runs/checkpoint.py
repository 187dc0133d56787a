"""Everything that the server needs in order to go on after a round, in one file."""

import secrets
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from safetensors.numpy import save

from nucfl.config.data import Share
from nucfl.data.schema import Schema
from nucfl.protocol.records import Arrays
from nucfl.runs.tensor_files import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 1


class Member(BaseModel):
    """A site, as the server remembers it."""

    examples: int
    share: Share
    digest: str  # to notice data that changed before a resume
    state: str | None = None  # the token of its last accepted algorithm state


class Progress(BaseModel):
    experiment: str = Field(default_factory=lambda: secrets.token_hex(8))
    fixed: dict[str, Any]  # the config keys that a resume must keep
    server_evaluates: bool
    round: int = 0
    data_schema: Schema | None = None
    sites: dict[str, Member] = Field(default_factory=dict)
    state_is_stale: bool = False  # a site's share of the algorithm's state has gone
    integral: float = 0.0  # global DCA's controller
    pressure: float = 0.0
    notes: list[str] = Field(default_factory=list)
    # The history is written after the checkpoint, so a crash may leave it without these.
    latest_records: list[dict[str, Any]] = Field(default_factory=list)


def save_checkpoint(path: Path, arrays: Arrays, progress: Progress) -> None:
    write_atomically(path, save(arrays, header(FORMAT, progress)))


def load_checkpoint(path: Path) -> tuple[Arrays, Progress]:
    return read_tensors(path, "np", FORMAT, Progress)
