"""A table of new rows, read by a trained model's schema."""

import math
from dataclasses import replace

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.data.findings import does_not_fit
from nucfl.data.schema.conform import conform_columns, conform_shape
from nucfl.data.schema.names import column_key, is_number
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.header import Header
from nucfl.data.tables.problems import Problems, read_each
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import MISSING, ColumnReader, Values
from nucfl.errors import listing


def input_header(schema: Schema, options: ReadOptions) -> Header:
    if options.image or options.text or schema.backbone:
        key, name = ("text", options.text) if options.text else ("image", options.image)
        problem = f"has no column named {name}." if name else "is a table."
        advice = f"Name the column of {'texts' if options.text else 'image files'} with --set"
        inputs = [n for n in options.columns if column_key(n) != column_key(options.label)]
        layouts = [options.columns, inputs] if options.columns else ()
        problem = f"{problem} {advice} data.{key}=NAME."
        return Header([name or key], problem, layouts, prose=bool(options.text))
    if schema.kind != "table":
        numbering = [str(place) for place in range(math.prod(schema.shape))]
        problem = f"does not have the {len(numbering)} columns that the model takes."
        return Header([options.label], problem, [numbering])
    names = [column.name for column in schema.columns]
    # A file with no header is laid out like the training files, with or without their label.
    inputs = [name for name in options.columns if column_key(name) != column_key(options.label)]
    problem = f"has no header with the model's columns ({listing(names)}). Add one."
    return Header(names, problem, [options.columns, inputs] if options.columns else ())


def read_rows(table: Table, schema: Schema, options: ReadOptions) -> tuple[Values, list[Cells]]:
    """Raw rows for the Encoder, and the columns that the model does not use."""
    if schema.kind != "table":
        return _read_flat_rows(table, schema, options)
    found = {column.name: cells for column in schema.columns if (cells := table.find(column.name))}
    reader = ColumnReader(table, found.values(), options)
    columns = [column for column in schema.columns if column.name in found]
    x = np.full((len(table), len(columns)), np.nan, np.float32)
    problems = Problems(table.origin, options)
    if lacking := [column.name for column in schema.columns if column.name not in found]:
        problem = f"lacks columns that the model needs: {listing(lacking, most=100)}."
        problems.add(does_not_fit(table.origin, problem))
    for place, column in enumerate(columns):
        cells = found[column.name]
        with problems.collecting():
            if column.kind == "number":
                x[:, place] = reader.numbers(cells)
            elif column.kind == "category":
                columns[place], x[:, place] = reader.categories(cells, column.categories)
    problems.raise_any()
    unused = [cells for cells in table.columns if cells.name and cells.name not in found]
    return conform_columns(x, columns, schema, table.origin), unused


def _read_flat_rows(
    table: Table, schema: Schema, options: ReadOptions
) -> tuple[Values, list[Cells]]:
    """For a model trained on arrays: one flattened input a row, with or without a header."""
    label, width = table.find(options.label), math.prod(schema.shape)
    columns = [cells for cells in table.columns if cells is not label]
    if len(columns) != width:
        raise does_not_fit(
            table.origin, f"has {len(columns)} columns, but the model takes {width}."
        )
    if table.rows_above is None and len(table) and _starts_with_headings(columns):
        columns = [Cells.of(c.heading, c.position, c.values.take(c.index[1:])) for c in columns]
        table = replace(table, columns=columns, lines=table.lines[1:])
    reader = ColumnReader(table, columns, options)
    x = np.column_stack(read_each(columns, reader.numbers, table.origin))
    return conform_shape(x, schema, table.origin), [label] if label else []


def _starts_with_headings(columns: list[Cells]) -> bool:
    """Whether the first row is words, or the 0, 1, 2, ... that pandas writes as a header."""
    first = [cells.spellings.iloc[cells.index[0]] for cells in columns]
    words = all(not is_number(t.replace(",", ".")) and t.lower() not in MISSING for t in first)
    return words or first == [cells.heading for cells in columns]
