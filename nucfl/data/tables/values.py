"""A column's cells as numbers, categories and missing values, or as groups, paths and texts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.findings import (
    DataError,
    Finding,
    Mend,
    collecting,
    data_error,
    is_confirmed,
    raise_stops,
)
from nucfl.data.images.manifests import find_files, find_manifest
from nucfl.data.schema.features import FLOAT32_MAX, Column
from nucfl.data.schema.naming import (
    DATE,
    MERGED_CODES,
    MISSING,
    MISSING_LEVEL,
    MISSING_NUMBER,
    code_forms,
    declared_categories,
    find_merged_codes,
    in_order,
    is_number,
    keep_apart,
    name_value,
    normalize_value,
    tidy,
)
from nucfl.data.schema.schema import MAX_CATEGORIES
from nucfl.data.tables import numbers as written
from nucfl.data.tables.lab_words import propose_remedies
from nucfl.data.tables.pool import Pool
from nucfl.data.tables.table import Cells, Mask, Table

Values = NDArray[np.float32]
T = TypeVar("T")

_MOST_LEVELS = 20
_MOST_BANDS = 10
_AMOUNT = "[-+(]?([$\u20ac\xa3\xa5]|usd|eur|gbp|chf)?[ \xa0]?[-+]?[0-9][0-9.,' \xa0\u202f]*"
_WITH_UNIT = f"{_AMOUNT}[a-z%$\u20ac\xa3\xa5\xb0\xb5/)]{{0,8}}"
_ADVICE = {
    "date": "is a date, a time or a duration, which a model cannot use as it is. List the "
    "column in data.ignore, or turn it into a number such as an age in years.",
    "unit": "is a number with a unit or other text. Give each such value its number in data.map, "
    "in one unit, or keep only the numbers in the file. List codes in data.categorical.",
    "number": "is a number in a column of text. In data.map, give the numbers their words or the "
    "words their numbers. Or list the column in data.categorical.",
    "titre": "is a titre or a time. List the column in data.categorical, or give each value its "
    "number in data.map.",
    "band": "is a band among a few whole numbers, and its limit is another of the answers. List "
    "the column in data.categorical, or give the band a number in data.map.",
    "word": "is not a number. Give it one in data.map, or list the column in data.categorical. "
    "Only if it marks a missing value, add it to data.missing.",
}


class ColumnReader:
    def __init__(self, table: Table, columns: Iterable[Cells], options: ReadOptions) -> None:
        self.table, self._options = table, options
        self._numbers = written.NumberReader(table, columns, options.decimal)
        self.is_number = written.is_number
        self._missing = (*MISSING, *(word.strip().lower() for word in options.missing))
        self._missing_numbers = tuple(float(w) for w in map(tidy, options.missing) if is_number(w))

    def holds_text(self, cells: Cells) -> bool:
        """Whether an undeclared column is text. One that is not plainly one thing is refused."""
        filled = ~self.is_missing(cells, MISSING_NUMBER)
        numbers, words = filled & self.is_number(cells), filled & ~self.is_number(cells)
        if not filled.any():
            return bool((~self.is_missing(cells) & cells.matches("[a-z]+")).any())
        limits = words & written.is_limit(cells)
        if limits.any() and (numbers.any() or self._is_one_limit(cells, filled)):
            self._refuse_bands(cells, numbers, limits)
            numbers, words = numbers | limits, words & ~limits
        if not words.any():
            return False
        if 2 * (dates := words & cells.matches(DATE)).sum() > filled.sum():
            if cells.has_few_values and cells.matches("1 ?: ?[0-9]+")[dates].all():
                raise self._refuse_words(cells, dates, "titre", "data.categorical")
            raise self.table.bad_cell(cells, dates, _ADVICE["date"], "data.ignore")
        amounts = words & cells.matches(_WITH_UNIT) & ~cells.matches(r"\d+(st|nd|rd|th)")
        if (amounts == words).all():
            raise self._refuse_words(cells, words, "unit", "data.ignore")
        if numbers.any() and words[cells.index].sum() > numbers[cells.index].sum():
            raise self._refuse_words(cells, numbers, "number", "data.categorical")
        return not numbers.any()

    def _refuse_words(self, cells: Cells, shown: Mask, advice: str, key: str) -> DataError:
        """An error about the first of `shown`, with a mapping if the words are results."""
        words = self.stray_words(cells)
        others = ~self.is_missing(cells, MISSING_NUMBER) & ~np.array(cells.texts.isin(words), bool)
        numbers = self._parse(cells, others).tolist()
        remedies = propose_remedies(cells, words, [*compress(numbers, others)], self._options)
        stop = self.table.bad_cell(cells, shown, _ADVICE[advice], key).stop
        return replace(stop, remedies=remedies).error()

    def _is_one_limit(self, cells: Cells, filled: Mask) -> bool:
        """Whether all of a site's results are under a limit such as <0.01, where no band ends."""
        is_fine = filled.sum() == 1 and cells.matches(r".*[.,][0-9]{1,2}|.*0[.,].*")[filled].all()
        return bool(is_fine) and not is_confirmed(cells.name, self._options)

    def _refuse_bands(self, cells: Cells, numbers: Mask, limits: Mask) -> None:
        """In a count of 0, 1, 2 and >2, the limit's own number would make one answer of two."""
        if (among := numbers | limits).sum() > _MOST_BANDS or not cells.has_few_values:
            return
        values = self._parse(cells, among)
        same = np.array([(values == value).sum() > 1 for value in values])
        if (same & limits).any() and not (values[among] % 1).any():
            raise self.table.bad_cell(cells, same & limits, _ADVICE["band"], "data.categorical")

    def numbers(self, cells: Cells) -> NDArray[np.float64]:
        """Each row's number, or NaN."""
        return self.distinct_numbers(cells)[cells.index]

    def distinct_numbers(self, cells: Cells) -> NDArray[np.float64]:
        filled = ~self.is_missing(cells, MISSING_NUMBER)
        limits = filled & written.is_limit(cells)
        if (words := filled & ~limits & ~self.is_number(cells)).any():
            raise self._refuse_words(cells, words, "word", "data.missing")
        values = self._parse(cells, filled)
        if limits.any():
            message = "a number after < or >, or before +, is read as that number."
            self.table.findings.append(Mend(message, columns=(cells.position,)))
        if (huge := np.abs(values) > FLOAT32_MAX).any():
            problem = f"is past the limit of {FLOAT32_MAX:.0e}."
            raise self.table.bad_cell(cells, huge, problem, "data.ignore")
        for number in self._missing_numbers:
            values[values == number] = np.nan
        return values

    def _parse(self, cells: Cells, among: Mask) -> NDArray[np.float64]:
        values = np.where(among, cells.typed, np.nan)
        if (texts := among & np.isnan(cells.typed)).any():
            values[texts] = self._numbers.parse(cells, texts)
        return values

    def names(self, cells: Cells) -> list[str]:
        """The column's distinct values as tidy text, so that 1, 1.0 and 1,0 are one."""
        forms = self._as_written(cells)
        # A typed number has no spelling of its own to differ in.
        texts = [text if np.isnan(n) else "" for text, n in zip(forms, cells.typed, strict=True)]
        if pair := find_merged_codes(texts):
            line = self.table.lines[cells.first_row(np.arange(len(texts)) == pair[0])]
            problem = f"is the same number as {forms[pair[0]]!r} in row {line}. {MERGED_CODES}"
            among = np.arange(len(texts)) == pair[1]
            raise self.table.bad_cell(cells, among, problem, "data.ignore")
        return [tidy(text) for text in forms]

    def padded_codes(self, cells: Cells) -> list[str]:
        """The values that are written with more zeros than their number needs."""
        return sorted({form for form in code_forms(self._as_written(cells)) if form != tidy(form)})

    def stray_words(self, cells: Cells) -> list[str]:
        numbers = self.is_number(cells) | written.is_limit(cells)
        return list(cells.texts[~self.is_missing(cells, MISSING_NUMBER) & ~numbers])

    def _as_written(self, cells: Cells) -> list[str]:
        numbers = self.is_number(cells) & np.isnan(cells.typed)
        texts = cells.each(_spell).copy()
        if numbers.any():
            texts[numbers] = self._numbers.rewrite(cells, numbers)
        return list(texts)

    def labels(self, cells: Cells, allowed_missing: Sequence[str] = ()) -> list[str]:
        """The distinct labels. None may be a missing value, unless it is in `allowed_missing`."""
        names = self.names(cells)
        refused = list(set(MISSING) - {normalize_value(name) for name in allowed_missing})
        if (missing := np.isin([normalize_value(name) for name in names], refused)).any():
            problem = "is no label. Fill it in, or remove the row."
            raise self.table.bad_cell(cells, missing, problem, "data.label_map")
        return names

    def categories(self, cells: Cells, known: Sequence[str] = ()) -> tuple[Column, Values]:
        """The column, and each row's code. `known` are the categories of a trained model."""
        kept = keep_apart(declared_categories(cells.name, self._options), self._options)
        names = [name_value(name, kept) for name in self.names(cells)]
        missing = self.is_missing(cells, MISSING_NUMBER)
        if known or not (missing | self.is_number(cells)).all() or missing.all():
            answers = np.isin(names, known) if known else np.True_
            missing &= self.is_missing(cells) | ~answers
        if kept:
            missing &= [normalize_value(name) not in kept for name in names]
        missing |= np.array(
            [is_number(n) and float(n) in self._missing_numbers for n in names], bool
        )
        categories = in_order(compress(names, ~missing))
        column = Column.of(cells.name, categories)
        codes = dict(zip(categories, column.codes, strict=True))
        values = np.where(missing, np.nan, [codes.get(name, np.nan) for name in names])
        return column, values.astype(np.float32)[cells.index]

    def is_missing(self, cells: Cells, also: Sequence[str] = ()) -> Mask:
        return cells.each(_is_missing, (*self._missing, *also), self._missing_numbers).copy()


