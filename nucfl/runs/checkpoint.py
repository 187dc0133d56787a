"""The server's state, which is all that it needs in order to go on after a round."""

import logging
import secrets
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field
from safetensors.numpy import save

from nucfl.config.data import Share
from nucfl.core import Arrays, add_prefix, select_prefix
from nucfl.data.schema.schema import Schema
from nucfl.models.given import Given
from nucfl.models.trial import Probe
from nucfl.runs import migrations
from nucfl.runs.records import RoundRecord
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 3
State = TypeVar("State", bound=BaseModel)

log = logging.getLogger("nucfl")


class Member(BaseModel):
    """A site, as the server remembers it."""

    examples: int
    share: Share
    digest: str  # to notice that its data has changed
    identity: str = ""  # its public key for masked updates, in hexadecimal
    is_outdated: bool = Field(default=False, exclude=True)  # it is to describe itself again


class ServerState(BaseModel):
    experiment: str = Field(default_factory=lambda: secrets.token_hex(8))
    fixed: dict[str, Any]  # the config keys that a resume must keep
    server_evaluates: bool
    round: int = 0
    data_schema: Schema | None = None
    architecture: str | None = None  # what model.name came to, if that is auto
    given: Given | None = None
    reference: dict[str, Any] | None = None  # what a site that joins later is compared with
    sparse: list[str] = Field(default_factory=list)  # the columns that some site had mostly empty
    marks: dict[str, str] = Field(default_factory=dict)  # the first site whose rows gave each
    probe: Probe | None = None  # of a model that was given as a function
    frozen_hash: str | None = None  # None in a run of format 1, where nothing is frozen
    sites: dict[str, Member] = Field(default_factory=dict)
    model: Arrays = Field(default_factory=dict, exclude=True)
    fold_models: Arrays = Field(default_factory=dict, exclude=True)  # by the fold that is left out
    # Each learner's state, by its name: the JSON values, and the arrays under "name/field/".
    learners: dict[str, dict[str, Any]] = Field(default_factory=dict)
    learner_arrays: Arrays = Field(default_factory=dict, exclude=True)
    exported: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by finished learner
    statistics: list[str] = Field(default_factory=list)  # the wording of each that has arrived
    is_scaled: bool = False  # the schema holds the sites' scaling sums
    is_counted: bool = False  # sites that noise their sizes have given them
    notes: list[str] = Field(default_factory=list)
    latest_records: list[RoundRecord] = Field(default_factory=list)

    def store(self, name: str, state: BaseModel) -> None:
        self.learners[name] = state.model_dump(mode="json")
        arrays = {k: v for k, v in self.learner_arrays.items() if not k.startswith(f"{name}/")}
        for field in _array_fields(state):
            arrays |= add_prefix(f"{name}/{field}", getattr(state, field))
        self.learner_arrays = arrays

    def restore(self, name: str, first: State) -> State:
        """Return what `store` was last given under this name, or else `first`."""
        if name not in self.learners:
            return first
        own = select_prefix(name, self.learner_arrays)
        arrays = {field: select_prefix(field, own) for field in _array_fields(first)}
        return first.model_validate(self.learners[name] | arrays)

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
    arrays = add_prefix("model", state.model) | add_prefix("learners", state.learner_arrays)
    arrays |= add_prefix("folds", state.fold_models)
    # safetensors takes neither NumPy's scalars nor another order.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_atomically(path, save(arrays, header(FORMAT, state)))


def load_checkpoint(path: Path) -> ServerState:
    steps = (migrations.migrate_checkpoint_1, migrations.migrate_checkpoint_2)
    arrays, state = read_tensors(path, "np", FORMAT, ServerState, steps)
    arrays = migrations.migrate_checkpoint_arrays(arrays)
    fields = {"model": "model", "learner_arrays": "learners", "fold_models": "folds"}
    return state.model_copy(update={k: select_prefix(own, arrays) for k, own in fields.items()})


def save_frozen(path: Path, arrays: Arrays) -> None:
    """Frozen tensors never change, so they are written once, beside the checkpoint."""
    write_atomically(path, save(arrays, header(1, _Frozen())))


def load_frozen(path: Path) -> Arrays:
    return read_tensors(path, "np", 1, _Frozen)[0]


def _array_fields(state: BaseModel) -> list[str]:
    return [name for name, field in type(state).model_fields.items() if field.exclude]
