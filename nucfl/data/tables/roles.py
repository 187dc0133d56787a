"""The role of each of a table's columns, and how those that are not plain inputs are read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.findings import Finding, Remedy, collecting, data_error, malformed
from nucfl.data.schema.names import MISSING, MISSING_LEVEL, column_key, hash_ids, matches
from nucfl.data.schema.schema import MAX_CATEGORIES
from nucfl.data.tables.header import training_header
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import ColumnReader
from nucfl.errors import suggestion

_ROLES = (
    "label",
    "image",
    "text",
    "site_column",
    "group",
    "ignore",
    "categorical",
    "categories",
    "numeric",
    "codes",
)
_COMPATIBLE = (
    {"site_column", "group", "ignore"},
    {"label", "categorical"},
    {"categorical", "categories"},
    {"numeric", "codes"},
)
_MOST_LEVELS = 20
_LABEL_NAMES = re.compile(r"(^|_)(label|lable|target|class|outcome|result|diagnosis|y)s?($|_)")


@dataclass(frozen=True)
class Roles:
    label: Cells | None  # None if it is not there, which is among the findings
    site: Cells | None
    group: Cells | None
    inputs: list[Cells]
    ignored: list[Cells]
    content: Cells | None = None  # the column of data.image or data.text, if that is the input


def find_roles(table: Table, options: ReadOptions, findings: list[Finding]) -> Roles:
    """Columns that are absent or have no usable name are added to `findings`."""
    _check_settings(options)
    label, site, group = (
        table.find(name) if name else None
        for name in (options.label, options.site_column, options.group)
    )
    likely = label or _guess_label(table, options)
    if label is None:
        headings = [cells.heading for cells in table.columns]
        stop = training_header(options).not_found(table.origin, headings).stop
        findings.append(
            replace(stop, remedies=[Remedy("label", [likely.heading])] if likely else [])
        )
    names = {cells.name for cells in table.columns}
    for key in ("image", "text", "categorical", "categories", "numeric"):
        absent = (name for name in _named(options, key) if column_key(name) not in names)
        findings += [table.lacks_column(name, f"data.{key}").stop for name in absent]
    if only_input := options.image or options.text:
        content = table.find(only_input)
        others = [cells for cells in table.columns if cells not in (likely, site, group, content)]
        return Roles(label, site, group, [], others, content)
    left_out = {column_key(name) for name in options.ignore}
    inputs, ignored = [], []
    for cells in table.columns:
        if cells in (likely, site, group):
            continue
        if cells.name and cells.name in left_out:
            ignored.append(cells)
        elif cells.name and not re.fullmatch(r"unnamed: \d+", cells.name):
            with collecting(findings):
                table.find(cells.heading)  # refuses a name that is used twice
                inputs.append(cells)
        elif (cells.spellings != "").any() and not _is_row_index(cells):
            problem = f"has values but no name in column {cells.position}. Name it or remove it."
            findings.append(malformed(table.origin, problem, "data.columns").stop)
    if not inputs:
        problem = "has no column to learn from beside the label."
        findings.append(malformed(table.origin, problem, "data.ignore").stop)
    return Roles(label, site, group, inputs, ignored)


def _named(options: ReadOptions, key: str) -> list[str]:
    value = getattr(options, key)
    return [value] if isinstance(value, str) else list(value or [])


def _check_settings(options: ReadOptions) -> None:
    roles: dict[str, str] = {}
    for key in _ROLES:
        for name in _named(options, key):
            other = roles.setdefault(column_key(name), key)
            if other != key and not any({other, key} <= pair for pair in _COMPATIBLE):
                message = f"{name} is in both data.{other} and data.{key}. Keep one."
                raise data_error("bad-setting", message, f"data.{key}")
    if options.columns and column_key(options.label) not in map(column_key, options.columns):
        problem = f"data.label = {options.label!r} is not among data.columns."
        hint = suggestion(options.label, options.columns)
        raise data_error("bad-setting", f"{problem} {hint}", "data.label")


def _guess_label(table: Table, options: ReadOptions) -> Cells | None:
    """A label to suggest: a column of few values that is named like one, or else is the last."""
    taken = {column_key(name) for key in _ROLES for name in _named(options, key)}
    few = [c for c in table.columns if c.name and c.name not in taken and 2 <= len(c.values) <= 50]
    named = [cells for cells in few if _LABEL_NAMES.search(cells.name)]
    return next(reversed(named or [cells for cells in few if cells is table.columns[-1]]), None)


def _is_row_index(cells: Cells) -> bool:
    """Whether this is the unnamed first column that pandas and R write."""
    unique = len(cells.values) == len(cells.index)
    return cells.position == 1 and unique and bool(matches(cells.spellings, "[0-9]+").all())


def refuse_missing(table: Table, cells: Cells, missing: Sequence[str], problem: str) -> None:
    if (blank := np.array(cells.spellings.str.lower().isin(missing), dtype=bool)).any():
        others = int(blank[cells.index].sum()) - 1
        more = f" So too in {others:,} more rows." if others else ""
        raise table.bad_cell(cells, blank, f"{problem}. Fill it in, or remove the row.{more}")


def read_groups(table: Table, cells: Cells) -> NDArray[np.int64]:
    refuse_missing(table, cells, MISSING, "names no group")
    return hash_ids(cells.spellings)[cells.index]


def read_paths(table: Table, cells: Cells) -> NDArray[np.object_]:
    """Paths start from the table's own folder, or from the working folder for a DataFrame."""
    refuse_missing(table, cells, [""], "names no image")
    folder = Path(table.origin).parent if Path(table.origin).is_file() else Path()
    # A manifest that was written on Windows has backslashes.
    paths = [str(folder / name.replace("\\", "/")) for name in cells.spellings]
    return np.array(paths, dtype=object)[cells.index]


def read_texts(cells: Cells) -> NDArray[np.object_]:
    # Programs differ in how they save a line break, a space and an accent, and tokenizers can tell.
    texts = cells.spellings.str.replace("\r\n", "\n").str.replace("\xa0", " ").str.normalize("NFC")
    return np.array(texts.tolist(), dtype=object)[cells.index]


def find_column(table: Table, name: str, setting: str) -> Cells:
    if not (cells := table.find(name)):
        raise table.lacks_column(name, setting)
    return cells


def check_level_count(count: int, where: str, most: int = _MOST_LEVELS) -> None:
    if count > most:
        problem = f"{where} has {count:,} values, and subgroups take at most {_MOST_LEVELS}."
        advice = 'For a measurement, add a column of bands such as "under 65", and name that.'
        raise data_error("bad-setting", f"{problem} {advice}", "evaluation.subgroups")


def read_levels(table: Table, cells: Cells, options: ReadOptions) -> NDArray[np.str_]:
    """Each row's subgroup, spelt as a category is."""
    where = f"{table.origin}, column {cells.heading}"
    check_level_count(len(cells.values), where, MAX_CATEGORIES)  # before each value is read
    column, codes = ColumnReader(table, [cells], options).categories(cells)
    check_level_count(len(column.categories), where)
    # NaN sorts last, where the level for a missing value stands.
    return np.array([*column.categories, MISSING_LEVEL])[np.searchsorted(column.codes, codes)]
