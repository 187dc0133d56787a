"""A table of new rows, read by a trained model's schema."""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from nucfl.config.data import Reading
from nucfl.data.fitting import fit_columns, fit_shape, misfit
from nucfl.data.names import column_key, is_number
from nucfl.data.schema import Schema
from nucfl.data.tables.layout import Wanted
from nucfl.data.tables.opening import from_frame, open_table
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import MISSING, ColumnReader, Values
from nucfl.errors import listing


def read_rows(
    source: Path | pd.DataFrame, schema: Schema, reading: Reading
) -> tuple[Values, list[Cells]]:
    """Raw rows for the Encoder, and the columns that the model does not use."""
    names = [column.name for column in schema.columns]
    # A file with no header is laid out like the training files, with or without their label.
    label = column_key(reading.label)
    layouts = [reading.columns, [name for name in reading.columns if column_key(name) != label]]
    if isinstance(source, Path):
        table = open_table(source, Wanted(names, layouts if reading.columns else ()), reading)
    else:
        if list(source.columns) == list(range(source.shape[1])):
            fitting = [layout for layout in (names, *layouts) if len(layout) == source.shape[1]]
            source = source.set_axis(fitting[0], axis=1) if fitting else source
        table = from_frame(source, "The input")
    found = {name: cells for name in names if (cells := table.find(name))}
    if lacking := [name for name in names if name not in found]:
        raise misfit(table.origin, f"lacks columns that the model needs: {listing(lacking)}.")
    reader = ColumnReader(table, found.values(), reading)
    x, columns = np.full((len(table), len(names)), np.nan, np.float32), []
    for place, wanted in enumerate(schema.columns):
        column = wanted
        if wanted.kind == "number":
            x[:, place] = reader.numbers(found[wanted.name])
        elif wanted.kind == "category":
            column, x[:, place] = reader.categories(found[wanted.name], wanted.categories)
        columns.append(column)
    unused = [cells for cells in table.columns if cells.name and cells.name not in found]
    return fit_columns(x, columns, schema, table.origin), unused


def read_flat_rows(
    source: Path | pd.DataFrame, schema: Schema, reading: Reading
) -> tuple[Values, list[Cells]]:
    """For a model trained on arrays: one flattened input a row, with or without a header."""
    width = math.prod(schema.shape)
    if isinstance(source, Path):
        layout = [str(place) for place in range(width)]
        wanted = Wanted([reading.label], [layout], named_by="the model takes")
        table = open_table(source, wanted, reading)
        if [cells.heading for cells in table.columns] == layout:
            table = _without_header(table, layout)
    else:
        table = from_frame(source, "The input")
    label = table.find(reading.label)
    columns = [cells for cells in table.columns if cells is not label]
    if len(columns) != width:
        raise misfit(table.origin, f"has {len(columns)} columns, but the model takes {width}.")
    reader = ColumnReader(table, columns, reading)
    x = np.column_stack([reader.numbers(cells) for cells in columns])
    return fit_shape(x, schema, table.origin), [label] if label else []


def _without_header(table: Table, numbering: list[str]) -> Table:
    """Drop a first row of words, or the 0, 1, 2, ... that pandas writes for unnamed columns."""
    first = [cells.values.iloc[cells.index[0]] for cells in table.columns if len(table)]
    words = all(not is_number(t.replace(",", ".")) and t.lower() not in MISSING for t in first)
    if not words and first != numbering:
        return table
    columns = [Cells.of(c.heading, c.values.take(c.index[1:])) for c in table.columns]
    return Table(table.origin, columns, table.lines[1:], table.delimiter)
