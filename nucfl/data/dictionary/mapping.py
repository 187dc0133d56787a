"""The step that turns a file's table into the study's, before anything else reads it."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.config.mapping import ColumnMap
from nucfl.data.dictionary.names import mapping_of, site_key
from nucfl.data.findings import data_error
from nucfl.data.schema.naming import column_key, is_number, normalize_value, tidy
from nucfl.data.tables import numbers as written
from nucfl.data.tables.numbers import NumberReader
from nucfl.data.tables.table import Cells, Mask, Table


@dataclass(frozen=True)
class MappedTable:
    table: Table
    # The name in the file of each column that was renamed, by its name in the study.
    sources: dict[str, str]
    # Likewise the `from` of each entry that would change a column's values, but was passed over.
    passed: dict[str, str]


def map_table(table: Table, options: ReadOptions) -> MappedTable:
    """An entry whose `from` the file lacks describes another file, and is passed over."""
    whole = _map_columns(table, mapping_of(options), options)
    if options.site is not None or not options.site_map or not options.site_column:
        return whole
    if (sites := whole.table.find(options.site_column)) is None:
        return whole
    mapped, taken, passed = whole.table, set[str](), dict(whole.passed)
    for site, rows in _rows_by_site(sites, options):
        own = options.model_copy(update={"site": site})
        part = _map_columns(take_rows(table, rows), mapping_of(own), own)
        mapped = _replace_rows(mapped, part.table, rows)
        taken |= set(part.sources.values())
        passed |= part.passed
    # A column that only those sites filled has become another, and nothing is left of it.
    kept = [c for c in mapped.columns if c.name not in taken or (c.spellings != "").any()]
    return MappedTable(replace(mapped, columns=kept), whole.sources, passed)


def _map_columns(
    table: Table, entries: Mapping[str, ColumnMap], options: ReadOptions
) -> MappedTable:
    found = {name: c for name, entry in entries.items() if (c := table.find(entry.source or name))}
    passed = {
        name: entry.source
        for name, entry in entries.items()
        if entry.source and entry.changes_values and name not in found and table.find(name)
    }
    if not found:
        return MappedTable(table, {}, passed)
    names_of: dict[Cells, list[str]] = {}
    for name, cells in found.items():
        names_of.setdefault(cells, []).append(name)
    reader = cache(partial(NumberReader, table, table.columns, options.decimal))
    columns = []
    for cells in table.columns:
        for name in names_of.get(cells, ()):
            named = cells if name == cells.name else replace(cells, heading=name)
            columns.append(_map_values(named, entries[name], reader, options))
        if cells not in names_of and cells.name not in found:
            columns.append(cells)
    sources = {name: cells.name for name, cells in found.items() if name != cells.name}
    return MappedTable(replace(table, columns=columns), sources, passed)


def _map_values(
    cells: Cells, entry: ColumnMap, reader: Callable[[], NumberReader], options: ReadOptions
) -> Cells:
    """Missing codes and values are as the file writes them, and intervals in the study's unit."""
    if not entry.changes_values:
        return cells
    mapped, left = _as_objects(cells), np.ones(len(cells.values), bool)

    def put(among: Mask, value: str) -> None:
        # As a number, 0.5 cannot be mistaken in a column that has decimal commas.
        is_decimal = "." in value and is_number(value) and tidy(value) == value
        mapped[among & left] = float(value) if is_decimal else value
        left[among] = False

    changes = {**entry.values, **dict.fromkeys(entry.missing, "")}
    for key, value in changes.items():  # an exact spelling goes first, to keep AA and Aa apart
        put(np.array(cells.spellings == key.strip(), dtype=bool), value)
    words, limits = ~written.is_number(cells), written.is_limit(cells)
    forms = np.full(len(mapped), None)
    forms[words] = [normalize_value(text) for text in cells.spellings[words]]
    for key, value in changes.items():
        put(forms == normalize_value(key), value)
    numbers = np.array([np.nan if isinstance(v, str) else v for v in _as_objects(cells)], float)
    if (texts := left & (limits | ~words) & np.isnan(numbers)).any():
        numbers[texts] = reader().parse(cells, texts)
    for key, value in changes.items():
        if is_number(key.strip()):
            put((numbers == float(key)) & ~limits, value)
    # The codes of data.missing must stay as they are for the reader to know them. They do not
    # apply to the label, where a refusal would let a server search for one person's value.
    if cells.name != column_key(options.label):
        codes = [float(word) for word in map(tidy, options.missing) if is_number(word)]
        left &= limits | ~np.isin(numbers, codes)
    if entry.converts:
        numbers = _convert(numbers, entry)
        mapped[left & ~words] = numbers[left & ~words]
    for place in np.flatnonzero(left & limits).tolist():
        sign = unicodedata.normalize("NFKC", re.split("[-+0-9.,]", mapped[place])[0])
        if entry.converts:
            mapped[place] = f"{sign}{numbers[place]:.9f}"
        if sign.strip() in ("<", ">"):  # it lies on that side of an interval's end
            numbers[place] = np.nextafter(numbers[place], np.inf if ">" in sign else -np.inf)
    for key, (low, high) in entry.intervals.items():
        put((low <= numbers) & (numbers <= high), entry.values[key])
    return _rebuild(cells, mapped, cells.index)


