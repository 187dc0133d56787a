"""Catching identifiers and free text, since a column's categories leave the site."""

import re

import numpy as np
from numpy.typing import NDArray

from nucfl.data.features import Column
from nucfl.data.fitting import misfit
from nucfl.data.tables.table import Cells

MAX_CATEGORIES = 1000
_MAX_UNDECLARED = 50
_MAX_LENGTH = 200
_IDENTIFIER = re.compile(
    r"(^|[_.])(id|mrn|ssn|uuid|guid)$|^id_|"
    r"^(patient|subject|participant|record|case|sample|customer|user|row)_?(id|no|nr|num|number)\.?$"
)
_PERSONAL = re.compile(
    r"^((first|last|full|sur|patient)_?)?name$|(^|_)(e_?mail|phone|address|notes?|comments?|remarks?)$"
)
_EMAIL = re.compile(r"\S@\S+\.\S")


def refuse_many(origin: str, cells: Cells, distinct: int, filled: int, mend: str) -> None:
    """The limit that no setting lifts, because the settings come from the server."""
    too_long = cells.values.str.len().max() > _MAX_LENGTH
    if distinct > MAX_CATEGORIES or (distinct > 10 and 3 * distinct > 2 * filled) or too_long:
        raise misfit(origin, f"{_suspicion(cells, distinct, filled)} {mend}")


def screen_categories(
    origin: str, cells: Cells, column: Column, codes: NDArray[np.float32], declared: bool
) -> None:
    _, counts = np.unique_counts(codes[~np.isnan(codes)])
    distinct, filled = len(counts), int(counts.sum())
    refuse_many(origin, cells, distinct, filled, "List it in data.ignore.")
    once = [name for name, count in zip(column.categories, counts, strict=True) if count == 1]
    named = _IDENTIFIER.search(cells.name) or _PERSONAL.search(cells.name)
    suspect = (
        distinct > _MAX_UNDECLARED
        or (distinct > 3 and 4 * distinct > 3 * filled)
        or (named and (distinct > 10 or once))
        or any(name.count(" ") >= 5 for name in once)
        or any(_EMAIL.search(name) for name in column.categories)
    )
    if suspect and not declared:
        raise misfit(
            origin,
            f"{_suspicion(cells, distinct, filled)} List it in data.ignore, or in "
            "data.categorical if its values are categories that other sites may see.",
        )


def screen_numbers(origin: str, cells: Cells, values: NDArray[np.float64]) -> None:
    """Only sums of these would leave, but a model would learn the order of the file from them."""
    values = values[~np.isnan(values)]
    if len(values) < 4 or (values % 1).any():
        return
    distinct = len(np.unique(values))
    if _IDENTIFIER.search(cells.name):
        suspect = distinct > 10 or distinct == len(values)
    else:
        suspect = len(values) >= 20 and distinct == len(values) == np.ptp(values) + 1
    if suspect:
        raise misfit(
            origin,
            f"has a column, {cells.heading}, that looks like an identifier or a row number. "
            "List it in data.ignore, or in data.numeric if it is a measurement.",
        )


def _suspicion(cells: Cells, distinct: int, filled: int) -> str:
    return (
        f"has a column, {cells.heading}, that looks like an identifier or free text "
        f"({distinct:,} different values in {filled:,} rows)."
    )
