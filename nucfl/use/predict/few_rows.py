"""A short DataFrame of clean values, read without the cost of the table reader's pandas calls.

It takes only cells that have one possible meaning, and leaves every other frame to that reader.
"""

import math

import numpy as np
import pandas as pd

from nucfl.config.data import ReadOptions
from nucfl.data.schema.features import FLOAT32_MAX, Column
from nucfl.data.schema.names import column_key, is_number, normalize_value
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.values import Values

_MOST_ROWS = 100


def read_few_rows(frame: pd.DataFrame, schema: Schema, options: ReadOptions) -> Values | None:
    places = {column_key(str(name)): place for place, name in enumerate(frame.columns.tolist())}
    if schema.kind != "table" or not 0 < len(frame) <= _MOST_ROWS or len(places) < frame.shape[1]:
        return None
    # Numbers that mark a gap are matched with a tolerance, which is the reader's job.
    if any(is_number(normalize_value(word)) for word in options.missing):
        return None
    cells = frame.to_numpy(object)
    try:
        columns = [_read_column(cells[:, places[c.name]].tolist(), c) for c in schema.columns]
    except KeyError:
        return None
    return np.array(columns, np.float32).T.copy()


def _read_column(cells: list[object], column: Column) -> list[float]:
    """Raises KeyError for a cell that is not plainly a number, a known category or a gap."""
    codes = dict(zip(column.categories, column.codes.tolist(), strict=True))
    values = []
    for cell in cells:
        if cell is None or (type(cell) is float and math.isnan(cell)):
            values.append(math.nan)
        elif type(cell) is str and not is_number(normalize_value(cell)):
            values.append(codes[normalize_value(cell)])
        elif type(cell) is not int and type(cell) is not float:
            raise KeyError(cell)
        elif column.kind == "number" and abs(cell) <= FLOAT32_MAX:
            values.append(cell)
        else:
            values.append(codes[normalize_value(str(cell))])
    return values