def _as_objects(cells: Cells) -> NDArray[np.object_]:
    if cells.values.dtype == np.float32:  # its 0.1 is not the config's until it is written out
        return np.array(cells.values.to_numpy().astype(str), float).astype(object)
    return np.array(cells.values.to_numpy(object, na_value=""), dtype=object)


def _convert(numbers: NDArray[np.float64], entry: ColumnMap) -> NDArray[np.float64]:
    """Without the last digits' noise, by which 4.3 times 7 would pass an interval's end of 30.1."""
    converted = numbers * (entry.factor or 1) + (entry.offset or 0)
    return np.array([float(f"{number:.12g}") for number in converted.tolist()])


def _rebuild(cells: Cells, values: NDArray[np.object_], index: NDArray[np.integer]) -> Cells:
    """The column whose rows are `values[index]`, with each value once and none unused."""
    used, index = np.unique_inverse(index)
    distinct = Cells.of(cells.heading, cells.position, pd.Series(values[used], dtype=object))
    return replace(distinct, index=distinct.index[index])


def _rows_by_site(sites: Cells, options: ReadOptions) -> Iterator[tuple[str, Mask]]:
    names = np.array([site_key(name) for name in sites.spellings])
    for site in options.site_map:
        if site_key(site) in names:
            yield site, (names == site_key(site))[sites.index]


def take_rows(table: Table, rows: Mask) -> Table:
    columns = []
    for cells in table.columns:
        used, index = np.unique_inverse(cells.index[rows])
        values = cells.values.take(used).reset_index(drop=True)
        columns.append(replace(cells, values=values, index=index.astype(np.int32)))
    return replace(table, columns=columns, lines=table.lines[rows])


def _replace_rows(table: Table, part: Table, rows: Mask) -> Table:
    """A column that only one of the two has is empty in the other's rows."""
    old, new = ({(c.name or c.position): c for c in t.columns} for t in (table, part))
    if len(old) < len(table.columns):
        problem = "has two columns of one name, so data.site_map cannot tell them apart."
        raise data_error("malformed", f"{problem} Rename or remove one.", origin=table.origin)
    columns = []
    for key, cells in (old | new).items():
        values, index = [np.array([""], object)], np.zeros(len(table), np.int64)
        for side, among in ((old, ~rows), (new, rows)):
            if key in side:
                own = side[key].index[among] if side is old else side[key].index
                index[among] = own + sum(map(len, values))
                values.append(_as_objects(side[key]))
        columns.append(_rebuild(cells, np.concatenate(values), index))
    return replace(table, columns=columns)
