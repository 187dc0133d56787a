"""A column's texts as numbers, categories and missing values."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from nucfl.config.data import Reading
from nucfl.data.features import FLOAT32_MAX, Column
from nucfl.data.names import fold, in_order, is_number, tidy
from nucfl.data.tables.numbers import NumberReader, matches
from nucfl.data.tables.table import Cells, Mask, Table

MISSING = ("", "?", "na", "n/a", "n.a.", "n.a", "nan", "null", "#n/a", "<na>", "\\n")
# Among words these can be answers; among numbers they can only be gaps.
MISSING_NUMBER = ("none", "missing", "unknown", "-", "--", ".", "\u2013", "\u2014")

Values = NDArray[np.float32]
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[.]?"
_DATE = (
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}([ t].*)?|\d{{1,2}}:\d\d.*|\d{{4}}-[01]\d"
    rf"|\d{{1,2}}[.]?[ -]{_MONTH}([ ,-].*)?|{_MONTH}[ -]\d{{1,4}}([ ,].*)?"
)
_AMOUNT = "[-+(]?([$\u20ac\xa3\xa5]|usd|eur|gbp|chf)?[ \xa0]?[-+]?[0-9][0-9.,' \xa0\u202f]*"
_WITH_UNIT = f"{_AMOUNT}[a-z%$\u20ac\xa3\xa5\xb0\xb5/)]{{0,8}}"


class ColumnReader:
    def __init__(self, table: Table, columns: Iterable[Cells], reading: Reading) -> None:
        self.table = table
        self._numbers = NumberReader(table, columns, reading.decimal)
        self._missing = [*MISSING, *(word.strip().lower() for word in reading.missing)]
        self._missing_numbers = [float(w) for w in map(tidy, reading.missing) if is_number(w)]

    def kind(self, cells: Cells) -> str:
        """What an undeclared column holds. One that is not plainly one thing is refused."""
        filled = ~self._is_missing(cells, MISSING_NUMBER)
        numbers = filled & self._numbers.is_number(cells)
        words = filled & ~numbers
        if not filled.any():
            answers = ~self._is_missing(cells) & matches(cells.values, "[A-Za-z]+")
            return "category" if answers.any() else "empty"
        if not words.any():
            return "number"
        lower = cells.values.str.lower()
        dates = words & matches(lower, _DATE)
        if 2 * dates.sum() > filled.sum():
            raise self.table.bad_cell(
                cells,
                dates,
                "is a date or a time, which a model cannot use as it is. List the column in "
                "data.ignore, or turn it into a number such as an age.",
            )
        amounts = words & matches(lower, _WITH_UNIT) & ~matches(lower, r"\d+(st|nd|rd|th)")
        if (amounts == words).all():
            raise self.table.bad_cell(
                cells,
                words,
                "is a number with a unit or other text. Keep only the number, in one unit, or "
                "list the column in data.categorical.",
            )
        if not numbers.any():
            return "category"
        if words[cells.index].sum() > numbers[cells.index].sum():
            raise self.table.bad_cell(
                cells,
                numbers,
                "is a number in a column of text. Mend it, or list the column in "
                "data.categorical or data.ignore.",
            )
        return "number"

    def numbers(self, cells: Cells) -> NDArray[np.float64]:
        """Each row's number, or NaN."""
        filled = ~self._is_missing(cells, MISSING_NUMBER)
        if (words := filled & ~self._numbers.is_number(cells)).any():
            raise self.table.bad_cell(
                cells,
                words,
                "is not a number. Mend it, add it to data.missing if it marks a gap, or list the "
                "column in data.categorical or data.ignore.",
            )
        values = np.full(len(filled), np.nan)
        plain = self._numbers.plain(cells, filled).str.lstrip("+")
        values[filled] = pa.array(plain).cast(pa.float64()).to_numpy(zero_copy_only=False)
        if (huge := np.abs(values) > FLOAT32_MAX).any():
            raise self.table.bad_cell(cells, huge, f"is past the limit of {FLOAT32_MAX:.0e}.")
        values[np.isin(values, self._missing_numbers)] = np.nan
        return values[cells.index]

    def texts(self, cells: Cells) -> list[str]:
        """The column's distinct texts, tidied, so that 1, 1.0 and 1,0 are one."""
        numbers = self._numbers.is_number(cells)
        texts = np.array(cells.values, dtype=object)
        texts[numbers] = np.array(self._numbers.plain(cells, numbers), dtype=object)
        return [tidy(text) for text in texts]

    def categories(self, cells: Cells, known: Sequence[str] = ()) -> tuple[Column, Values]:
        """The column, and each row's code. `known` are the categories of a trained model."""
        names = [fold(text) for text in self.texts(cells)]
        gaps = self._is_missing(cells, MISSING_NUMBER)
        if known or not (gaps | self._numbers.is_number(cells)).all() or gaps.all():
            answers = np.isin(names, known) if known else np.True_
            gaps &= self._is_missing(cells) | ~answers
        gaps |= np.array([is_number(n) and float(n) in self._missing_numbers for n in names], bool)
        categories = in_order(name for name, gap in zip(names, gaps, strict=True) if not gap)
        kind = "category" if categories else "empty"
        column = Column.model_validate({"name": cells.name, "kind": kind, "categories": categories})
        codes = dict(zip(categories, column.codes, strict=True))
        values = np.where(gaps, np.nan, [codes.get(name, np.nan) for name in names])
        return column, values.astype(np.float32)[cells.index]

    def _is_missing(self, cells: Cells, also: Sequence[str] = ()) -> Mask:
        lower: pd.Series = cells.values.str.lower()
        return np.array(lower.isin([*self._missing, *also]), dtype=bool)
