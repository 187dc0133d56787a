"""Rows that are given by their fields' names, as a form or a web request holds them."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from pandas.api.types import is_list_like

from nucfl.data.memory import NEW_INPUT
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing


def frame_records(x: Any, schema: Schema) -> Any:
    """A dict, a list of dicts or one row of a DataFrame, as a DataFrame. All else is unchanged."""
    if isinstance(x, pd.Series) and schema.columns and x.index.inferred_type == "string":
        x = x.to_dict()
    if isinstance(x, Mapping):
        if x and all(map(is_list_like, x.values())):
            if len(set(map(len, x.values()))) > 1:
                raise InputError(f"{NEW_INPUT} has columns that differ in length.")
            return pd.DataFrame(dict(x))
        x = [x]
    if not (isinstance(x, list | tuple) and any(isinstance(row, Mapping) for row in x)):
        return x
    for number, row in enumerate(x, start=1):
        if not isinstance(row, Mapping):
            raise InputError(f"{NEW_INPUT} is a list of dicts, but row {number} is not one.")
        if several := [str(name) for name, value in row.items() if is_list_like(value)]:
            raise InputError(
                f"{NEW_INPUT} has several values for {listing(several)} in row {number}. A dict "
                "is one row, with a number, a text or None for each name."
            )
    # As objects, whole numbers keep their digits beside a missing value.
    return pd.DataFrame([dict(row) for row in x], dtype=object)