def read_each(columns: Iterable[Cells], read: Callable[[Cells], T], origin: str) -> list[T]:
    """Read every column, or raise one error about all that fail."""
    findings: list[Finding] = []
    results = []
    for cells in columns:
        with collecting(findings):
            results.append(read(cells))
    raise_stops(findings, origin)
    return results


def _is_missing(pool: Pool, words: tuple[str, ...], numbers: tuple[float, ...]) -> Mask:
    written = np.array(pool.texts.str.lower().isin(words), dtype=bool)
    # The tolerance lets -9.9 match its float32 form.
    typed = np.isclose(pool.typed[:, None], numbers, 1e-7, 0).any(1)
    return np.where(np.isnan(pool.typed), written, typed)


def _spell(pool: Pool) -> NDArray[np.object_]:
    return np.array(pool.spellings, dtype=object)


def refuse_missing(table: Table, cells: Cells, missing: Sequence[str], problem: str) -> None:
    if (blank := np.array(cells.spellings.str.lower().isin(missing), dtype=bool)).any():
        others = int(blank[cells.index].sum()) - 1
        more = f" So too in {others:,} more rows." if others else ""
        raise table.bad_cell(cells, blank, f"{problem}. Fill it in, or remove the row.{more}")


def read_paths(
    table: Table, cells: Cells, options: ReadOptions
) -> tuple[NDArray[np.object_], list[Mend]]:
    refuse_missing(table, cells, [""], "names no image")
    manifest = find_manifest(table.origin)
    paths, mends = find_files(cells.spellings.tolist(), manifest, options.image_path)
    return np.array(paths, dtype=object)[cells.index], mends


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
