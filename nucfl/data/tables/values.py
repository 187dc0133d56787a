"""A column's cells as numbers, categories and missing values."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.schema.features import FLOAT32_MAX, Column
from nucfl.data.schema.names import (
    MERGED_CODES,
    code_forms,
    find_merged_codes,
    in_order,
    is_number,
    normalize_value,
    tidy,
)
from nucfl.data.tables.numbers import NumberReader, matches
from nucfl.data.tables.table import Cells, Mask, Table

MISSING = ("", "?", "na", "n/a", "n.a.", "n.a", "nan", "null", "#n/a", "<na>", "\\n")
# Among words these can be answers; among numbers they can only be gaps.
MISSING_NUMBER = ("none", "missing", "unknown", "-", "--", ".", "\u2013", "\u2014")

Values = NDArray[np.float32]
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[.]?"
DATE = (
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}([ t].*)?|\d{{1,2}}:\d\d.*|\d{{4}}-[01]\d"
    r"|-?\d+ days?,? \+?\d+:.*"
    rf"|\d{{1,2}}[.]?[ -]{_MONTH}([ ,-].*)?|{_MONTH}[ -]\d{{1,4}}([ ,].*)?"
)
_AMOUNT = "[-+(]?([$\u20ac\xa3\xa5]|usd|eur|gbp|chf)?[ \xa0]?[-+]?[0-9][0-9.,' \xa0\u202f]*"
_WITH_UNIT = f"{_AMOUNT}[a-z%$\u20ac\xa3\xa5\xb0\xb5/)]{{0,8}}"
_ADVICE = {
    "date": "is a date, a time or a duration, which a model cannot use as it is. List the "
    "column in data.ignore, or turn it into a number such as an age in years.",
    "unit": "is a number with a unit or other text. Keep only the number, in one unit, or list "
    "the column in data.categorical.",
    "number": "is a number in a column of text. Mend it, or list the column in data.categorical "
    "or data.ignore.",
    "word": "is not a number. Mend it, add it to data.missing if it marks a gap, or list the "
    "column in data.categorical or data.ignore.",
}


class ColumnReader:
    def __init__(self, table: Table, columns: Iterable[Cells], options: ReadOptions) -> None:
        self.table = table
        self._numbers = NumberReader(table, columns, options.decimal)
        self.is_number = self._numbers.is_number
        self._missing = [*MISSING, *(word.strip().lower() for word in options.missing)]
        self._missing_numbers = [float(w) for w in map(tidy, options.missing) if is_number(w)]

    def holds_text(self, cells: Cells) -> bool:
        """Whether an undeclared column is text. One that is not plainly one thing is refused."""
        filled = ~self.is_missing(cells, MISSING_NUMBER)
        numbers, words = filled & self.is_number(cells), filled & ~self.is_number(cells)
        if not filled.any():
            return bool((~self.is_missing(cells) & matches(cells.texts, "[A-Za-z]+")).any())
        if not words.any():
            return False
        lower = cells.texts.str.lower()
        if 2 * (dates := words & matches(lower, DATE)).sum() > filled.sum():
            raise self.table.bad_cell(cells, dates, _ADVICE["date"], "data.ignore")
        amounts = words & matches(lower, _WITH_UNIT) & ~matches(lower, r"\d+(st|nd|rd|th)")
        if (amounts == words).all():
            raise self.table.bad_cell(cells, words, _ADVICE["unit"], "data.ignore")
        if numbers.any() and words[cells.index].sum() > numbers[cells.index].sum():
            raise self.table.bad_cell(cells, numbers, _ADVICE["number"], "data.categorical")
        return not numbers.any()

    def numbers(self, cells: Cells) -> NDArray[np.float64]:
        """Each row's number, or NaN."""
        filled = ~self.is_missing(cells, MISSING_NUMBER)
        if (words := filled & ~self.is_number(cells)).any():
            raise self.table.bad_cell(cells, words, _ADVICE["word"], "data.missing")
        values = np.where(filled, cells.typed, np.nan)
        if (written := filled & np.isnan(cells.typed)).any():
            values[written] = pa.array(self._numbers.rewrite(cells, written)).cast(pa.float64())
        if (huge := np.abs(values) > FLOAT32_MAX).any():
            problem = f"is past the limit of {FLOAT32_MAX:.0e}."
            raise self.table.bad_cell(cells, huge, problem, "data.ignore")
        values[np.isin(values, self._missing_numbers)] = np.nan
        return values[cells.index]

    def names(self, cells: Cells) -> list[str]:
        """The column's distinct values as tidy text, so that 1, 1.0 and 1,0 are one."""
        written = self._as_written(cells)
        # A typed number has no spelling of its own to differ in.
        texts = [text if np.isnan(n) else "" for text, n in zip(written, cells.typed, strict=True)]
        if pair := find_merged_codes(texts):
            line = self.table.lines[cells.first_row(np.arange(len(texts)) == pair[0])]
            problem = f"is the same number as {written[pair[0]]!r} in row {line}. {MERGED_CODES}"
            among = np.arange(len(texts)) == pair[1]
            raise self.table.bad_cell(cells, among, problem, "data.ignore")
        return [tidy(text) for text in written]

    def padded_codes(self, cells: Cells) -> list[str]:
        """The values that are written with more zeros than their number needs."""
        return sorted({form for form in code_forms(self._as_written(cells)) if form != tidy(form)})

    def stray_words(self, cells: Cells) -> list[str]:
        return list(cells.texts[~self.is_missing(cells, MISSING_NUMBER) & ~self.is_number(cells)])

    def _as_written(self, cells: Cells) -> list[str]:
        numbers = self.is_number(cells) & np.isnan(cells.typed)
        texts = np.array(cells.spellings, dtype=object)
        if numbers.any():
            texts[numbers] = np.array(self._numbers.rewrite(cells, numbers), dtype=object)
        return list(texts)

    def labels(self, cells: Cells, allowed_gaps: Sequence[str] = ()) -> list[str]:
        """The names, which must not be gaps."""
        names = self.names(cells)
        refused = list(set(MISSING) - {normalize_value(gap) for gap in allowed_gaps})
        if (gaps := np.isin([normalize_value(name) for name in names], refused)).any():
            problem = "is no label. Fill it in, or remove the row."
            raise self.table.bad_cell(cells, gaps, problem, "data.label_map")
        return names

    def categories(self, cells: Cells, known: Sequence[str] = ()) -> tuple[Column, Values]:
        """The column, and each row's code. `known` are the categories of a trained model."""
        names = [normalize_value(name) for name in self.names(cells)]
        gaps = self.is_missing(cells, MISSING_NUMBER)
        if known or not (gaps | self.is_number(cells)).all() or gaps.all():
            answers = np.isin(names, known) if known else np.True_
            gaps &= self.is_missing(cells) | ~answers
        gaps |= np.array([is_number(n) and float(n) in self._missing_numbers for n in names], bool)
        categories = in_order(name for name, gap in zip(names, gaps, strict=True) if not gap)
        column = Column.of(cells.name, categories)
        codes = dict(zip(categories, column.codes, strict=True))
        values = np.where(gaps, np.nan, [codes.get(name, np.nan) for name in names])
        return column, values.astype(np.float32)[cells.index]

    def is_missing(self, cells: Cells, also: Sequence[str] = ()) -> Mask:
        written = np.array(cells.texts.str.lower().isin([*self._missing, *also]), dtype=bool)
        # The tolerance lets -9.9 match its float32 form.
        typed = np.isclose(cells.typed[:, None], self._missing_numbers, 1e-7, 0).any(1)
        return np.where(np.isnan(cells.typed), written, typed)
