"""Numbers as people write them: with either decimal mark, thousands marks, or a < or > before."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from nucfl.data.findings import Mend
from nucfl.data.schema.naming import matches
from nucfl.data.tables.pool import Pool
from nucfl.data.tables.table import Cells, Mask, Table

_SPACES = "[ '\u2019\xa0\u2009\u202f]"
_OTHER = {".": ",", ",": "."}
_SIGN = "([<>\uff1c\uff1e\ufe64\ufe65\u2264-\u2267\u2a7d\u2a7e]|&[lg][te];)"
# What a laboratory writes before the limit of its range, for a value that lies beyond.
BEYOND = f"(=?{_SIGN}(/?[=\uff1d])?[ \xa0\u2009\u202f]*)"
# A top band, as in an age of 90+. It takes two digits, since 1+ to 4+ are a test's grades.
_OR_MORE = "( ?[+]| (or|and) (?i:older|over|above|more))"
_TOP_BAND = f"[1-9][0-9]+{_OR_MORE}"


class NumberReader:
    """1,234 is settled by its column's other values, then the file's, then `data.decimal`."""

    def __init__(self, table: Table, columns: Iterable[Cells], decimal: str | None) -> None:
        self._table, self._columns, self._decimal = table, list(columns), decimal

    @cached_property
    def _file_marks(self) -> set[str]:
        marks: set[str] = set()
        for cells in self._columns:
            # A column of codes such as 1.2 and 1.2b says nothing about the file's numbers, nor
            # does one of bands.
            numbers = is_number(cells)
            others = cells.matches("(?s).*[0-9].*") & ~numbers & ~is_limit(cells)
            if not others.any():
                marks |= set(_evidence(cells, numbers))
        return marks

    def parse(self, cells: Cells, among: Mask) -> NDArray[np.float64]:
        """The chosen texts as numbers. A limit gives its own number."""
        return np.asarray(cells.each(_parse, self._decimal_mark(cells, among))[among])

    def rewrite(self, cells: Cells, among: Mask) -> NDArray[np.object_]:
        """The chosen texts as numbers with a decimal point and no other mark."""
        return np.asarray(cells.each(_rewrite, self._decimal_mark(cells, among))[among])

    def _decimal_mark(self, cells: Cells, among: Mask) -> str:
        table, evidence = self._table, _evidence(cells, among | is_number(cells))
        if len(evidence) == 2:
            usual, odd = sorted(evidence, key=lambda mark: -evidence[mark][cells.index].sum())
            line = table.lines[cells.first_row(evidence[usual])]
            problem = f"has the decimal mark '{odd}', but row {line} has '{usual}'. Use one."
            raise table.bad_cell(cells, evidence[odd], problem, "data.ignore")
        if evidence:
            return next(iter(evidence))
        doubtful = {mark: among & cells.matches(f".*[{mark}].*") for mark in _OTHER}
        only_points = not doubtful[","].any()
        if only_points and not doubtful["."].any():
            return "."
        if len(self._file_marks) == 1:
            [mark] = self._file_marks
            if doubtful[_OTHER[mark]].any():
                message = (
                    f"'{_OTHER[mark]}' is read as a thousands mark, because other columns have "
                    f"the decimal mark '{mark}'."
                )
                table.findings.append(Mend(message, columns=(cells.position,)))
            return mark
        if only_points and table.delimiter == ",":
            return "."
        if self._decimal:
            return self._decimal
        if only_points and table.delimiter != ";" and not self._file_marks:
            return "."
        problem = 'may have a decimal mark or a thousands mark. Set data.decimal to "." or ",".'
        raise table.bad_cell(cells, doubtful["."] | doubtful[","], problem, "data.decimal")


def is_number(cells: Cells) -> Mask:
    return cells.each(_is_number)


def is_limit(cells: Cells) -> Mask:
    """Whether each value is a number after < or >, in any of their forms, or a top band."""
    return cells.each(_is_limit)


def _evidence(cells: Cells, among: Mask) -> dict[str, Mask]:
    """For each decimal mark that the column shows, the texts that are numbers under it only."""
    valid = {mark: cells.each(_is_valid, mark) for mark in _OTHER}
    only = {mark: among & valid[mark] & ~valid[other] for mark, other in _OTHER.items()}
    return {mark: texts for mark, texts in only.items() if texts.any()}


def _is_valid(pool: Pool, mark: str) -> Mask:
    """Whether each text is a number or a limit, under this decimal mark."""
    grouped = rf"[1-9][0-9]{{0,2}}(([{_OTHER[mark]}][0-9]{{3}})+|({_SPACES}[0-9]{{3}})+)"
    body = rf"([0-9]+|{grouped})([{mark}][0-9]*)?|[{mark}][0-9]+"
    return matches(pool.texts, f"{BEYOND}?[+\u2212-]?({body})([eE][+-]?[0-9]+)?|{_TOP_BAND}")


def _is_limit(pool: Pool) -> Mask:
    valid = pool.each(_is_valid, ".") | pool.each(_is_valid, ",")
    return np.asarray(valid & matches(pool.texts, f"[^-+\u22120-9.,].*|{_TOP_BAND}"))


def _is_number(pool: Pool) -> Mask:
    valid = pool.each(_is_valid, ".") | pool.each(_is_valid, ",")
    return np.asarray(valid & ~pool.each(_is_limit) | ~np.isnan(pool.typed))


def _plain_texts(pool: Pool, mark: str) -> pd.Series:
    texts = pool.texts.where(pool.each(_is_valid, mark), "nan")
    if pool.each(_is_limit).any():
        texts = texts.str.replace(f"^{BEYOND}|{_OR_MORE}$", "", regex=True)
    texts = texts.str.replace(rf"{_SPACES}|[{_OTHER[mark]}]|^\+", "", regex=True)
    return texts.str.replace(",", ".").str.replace("\u2212", "-")


def _rewrite(pool: Pool, mark: str) -> NDArray[np.object_]:
    return np.array(_plain_texts(pool, mark), dtype=object)


def _parse(pool: Pool, mark: str) -> NDArray[np.float64]:
    return np.array(pa.array(_plain_texts(pool, mark)).cast(pa.float64()))
