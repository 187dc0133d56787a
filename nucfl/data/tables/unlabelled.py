"""A table of new rows, read by a trained model's schema."""

from pathlib import Path

import numpy as np
import pandas as pd

from nucfl.config import Reading
from nucfl.data.fitting import fit_columns, misfit
from nucfl.data.names import column_key
from nucfl.data.schema import Column, Schema
from nucfl.data.tables.layout import Wanted
from nucfl.data.tables.opening import from_frame, open_table
from nucfl.data.tables.table import Cells
from nucfl.data.tables.values import ColumnReader, Values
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
        column: Column = wanted
        if wanted.kind == "number":
            x[:, place] = reader.numbers(found[wanted.name])
        elif wanted.kind == "category":
            column, x[:, place] = reader.categories(found[wanted.name], wanted.categories)
        columns.append(column)
    unused = [cells for cells in table.columns if cells.name and cells.name not in found]
    return fit_columns(x, columns, schema, table.origin), unused
