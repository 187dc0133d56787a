"""A table of training or test rows as a Dataset."""

import logging
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import Reading
from nucfl.data import screening
from nucfl.data.dataset import Dataset
from nucfl.data.faults import data_error, malformed
from nucfl.data.features import Column
from nucfl.data.names import column_key, fold, is_alphabet, is_number, map_labels, merge_spellings
from nucfl.data.tables.header import training_header
from nucfl.data.tables.numbers import matches
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import MISSING_NUMBER, ColumnReader, Values
from nucfl.errors import InputError, listing, suggestion

log = logging.getLogger("nucfl")
# A text column with more spellings than this is not examined value by value.
_MAX_SPELLINGS = 20 * screening.MAX_CATEGORIES
_IF_IDENTIFIER = {
    "data.label": "Set data.label to the column of classes.",
    "data.ignore": "List it in data.ignore.",
    "data.categorical": "List it in data.ignore, or in data.categorical if its values are "
    "categories that other sites may see.",
    "data.numeric": "List it in data.ignore, or in data.numeric if it is a measurement.",
}


def read_table(table: Table, reading: Reading, at_site: bool) -> Dataset:
    """With `at_site`, names that could identify a person are refused."""
    _check_settings(reading)
    if (label := table.find(reading.label)) is None:
        raise training_header(reading).not_found(table.origin, [c.heading for c in table.columns])
    if not len(table):
        raise data_error("too-few-rows", f"{table.origin} has a header but no rows.", "data.label")
    site = table.find(reading.site_column) if reading.site_column else None
    if at_site and table.rows_above is not None:
        _refuse_data_as_header(table, label, reading)
    features = _find_features(table, reading, at_site)
    reader = ColumnReader(table, [*features, label, *([site] if site else [])], reading)
    y, classes = _read_labels(reader, label, reading, at_site)
    x, columns = np.empty((len(table), len(features)), np.float32), []
    for place, cells in enumerate(features):
        column, x[:, place] = _read_feature(reader, cells, reading, at_site)
        columns.append(column)
    dataset = Dataset(x, y, classes, table.origin, kind="table", columns=columns)
    if site is None:
        return dataset
    if (blank := np.array(site.spellings.isin(["", "?"]), dtype=bool)).any():
        raise table.bad_cell(site, blank, "names no site. Fill it in, or remove the row.")
    owners, names = merge_spellings(reader.names(site), site.index)
    return replace(dataset, owners=owners, owner_names=names)


def _check_settings(reading: Reading) -> None:
    roles: dict[str, str] = {}
    compatible = ({"site_column", "ignore"}, {"label", "categorical"})
    for key in ("label", "site_column", "ignore", "categorical", "numeric"):
        value = getattr(reading, key)
        for name in [value] if isinstance(value, str) else value or []:
            other = roles.setdefault(column_key(name), key)
            if other != key and {other, key} not in compatible:
                message = f"{name} is in both data.{other} and data.{key}. Keep one."
                raise data_error("bad-setting", message, f"data.{key}")
    if reading.columns and column_key(reading.label) not in map(column_key, reading.columns):
        problem = f"data.label = {reading.label!r} is not among data.columns."
        hint = suggestion(reading.label, reading.columns)
        raise data_error("bad-setting", f"{problem} {hint}", "data.label")


def _refuse_data_as_header(table: Table, label: Cells, reading: Reading) -> None:
    """If `data.label` names a class, a patient's row is found as the header, and would leave."""
    numbers = [float(cells.name) for cells in table.columns if is_number(cells.name)]
    # Positions, years and wavelengths are numbers too, but they run in one direction.
    counted = numbers == list(range(len(numbers))) or len(numbers) > 4
    series = counted and len(set(np.sign(np.diff(numbers)))) < 2
    # Each column votes on whether its heading is one more of its values.
    against, votes_for = table.rows_above or 0, 0
    for cells in table.columns[:200]:
        texts = cells.texts.str.lower()
        digits = matches(texts, r"[-+0-9.,e ]*") | texts.isin(MISSING_NUMBER).to_numpy()
        if re.fullmatch(r"[-+]?[0-9][0-9.,e/: -]*", cells.name):
            against += not series
        elif cells.name and (texts == cells.heading.lower()).any():
            against += 1
        elif cells.name:
            votes_for += digits[cells.index].mean() > 0.5 or 2 * len(texts) <= len(table)
    recurs = (label.texts.str.lower() == label.heading.lower()).any()
    if against > votes_for and (recurs or table.rows_above or votes_for == 0):
        problem = f"has {reading.label} in a row of data, not in a header. Set data.label to the"
        advice = "name of the column of classes, and data.columns if there is no header."
        raise data_error("missing-column", f"{table.origin} {problem} {advice}", "data.label")


