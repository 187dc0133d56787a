"""What `--set` may change about the way in which a finished model reads a new file."""

from collections.abc import Mapping
from typing import Any

from nucfl.config.data import ReadOptions
from nucfl.config.settings import validate
from nucfl.errors import InputError, listing

FILE_KEYS = ("columns", "decimal", "encoding", "image", "missing", "sheet", "text")
LABELLED_KEYS = (*FILE_KEYS, "label", "label_map", "group")


def change_reading(
    trained: ReadOptions, values: Mapping[str, Any], keys: tuple[str, ...]
) -> ReadOptions:
    changes = values.get("data", {})
    if values.keys() - {"data"} or not isinstance(changes, dict) or changes.keys() - set(keys):
        names = listing(f"data.{key}" for key in keys)
        raise InputError(f"Here --set only says how to read the input: {names}.")
    return validate(ReadOptions, {**trained.model_dump(), **changes}, "data")
