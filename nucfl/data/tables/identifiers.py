"""What to say of a column that looks like an identifier."""

from collections.abc import Iterable

import numpy as np

from nucfl.data.checks import screening
from nucfl.data.findings import data_error
from nucfl.data.tables.numbers import matches
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import DATE, MISSING
from nucfl.errors import InputError

_ADVICE = {
    "data.label": "Set data.label to the column of classes.",
    "data.ignore": "List it in data.ignore.",
    "data.categorical": "List it in data.ignore, or in data.categorical if its values are "
    "categories that other sites may see.",
    "data.numeric": "List it in data.ignore, in data.categorical if it holds codes for a few "
    "kinds, or in data.numeric if it is a measurement.",
}
_SERIAL = r"[a-z]+[-_ ]?\d{3,}|[0-9a-f-]{16,}"


def refuse_identifier(table: Table, cells: Cells, key: str) -> InputError:
    message = (
        f"{table.origin} has a column, {cells.heading}, that looks like an identifier or free text "
        f"({len(cells.values):,} different values in {len(table):,} rows). {_ADVICE[key]}"
    )
    if key != "data.label" and repeats_like_people(cells):
        message += " If rows with one value are one patient's, name it in data.group."
    return data_error("identifier", message, key, (cells.position,))


def find_repeated_ids(ignored: Iterable[Cells]) -> list[str]:
    """A note for each ignored column that seems to say which rows are one person's."""
    return [
        f"The ignored column {cells.heading} repeats ({len(cells.values):,} values in "
        f"{len(cells.index):,} rows). If it names patients, one can fall on both sides of a split, "
        f'which flatters every figure and promise. Set data.group = "{cells.heading}".'
        for cells in ignored
        if repeats_like_people(cells)
    ]


def repeats_like_people(cells: Cells) -> bool:
    texts = cells.spellings.str.lower()
    filled = ~np.array(texts.isin(MISSING), dtype=bool)
    index = cells.index[filled[cells.index]]
    distinct, rows = int(filled.sum()), len(index)
    if distinct < 4 or rows - distinct < max(2, rows / 100) or 2 * rows < len(cells.index):
        return False
    if screening.names_person(cells.name):
        return True
    if distinct < 10 or rows >= 15 * distinct or screening.names_place(cells.name):
        return False
    if matches(texts[filled], DATE).any():
        return False
    # Under any other heading: serial numbers, or whole values whose rows come in runs.
    in_runs = np.count_nonzero(np.diff(index)) + 1 == distinct and rows >= 2 * distinct
    whole = not matches(texts[filled], r".*\d[.,]\d*[1-9].*").any()
    serial = bool(matches(texts[filled], _SERIAL).all())
    # A few values that are scattered over many rows are codes for kinds of thing.
    named = screening.names_id(cells.name) and (in_runs or distinct > min(rows / 5, 30))
    return named or serial or (in_runs and whole)
