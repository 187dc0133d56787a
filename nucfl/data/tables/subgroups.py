"""A column whose values divide the rows into subgroups, for the figures alone."""

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.checks import screening
from nucfl.data.findings import data_error
from nucfl.data.schema.names import column_key
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import ColumnReader
from nucfl.errors import suggestion

MISSING_LEVEL = "(missing)"
MOST_LEVELS = 20
_KEY = "evaluation.subgroups"


def find_column(table: Table, name: str, setting: str) -> Cells:
    if not (cells := table.find(name)):
        hint = suggestion(column_key(name), [each.name for each in table.columns])
        problem = f"{table.origin} has no column {name}, which {setting} names. {hint}"
        raise data_error("missing-column", problem, _KEY)
    return cells


def check_level_count(count: int, where: str, most: int = MOST_LEVELS) -> None:
    if count > most:
        problem = f"{where} has {count:,} values, and subgroups take at most {MOST_LEVELS}."
        advice = 'For a measurement, add a column of bands such as "under 65", and name that.'
        raise data_error("bad-setting", f"{problem} {advice}", _KEY)


def read_levels(
    table: Table, cells: Cells, options: ReadOptions, at_site: bool
) -> NDArray[np.str_]:
    """Each row's level, spelt as a category is. With `at_site`, the levels' names may leave."""
    where = f"{table.origin}, column {cells.heading}"
    check_level_count(len(cells.values), where, screening.MAX_CATEGORIES)  # before reading each
    column, codes = ColumnReader(table, [cells], options).categories(cells)
    check_level_count(len(column.categories), where)
    # NaN sorts last, where the level for a missing value stands.
    places = np.searchsorted(column.codes, codes)
    counts = dict(zip(column.categories, np.bincount(places).tolist(), strict=False))
    if at_site and (
        screening.identifies_people(counts)
        or screening.looks_personal(cells.name, counts)
        or screening.may_identify(cells.name, counts)
        or screening.has_one_off_values(counts)
    ):
        problem = f"{where} looks like an identifier. Remove it from {_KEY}."
        raise data_error("identifier", problem, _KEY)
    return np.array([*column.categories, MISSING_LEVEL])[places]
