"""A table, DataFrame or array of new rows, read by a finished model's schema."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Keep, NewDataset
from nucfl.data.dictionary.absent import check_lacking, unmapped_stop
from nucfl.data.dictionary.answers import is_no_answer, match_values
from nucfl.data.dictionary.mapping import map_table
from nucfl.data.dictionary.unnamed import check_unnamed, name_unknown
from nucfl.data.findings import (
    Mend,
    Remedy,
    Stop,
    collecting,
    does_not_fit,
    raise_stops,
    unconfirmed,
)
from nucfl.data.memory import NEW_INPUT
from nucfl.data.schema.conform import compact, conform_columns
from nucfl.data.schema.features import FLOAT32_MAX, Column
from nucfl.data.schema.naming import (
    MISSING,
    column_key,
    is_listed,
    is_number,
    keep_apart,
    normalize_value,
)
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.formats import from_frame
from nucfl.data.tables.header import model_header
from nucfl.data.tables.outcomes import add_new_outcomes
from nucfl.data.tables.risks import check_range, read_risks
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import (
    ColumnReader,
    Values,
    read_each,
    read_paths,
    read_texts,
)
from nucfl.errors import InputError, listing, visible

_FEW_ROWS, _FEW_WORDS = 100, 10


def read_new_table(
    table: Table, options: ReadOptions, schema: Schema, labelled: bool
) -> NewDataset:
    """Columns that the model does not use are kept as they are, so they cannot cause an error."""
    mapped = map_table(table, options)
    table, used = mapped.table, [*schema.input_names, *options.outcome_columns * labelled]
    passed = {name: source for name, source in mapped.passed.items() if is_listed(name, used)}
    stops = (unmapped_stop(table.origin, *entry, is_new=True) for entry in passed.items())
    raise_stops(unconfirmed(stops, options), table.origin, options)
    if options.image or options.text or schema.backbone:
        rows = _read_content(table, options, schema)
    elif schema.kind == "table":
        rows = _read_columns(table, options, schema)
    else:
        rows = _read_flat_rows(table, options, schema)
    if not labelled or not rows.unused:
        return rows
    if schema.outcome:
        return add_new_outcomes(rows, table, options, schema.outcome)
    written = {"label", "confidence", column_key(f"p_{schema.classes[0]}")}
    if column_key(options.label) == "label" and written <= {cells.name for cells in rows.unused}:
        raise InputError(
            "The column label holds a model's own predictions, as nucfl predict writes them. Give "
            "the file that they were made from, or name the true labels with --set data.label=NAME."
        )
    if label := table.find(options.label):
        rows = rows.with_labels(list(label.spellings), label.index, options.label_map)
    return rows


def read_new_frame(
    frame: pd.DataFrame, options: ReadOptions, schema: Schema, keep: Keep
) -> NewDataset:
    if list(frame.columns) == list(range(frame.shape[1])) and schema.kind == "table":
        # Unnamed columns are in the schema's order, or in that of files with no header.
        header = model_header(schema, options)
        if layouts := [n for n in (header.names, *header.layouts) if len(n) == frame.shape[1]]:
            frame = frame.set_axis(layouts[0], axis=1)
    if keep == "inputs" and (x := read_few_rows(frame, options, schema)) is not None:
        return NewDataset.of(x, schema, NEW_INPUT, "table")
    return read_new_table(from_frame(frame, NEW_INPUT), options, schema, keep == "labels")


def read_new_array(
    x: NDArray[Any], origin: str, options: ReadOptions, schema: Schema
) -> NewDataset:
    """An array of texts, of image files' paths or of a table's columns is read as a table is."""
    if x.ndim == 1 and x.dtype.kind in "OUT" and (schema.backbone or schema.kind == "images"):
        column = options.text or options.image or "image"
        options = options if options.text else options.model_copy(update={"image": column})
        rows = read_new_frame(pd.DataFrame({column: x}), options, schema, "inputs")
        return replace(rows, origin=origin)
    if schema.kind != "table":
        return NewDataset.of(compact(x, origin) if schema.backbone else x, schema, origin, "array")
    names = [column.name for column in schema.columns]
    if x.shape[1:] != schema.shape:
        raise InputError(
            f"{origin} has the shape {x.shape}, but the model takes (rows, {len(names)}), with "
            f"the columns {listing(names, most=30)}. A DataFrame is matched by name."
        )
    recoded = [name for name, entry in options.map.items() if entry.values]
    worded = [
        c.name for c in schema.columns if not (c.coded_by_value or is_listed(c.name, recoded))
    ]
    if worded and x.dtype.kind in "biuf":
        raise InputError(
            f"{origin} holds only numbers, but {listing(worded)} should be text. Pass a DataFrame."
        )
    # An array has no headings, but its values are as this site's files have them.
    entries = {name: e.model_copy(update={"source": None}) for name, e in options.map.items()}
    options = options.model_copy(update={"map": entries})
    rows = read_new_frame(pd.DataFrame(x, columns=names), options, schema, "inputs")
    return replace(rows, origin=origin)


def _read_content(table: Table, options: ReadOptions, schema: Schema) -> NewDataset:
    header, named = model_header(schema, options), [c for c in table.columns if c.name]
    if (cells := table.find(header.names[0])) is None or not (options.image or options.text):
        raise header.not_found(table.origin, [cells.heading for cells in named])
    if options.image:
        paths, mends = read_paths(table, cells, options)
        return NewDataset.of(paths, schema, table.origin, "images", named).with_findings(*mends)
    unused = [other for other in named if other is not cells]
    return NewDataset.of(read_texts(cells), schema, table.origin, "array", unused)


def _read_columns(table: Table, options: ReadOptions, schema: Schema) -> NewDataset:
    found = {column.name: cells for column in schema.columns if (cells := table.find(column.name))}
    reader = ColumnReader(table, found.values(), options)
    columns = [column for column in schema.columns if column.name in found]
    x = np.full((len(table), len(columns)), np.nan, np.float32)
    headings = {cells.name: cells.heading for cells in table.columns}
    findings = list(check_lacking(table.origin, headings, schema, options))
    recoded = []
    for place, column in enumerate(columns):
        cells = found[column.name]
        with collecting(findings):
            if column.name == schema.risk_column:
                x[:, place] = risks = read_risks(table, cells, options)[0]
                findings += check_range(risks, cells.heading, ("map", column.name))
            elif column.kind == "number" and (stop := _check_words(reader, cells, schema)):
                recoded.append(stop)
            elif column.kind == "number":
                x[:, place] = reader.numbers(cells)
            elif column.kind == "category":
                columns[place], x[:, place] = reader.categories(cells, column.categories)
    if any(isinstance(finding, Stop) for finding in findings):
        raise_stops([*findings, *unconfirmed(recoded, options)], table.origin, options)
    # Whether unknown categories stop a file is for `nucfl.drift`, which counts people.
    findings += (f for f in check_unnamed(x, columns, schema, table.origin) if isinstance(f, Mend))
    unknown = name_unknown(x, columns, schema)
    unused = [cells for cells in table.columns if cells.name and cells.name not in found]
    x = conform_columns(x, columns, schema, table.origin)
    rows = NewDataset.of(x, schema, table.origin, "table", unused)
    return replace(rows, unknown=unknown).with_findings(*findings, *recoded)


def _check_words(reader: ColumnReader, cells: Cells, schema: Schema) -> Stop | None:
    """A flag or a scale that is now written in words, such as Y and N.

    The stop goes with the rows, so that it is told with those of the other columns.
    """
    if len(cells.values) > _FEW_WORDS or reader.is_number(cells).any():
        return None
    if not (words := reader.stray_words(cells)) or all(map(is_no_answer, words)):
        return None
    blanks = [word for word in words if is_no_answer(word)]
    is_flag = schema.moments[schema.input_names.index(cells.name)].lower_code == 0
    values = match_values([w for w in words if w not in blanks], ("0", "1")) if is_flag else {}
    entry = {"values": {word: int(value) for word, value in values.items()}, "missing": blanks}
    return Stop(
        f"Column {visible(cells.heading)} has {listing(words)}, where the model takes "
        f"{'0 and 1' if is_flag else 'a number'}. Give it `values` in data.map.",
        "bad-values",
        "data.map",
        (cells.position,),
        [Remedy(("map", cells.name, key), own) for key, own in entry.items() if own and values],
        subject=cells.name,
    )


def _read_flat_rows(table: Table, options: ReadOptions, schema: Schema) -> NewDataset:
    """A model that was trained on arrays takes one flattened input a row, under any header."""
    label, width = table.find(options.label), math.prod(schema.shape)
    columns = [cells for cells in table.columns if cells is not label]
    if len(columns) != width:
        problem = f"has {len(columns)} columns, but the model takes {width}."
        raise does_not_fit(table.origin, problem)
    if table.rows_above is None and len(table) and _starts_with_headings(columns):
        columns = [Cells.of(c.heading, c.position, c.values.take(c.index[1:])) for c in columns]
        table = replace(table, columns=columns, lines=table.lines[1:])
    reader = ColumnReader(table, columns, options)
    x = np.column_stack(read_each(columns, reader.numbers, table.origin))
    return NewDataset.of(x, schema, table.origin, "array", [label] if label else [])


def _starts_with_headings(columns: list[Cells]) -> bool:
    """Whether the first row is words, or the 0, 1, 2, ... that pandas writes as a header."""
    first = [cells.spellings.iloc[cells.index[0]] for cells in columns]
    words = all(not is_number(t.replace(",", ".")) and t.lower() not in MISSING for t in first)
    return words or first == [cells.heading for cells in columns]


def read_few_rows(frame: pd.DataFrame, options: ReadOptions, schema: Schema) -> Values | None:
    """A fast path for a short frame, which spares the pandas calls that `ColumnReader` makes.

    It takes only cells that have one possible meaning, and gives None for every other frame.
    """
    places = {column_key(str(name)): place for place, name in enumerate(frame.columns.tolist())}
    if schema.kind != "table" or not 0 < len(frame) <= _FEW_ROWS or len(places) < frame.shape[1]:
        return None
    # Numbers in data.missing are matched with a tolerance, which only `ColumnReader` applies.
    if schema.missing_zeros or any(is_number(normalize_value(w)) for w in options.missing):
        return None
    if options.map or options.site_map or schema.risk_column:
        return None
    if any(keep_apart(declared, options) for declared in options.categories.values()):
        return None
    cells = frame.to_numpy(object)
    try:
        columns = [_read_plain(cells[:, places[c.name]].tolist(), c) for c in schema.columns]
    except KeyError:
        return None
    return np.array(columns, np.float32).T.copy()


def _read_plain(cells: list[object], column: Column) -> list[float]:
    """Raise KeyError for a cell that is not plainly a number, a known category or missing."""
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
