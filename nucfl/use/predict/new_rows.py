"""Rows that a finished model has not seen, with their labels, their groups and its logits."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels
from nucfl.config.data import ReadOptions
from nucfl.config.settings import validate
from nucfl.data.dataset import UNLABELLED, Dataset
from nucfl.errors import InputError, listing
from nucfl.use.predict.model import Model
from nucfl.use.predict.referrals import clip_extreme_inputs

log = logging.getLogger("nucfl")

# The keys that `--set` may change: for any new file, and for one whose labels are used.
FILE_KEYS = ("columns", "decimal", "encoding", "image", "missing", "sheet", "text")
LABELLED_KEYS = (*FILE_KEYS, "label", "label_map", "group")


@dataclass(frozen=True)
class NewRows:
    data: Dataset  # a row with no label has UNLABELLED
    logits: Floats
    referred: NDArray[np.bool_]  # the rows that `predict` would refer, whatever their confidence
    repeated: str | None = None  # a column that seems to name groups, where none is set

    @property
    def labelled(self) -> Labels:
        return np.flatnonzero(self.data.y != UNLABELLED)

    def take(self, places: Labels) -> "NewRows":
        parts = self.data.take(places), self.logits[places], self.referred[places]
        return NewRows(*parts, self.repeated)

    def independent(self) -> "NewRows":
        """One row of each group."""
        return self.take(self.data.one_per_group(seed=0))


def read_new_rows(path: Path, model: Model, options: ReadOptions) -> NewRows:
    """Read a file as `predict` does, with its labels and groups, and run the model on it."""
    rows = model.read(path, options, keep="labels")
    if not len(rows):
        raise InputError(f"{path} has no rows.")
    if options.group and rows.groups is None:
        log.warning(f"{path} has no {options.group} (data.group), so each row counts as a group.")
    logits = model.logits(clip_extreme_inputs(rows.x, model.card.data_schema))
    return NewRows(rows, logits, np.array(rows.reasons) != "", rows.repeated_id)


def change_options(
    trained: ReadOptions, values: Mapping[str, Any], keys: tuple[str, ...]
) -> ReadOptions:
    """The model's read options with the changes that `--set` asks for, which must be in `keys`."""
    changes = values.get("data", {})
    if values.keys() - {"data"} or not isinstance(changes, dict) or changes.keys() - set(keys):
        names = listing(f"data.{key}" for key in keys)
        raise InputError(f"Here --set only says how to read the input: {names}.")
    return validate(ReadOptions, {**trained.model_dump(), **changes}, "data")
