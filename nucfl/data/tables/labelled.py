"""A table of training or test rows as a Dataset."""

import logging
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import Reading
from nucfl.data.dataset import Dataset
from nucfl.data.features import Column
from nucfl.data.fitting import misfit
from nucfl.data.names import column_key, fold, in_order, is_number, mapped
from nucfl.data.tables import screening
from nucfl.data.tables.layout import Wanted
from nucfl.data.tables.numbers import matches
from nucfl.data.tables.opening import open_table
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import MISSING, ColumnReader, Values
from nucfl.errors import listing, shareable, suggestion

log = logging.getLogger("nucfl")
# A text column with more spellings than this is not examined value by value.
_MAX_SPELLINGS = 20 * screening.MAX_CATEGORIES


def read_table(path: Path, reading: Reading, at_site: bool = True) -> Dataset:
    """With `at_site`, columns that could name a person are refused."""
    _check_settings(reading)
    wanted = Wanted([reading.label], is_label=True)
    if reading.columns:
        wanted = Wanted(reading.columns, [reading.columns])
    table = open_table(path, wanted, reading)
    label = table.find(reading.label)
    if label is None:
        headings = [cells.heading for cells in table.columns]
        raise Wanted([reading.label], is_label=True).not_found(table.origin, headings)
    if not len(table):
        raise misfit(table.origin, "has a header but no rows.")
    site = table.find(reading.site_column) if reading.site_column else None
    features = _features(table, reading, at_site)
    reader = ColumnReader(table, [*features, label, *([site] if site else [])], reading)
    y, classes = _labels(reader, label, reading, at_site)
    x, columns = np.empty((len(table), len(features)), np.float32), []
    for place, cells in enumerate(features):
        column, x[:, place] = _feature(reader, cells, reading, at_site)
        columns.append(column)
    dataset = Dataset(x, y, classes, table.origin, kind="table", columns=columns)
    if site is None:
        return dataset
    if (blank := np.array(site.values.isin(["", "?"]), dtype=bool)).any():
        raise table.bad_cell(site, blank, "names no site. Fill it in, or remove the row.")
    owners, names = _merge_spellings(site, reader.texts(site))
    return replace(dataset, owners=owners, owner_names=names)


def _check_settings(reading: Reading) -> None:
    roles: dict[str, str] = {}
    for key in ("label", "site_column", "ignore", "categorical", "numeric"):
        value = getattr(reading, key)
        for name in [value] if isinstance(value, str) else value or []:
            other = roles.setdefault(column_key(name), key)
            if other != key and {other, key} not in (
                {"site_column", "ignore"},
                {"label", "categorical"},
            ):
                raise shareable(f"{name} is in both data.{other} and data.{key}. Keep one.")
    if reading.columns and column_key(reading.label) not in map(column_key, reading.columns):
        raise shareable(
            f"data.label = {reading.label!r} is not among data.columns. "
            f"{suggestion(reading.label, reading.columns)}"
        )


def _features(table: Table, reading: Reading, at_site: bool) -> list[Cells]:
    names = [cells.name for cells in table.columns]
    for key in ("categorical", "numeric"):
        for name in getattr(reading, key):
            if column_key(name) not in names:
                hint = suggestion(column_key(name), names)
                raise misfit(table.origin, f"has no column {name}, which data.{key} lists. {hint}")
    absent = [name for name in reading.ignore if column_key(name) not in names]
    if absent and at_site:
        log.warning(f"{table.origin} has no column {listing(absent)}, which data.ignore lists.")
    others = {column_key(n) for n in (reading.label, reading.site_column or "", *reading.ignore)}
    features = []
    for number, cells in enumerate(table.columns, start=1):
        if cells.name and cells.name in others:
            continue
        if cells.name and not re.fullmatch(r"unnamed: \d+", cells.name):
            table.find(cells.heading)  # refuses a name that is used twice
            features.append(cells)
        elif (cells.values != "").any() and not (number == 1 and _is_row_index(cells)):
            raise misfit(
                table.origin, f"has values but no name in column {number}. Name it or remove it."
            )
    if not features:
        raise misfit(table.origin, "has no column to learn from beside the label.")
    return features


def _is_row_index(cells: Cells) -> bool:
    """The unnamed first column that pandas and R write."""
    return len(cells.values) == len(cells.index) and bool(matches(cells.values, "[0-9]+").all())


def _feature(
    reader: ColumnReader, cells: Cells, reading: Reading, at_site: bool
) -> tuple[Column, Values]:
    origin = reader.table.origin
    categorical = cells.name in map(column_key, reading.categorical)
    numeric = cells.name in map(column_key, reading.numeric)
    kind = "category" if categorical else "number" if numeric else reader.kind(cells)
    if kind == "category":
        _refuse_countless(origin, cells, "List it in data.ignore.")
        column, codes = reader.categories(cells)
        if at_site:
            screening.screen_categories(origin, cells, column, codes, categorical)
        return column, codes
    values = reader.numbers(cells)
    if at_site and not numeric:
        screening.screen_numbers(origin, cells, values)
    column = Column(name=cells.name, kind="empty" if np.isnan(values).all() else "number")
    return column, values.astype(np.float32)


def _refuse_countless(origin: str, cells: Cells, mend: str) -> None:
    if len(cells.values) > _MAX_SPELLINGS:
        screening.refuse_many(origin, cells, len(cells.values), len(cells.index), mend)


def _labels(
    reader: ColumnReader, cells: Cells, reading: Reading, at_site: bool
) -> tuple[NDArray[np.int64], list[str]]:
    table, mend = reader.table, "Set data.label to the column of classes."
    _refuse_countless(table.origin, cells, mend)
    texts = reader.texts(cells)
    keys = {fold(key) for key in reading.label_map}
    unmapped = np.array([fold(text) not in keys for text in texts])
    if (gaps := unmapped & np.isin([fold(text) for text in texts], MISSING)).any():
        raise table.bad_cell(cells, gaps, "is no label. Fill it in, or remove the row.")
    names = mapped(texts, reading.label_map)
    y, classes = _merge_spellings(cells, names)
    if at_site:
        screening.refuse_many(table.origin, cells, len(classes), len(table), mend)
    if len(classes) > 20 and any(is_number(name) and "." in name for name in classes):
        raise misfit(table.origin, f"has measurements, not classes, in {cells.heading}. {mend}")
    numbers = np.array([is_number(name) for name in names])
    words = unmapped & ~numbers
    if (numbers & unmapped).any() and words.any() and not _is_alphabet(classes):
        rarer = min((words, numbers & unmapped), key=lambda mask: mask[cells.index].sum())
        raise table.bad_cell(
            cells,
            rarer,
            "stands among labels that are partly numbers and partly words. Mend it, or say in "
            "data.label_map which class it is.",
        )
    return y, classes


def _is_alphabet(names: list[str]) -> bool:
    return len(set(names)) > 12 and all(len(name) == 1 for name in names)


def _merge_spellings(cells: Cells, names: list[str]) -> tuple[NDArray[np.int64], list[str]]:
    """Each row's place among the distinct names, each under its commonest spelling.

    People type Yes and yes for one thing. Only in an alphabet are A and a two.
    """
    counts = Counter[str]()
    for name, count in zip(names, np.bincount(cells.index), strict=True):
        counts[name] += count
    key = str if _is_alphabet(names) else fold
    spelling = {key(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    distinct = in_order(spelling.values())
    places = {key(name): place for place, name in enumerate(distinct)}
    return np.array([places[key(name)] for name in names], dtype=np.int64)[cells.index], distinct