def _find_features(table: Table, reading: Reading, at_site: bool) -> list[Cells]:
    names = [cells.name for cells in table.columns]
    for key in ("categorical", "numeric"):
        for name in getattr(reading, key):
            if column_key(name) not in names:
                problem = f"{table.origin} has no column {name}, which data.{key} lists."
                hint = suggestion(column_key(name), names)
                raise data_error("missing-column", f"{problem} {hint}", f"data.{key}")
    absent = [name for name in reading.ignore if column_key(name) not in names]
    if absent and at_site:
        log.warning(f"{table.origin} has no column {listing(absent)}, which data.ignore lists.")
    others = {column_key(n) for n in (reading.label, reading.site_column or "", *reading.ignore)}
    features = []
    for cells in table.columns:
        if cells.name and cells.name in others:
            continue
        if cells.name and not re.fullmatch(r"unnamed: \d+", cells.name):
            table.find(cells.heading)  # refuses a name that is used twice
            features.append(cells)
        elif (cells.spellings != "").any() and not _is_row_index(cells):
            problem = f"has values but no name in column {cells.position}. Name it or remove it."
            raise malformed(table.origin, problem)
    if not features:
        raise malformed(
            table.origin, "has no column to learn from beside the label.", "data.ignore"
        )
    return features


def _is_row_index(cells: Cells) -> bool:
    """The unnamed first column that pandas and R write."""
    unique = len(cells.values) == len(cells.index)
    return cells.position == 1 and unique and bool(matches(cells.spellings, "[0-9]+").all())


def _read_feature(
    reader: ColumnReader, cells: Cells, reading: Reading, at_site: bool
) -> tuple[Column, Values]:
    categorical = cells.name in map(column_key, reading.categorical)
    numeric = cells.name in map(column_key, reading.numeric)
    if categorical or (not numeric and reader.holds_text(cells)):
        if len(cells.values) > _MAX_SPELLINGS:
            raise _identifier(reader.table, cells, "data.ignore")
        column, codes = reader.categories(cells)
        rows = np.unique_counts(codes[~np.isnan(codes)]).counts
        counts = dict(zip(column.categories, rows.tolist(), strict=True))
        if at_site and screening.identifies_people(cells.name, counts):
            raise _identifier(reader.table, cells, "data.ignore")
        if at_site and not categorical and screening.may_identify(cells.name, counts):
            raise _identifier(reader.table, cells, "data.categorical")
        return column, codes
    values = reader.numbers(cells)
    if at_site and not numeric and screening.numbers_identify(cells.name, values):
        raise _identifier(reader.table, cells, "data.numeric")
    column = Column(name=cells.name, kind="empty" if np.isnan(values).all() else "number")
    return column, values.astype(np.float32)


def _read_labels(
    reader: ColumnReader, cells: Cells, reading: Reading, at_site: bool
) -> tuple[NDArray[np.int64], list[str]]:
    table = reader.table
    if len(cells.values) > _MAX_SPELLINGS:
        raise _identifier(table, cells, "data.label")
    written = reader.labels(cells, allowed_gaps=list(reading.label_map))
    names = map_labels(written, reading.label_map)
    y, classes = merge_spellings(names, cells.index)
    counts = dict(zip(classes, np.bincount(y).tolist(), strict=True))
    if at_site and screening.identifies_people(cells.name, counts):
        raise _identifier(table, cells, "data.label")
    if len(classes) > 20 and any(is_number(name) and "." in name for name in classes):
        problem = f"{table.origin} has measurements, not classes, in {cells.heading}."
        raise data_error("bad-labels", f"{problem} {_IF_IDENTIFIER['data.label']}", "data.label")
    unmapped = ~np.isin([fold(name) for name in written], [fold(k) for k in reading.label_map])
    numbers = unmapped & np.array([is_number(name) for name in names])
    words = unmapped & ~numbers
    if numbers.any() and words.any() and not is_alphabet(classes):
        rarer = min(words, numbers, key=lambda mask: mask[cells.index].sum())
        problem = "stands among labels that are partly numbers and partly words. Mend it, or say"
        advice = "in data.label_map which class it is."
        raise table.bad_cell(cells, rarer, f"{problem} {advice}", "data.label_map")
    return y, classes


def _identifier(table: Table, cells: Cells, key: str) -> InputError:
    message = (
        f"{table.origin} has a column, {cells.heading}, that looks like an identifier or free text "
        f"({len(cells.values):,} different values in {len(table):,} rows). {_IF_IDENTIFIER[key]}"
    )
    return data_error("identifier", message, key, (cells.position,))
