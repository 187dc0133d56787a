"""The server's state, which is all that it needs in order to go on after a round."""

import logging
import secrets
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from safetensors.numpy import save

from nucfl.config.data import Share
from nucfl.core.request import Arrays, add_prefix, select_prefix
from nucfl.data.schema.schema import Schema
from nucfl.models.probe import Probe
from nucfl.runs.records import RoundRecord
from nucfl.runs.tensor_files import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 2
# The fields that hold arrays, by their prefix in the file.
_ARRAYS = {
    "model": "model",
    "state": "algorithm",
    "previous": "previous_update",
    "best": "best_model",
}

log = logging.getLogger("nucfl")


class Member(BaseModel):
    """A site, as the server remembers it."""

    examples: int
    share: Share
    digest: str  # to notice that its data has changed
    state: str | None = None  # the token of its last accepted algorithm state


class BestRound(BaseModel):
    round: int
    loss: float
    sites: list[str]  # whose rows the loss is of


class ServerState(BaseModel):
    experiment: str = Field(default_factory=lambda: secrets.token_hex(8))
    fixed: dict[str, Any]  # the config keys that a resume must keep
    server_evaluates: bool
    round: int = 0
    data_schema: Schema | None = None
    probe: Probe | None = None  # of a model that was given as a function
    frozen_hash: str | None = None  # None in a run of format 1, where nothing is frozen
    sites: dict[str, Member] = Field(default_factory=dict)
    model: Arrays = Field(default_factory=dict, exclude=True)
    algorithm: Arrays = Field(default_factory=dict, exclude=True)
    previous_update: Arrays = Field(default_factory=dict, exclude=True)
    best: BestRound | None = None  # under training.keep = "best"
    best_model: Arrays = Field(default_factory=dict, exclude=True)
    penalty: dict[str, float] = Field(default_factory=dict)
    state_is_stale: bool = False  # a site's share of the algorithm's state has gone
    statistics: list[str] = Field(default_factory=list)  # the wording of each that has arrived
    is_scaled: bool = False  # a private run has had its noised scaling sums
    notes: list[str] = Field(default_factory=list)
    latest_records: list[RoundRecord] = Field(default_factory=list)

    def record_statistic(self, wording: str) -> None:
        if wording not in self.statistics:
            self.statistics.append(wording)

    def note(self, sentence: str) -> None:
        """Tell the user now, and the report's reader later."""
        if sentence not in self.notes:
            log.warning(sentence)
            self.notes.append(sentence)


class _Frozen(BaseModel):
    """The file of frozen tensors needs no facts beside its format."""


def save_checkpoint(path: Path, state: ServerState) -> None:
    arrays: Arrays = {}
    for prefix, name in _ARRAYS.items():
        arrays |= add_prefix(prefix, getattr(state, name))
    write_atomically(path, save(arrays, header(FORMAT, state)))


def load_checkpoint(path: Path) -> ServerState:
    arrays, state = read_tensors(path, "np", FORMAT, ServerState, [_migrate_format_1])
    return state.model_copy(update={n: select_prefix(p, arrays) for p, n in _ARRAYS.items()})


def save_frozen(path: Path, arrays: Arrays) -> None:
    """They never change, so they are written once, beside the checkpoint."""
    write_atomically(path, save(arrays, header(1, _Frozen())))


def load_frozen(path: Path) -> Arrays:
    return read_tensors(path, "np", 1, _Frozen)[0]


def _migrate_format_1(content: dict[str, Any]) -> None:
    content["penalty"] = {"integral": content.pop("integral"), "factor": content.pop("pressure")}
    if decision := content["fixed"].pop("[decision], under global-dca,", None):
        content["fixed"]["decision"] = decision
