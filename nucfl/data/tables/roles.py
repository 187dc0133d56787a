"""Which of a table's columns is the label, the site, the group or an input."""

import re
from dataclasses import dataclass

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.data.findings import data_error, malformed
from nucfl.data.schema.names import column_key, is_number
from nucfl.data.tables.header import training_header
from nucfl.data.tables.numbers import matches
from nucfl.data.tables.problems import Problems
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import MISSING_NUMBER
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
_LABEL_NAMES = re.compile(r"(^|_)(label|lable|target|class|outcome|result|diagnosis|y)s?($|_)")


@dataclass(frozen=True)
class Roles:
    label: Cells | None  # None if it is not there, which is among the problems
    site: Cells | None
    group: Cells | None
    inputs: list[Cells]
    ignored: list[Cells]
    content: Cells | None = None  # of data.image or data.text, beside which there is no input


def find_roles(table: Table, options: ReadOptions, at_site: bool, problems: Problems) -> Roles:
    _check_settings(options)
    label, site, group = (
        table.find(name) if name else None
        for name in (options.label, options.site_column, options.group)
    )
    if label and at_site and table.rows_above is not None:
        _refuse_data_as_header(table, label)
    likely = label or _guess_label(table, options)
    if label is None:
        headings = [cells.heading for cells in table.columns]
        problems.add(training_header(options).not_found(table.origin, headings))
        if likely:
            problems.suggest("label", likely.heading)
    names = [cells.name for cells in table.columns]
    # The server's test set needs no groups.
    for key in (
        "image",
        "text",
        "categorical",
        "categories",
        "numeric",
        *(["group"] if at_site else []),
    ):
        for name in _named(options, key):
            if column_key(name) not in names:
                problem = f"{table.origin} has no column {name}, which data.{key} names."
                hint = suggestion(column_key(name), names)
                problems.add(data_error("missing-column", f"{problem} {hint}", f"data.{key}"))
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
            with problems.collecting():
                table.find(cells.heading)  # refuses a name that is used twice
                inputs.append(cells)
        elif (cells.spellings != "").any() and not _is_row_index(cells):
            problem = f"has values but no name in column {cells.position}. Name it or remove it."
            problems.add(malformed(table.origin, problem, "data.columns"))
    if not inputs:
        problem = "has no column to learn from beside the label."
        problems.add(malformed(table.origin, problem, "data.ignore"))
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
    """Only ever a suggestion: a column of few values that is named like a label, or the last."""
    taken = {column_key(name) for key in _ROLES for name in _named(options, key)}
    few = [c for c in table.columns if c.name and c.name not in taken and 2 <= len(c.values) <= 50]
    named = [cells for cells in few if _LABEL_NAMES.search(cells.name)]
    return next(reversed(named or [cells for cells in few if cells is table.columns[-1]]), None)


def _is_row_index(cells: Cells) -> bool:
    """The unnamed first column that pandas and R write."""
    unique = len(cells.values) == len(cells.index)
    return cells.position == 1 and unique and bool(matches(cells.spellings, "[0-9]+").all())


def _refuse_data_as_header(table: Table, label: Cells) -> None:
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
        problem = f"has {label.heading!r} in a row of data, not in a header. Set data.label to the"
        advice = "name of the column of classes, and data.columns if there is no header."
        raise data_error("missing-column", f"{table.origin} {problem} {advice}", "data.label")
