"""Rows that a finished model has not seen, with whatever labels and groups their file holds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels
from nucfl.config.data import ReadOptions
from nucfl.config.settings import validate
from nucfl.data.arrays import NamedArrays, find_repeated_array
from nucfl.data.dataset import Dataset
from nucfl.data.groups import hash_ids
from nucfl.data.reading import open_source, read_test_set
from nucfl.data.schema.names import column_key, map_labels, match_classes, normalize_value
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.identifiers import repeats_like_people
from nucfl.data.tables.unlabelled import input_header
from nucfl.data.tables.values import MISSING
from nucfl.errors import InputError, listing
from nucfl.use.predict.inputs import Inputs
from nucfl.use.predict.model import Model
from nucfl.use.predict.referrals import clip_extreme_inputs

log = logging.getLogger("nucfl")

UNLABELLED = -1
Texts = Sequence[str] | None


@dataclass(frozen=True)
class NewRows:
    data: Dataset  # a row with no label has UNLABELLED
    logits: Floats
    referred: NDArray[np.bool_]  # whatever the confidence, as `predict` would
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
    """The inputs are read as `predict` reads them, so other columns do no harm."""
    schema = model.card.data_schema
    inputs = model.read(path, options)
    if not len(inputs.raw):
        raise InputError(f"{path} has no rows.")
    if inputs.carried or inputs.files:
        find = _find_in_columns if inputs.carried else _find_in_folders
        names, ids = find(inputs, schema, options)
        labels = None if names is None else _match_labels(names, schema, options, path)
        groups = None if ids is None else _match_groups(ids, options, path)
    else:
        labels, groups = _find_in_arrays(path, schema, options)
    if options.group and groups is None:
        log.warning(f"{path} has no {options.group} (data.group), so each row counts as a group.")
    if labels is None:
        labels = np.full(len(inputs.raw), UNLABELLED)
    data = Dataset(inputs.raw, labels, schema.classes, str(path), groups=groups)
    logits = model.logits(clip_extreme_inputs(inputs.raw, schema))
    repeated = _find_repeated(path, inputs, schema, options) if groups is None else None
    return NewRows(data, logits, np.array(inputs.reasons) != "", repeated)


def _find_repeated(path: Path, inputs: Inputs, schema: Schema, options: ReadOptions) -> str | None:
    if inputs.carried or inputs.files:
        others = (cells for cells in inputs.carried if cells.name != column_key(options.label))
        return next((cells.heading for cells in others if repeats_like_people(cells)), None)
    with open_source(path, input_header(schema, options), options) as source:
        if isinstance(source, NamedArrays):
            return find_repeated_array(source, len(inputs.raw), also="writer")
    return None


def _find_in_columns(inputs: Inputs, schema: Schema, options: ReadOptions) -> tuple[Texts, Texts]:
    def find(name: str | None) -> Texts:
        found = [cells for cells in inputs.carried if name and cells.name == column_key(name)]
        if len(found) > 1:
            raise InputError(f"Two columns are named {name}. Rename or remove one.")
        return found[0].spellings.to_numpy()[found[0].index].tolist() if found else None

    written = {"label", "confidence", column_key(f"p_{schema.classes[0]}")}
    if column_key(options.label) == "label" and written <= {c.name for c in inputs.carried}:
        raise InputError(
            "The column label holds a model's own predictions, as nucfl predict writes them. Give "
            "the file that they were made from, or name the true labels with --set data.label=NAME."
        )
    return find(options.label), find(options.group)


def _find_in_folders(inputs: Inputs, schema: Schema, options: ReadOptions) -> tuple[Texts, Texts]:
    """Images are labelled by their first folder, if any of those is a class's."""
    folders = [PurePosixPath(file).parts[:-1] for file in inputs.files]
    first = [parts[0] if parts else "" for parts in folders]
    labelled = bool(
        (match_classes(map_labels(set(first), options.label_map), schema.classes) >= 0).any()
    )
    depth = int(labelled)
    grouped = options.group and all(len(parts) > depth for parts in folders)
    return first if labelled else None, [parts[depth] for parts in folders] if grouped else None


def _find_in_arrays(
    path: Path, schema: Schema, options: ReadOptions
) -> tuple[Labels | None, Labels | None]:
    with open_source(path, input_header(schema, options), options) as source:
        if not isinstance(source, NamedArrays):
            return None, None
        if not source.find("y", "Y", "test_labels", "y_test"):
            key = options.group and source.find(options.group)
            return None, hash_ids(map(str, source.load(key).ravel())) if key else None
    dataset = read_test_set(path, options.model_copy(update={"classes": [], "bounds": {}}))
    places = match_classes(dataset.classes, [str(k) for k in range(len(schema.classes))])
    named = match_classes(dataset.classes, schema.classes)
    if schema.declared and not dataset.declared and named.min() < 0 <= places.min():
        # Saved without the training file's `classes`, of which these numbers are the places.
        dataset = replace(dataset, classes=[schema.classes[place] for place in places])
    return dataset.match_labels(schema), dataset.groups


def _match_labels(names: Sequence[str], schema: Schema, options: ReadOptions, path: Path) -> Labels:
    """An empty cell is an outcome that is not known yet."""
    distinct, index = np.unique_inverse(np.array(names))
    mapped = map_labels(distinct.tolist(), options.label_map)
    places = match_classes(mapped, schema.classes)
    if unknown := [
        n
        for n, k in zip(mapped, places, strict=True)
        if k < 0 and normalize_value(n) not in MISSING
    ]:
        raise InputError(
            f"{path} has the labels {listing(unknown)}, which are not among the model's classes "
            f"({listing(schema.classes)}). Remove those rows, or rename them with data.label_map."
        )
    return places[index]


def _match_groups(ids: Sequence[str], options: ReadOptions, path: Path) -> Labels:
    if gaps := [row for row, name in enumerate(ids, 1) if name.lower() in MISSING]:
        raise InputError(
            f"{path}: data row {gaps[0]} has no {options.group}. Fill it in, or remove the row."
        )
    return hash_ids(ids)


FILE_KEYS = ("columns", "decimal", "encoding", "image", "missing", "sheet", "text")
LABELLED_KEYS = (*FILE_KEYS, "label", "label_map", "group")


def change_options(
    trained: ReadOptions, values: Mapping[str, Any], keys: tuple[str, ...]
) -> ReadOptions:
    changes = values.get("data", {})
    if values.keys() - {"data"} or not isinstance(changes, dict) or changes.keys() - set(keys):
        names = listing(f"data.{key}" for key in keys)
        raise InputError(f"Here --set only says how to read the input: {names}.")
    return validate(ReadOptions, {**trained.model_dump(), **changes}, "data")
