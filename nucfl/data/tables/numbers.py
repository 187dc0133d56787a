"""Numbers written with a decimal point or a decimal comma, with or without thousands marks."""

import logging
from collections.abc import Iterable

import numpy as np
import pandas as pd

from nucfl.data.tables.table import Cells, Mask, Table

log = logging.getLogger("nucfl")

_SPACES = "[ '\u2019\xa0\u2009\u202f]"
_OTHER = {".": ",", ",": "."}


def _pattern(mark: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(([{_OTHER[mark]}][0-9]{{3}})+|({_SPACES}[0-9]{{3}})+)"
    body = rf"([0-9]+|{grouped})([{mark}][0-9]*)?|[{mark}][0-9]+"
    return f"[+\u2212-]?({body})([eE][+-]?[0-9]+)?"


def matches(values: pd.Series, pattern: str) -> Mask:
    return np.array(values.str.fullmatch(f"(?:{pattern})"), dtype=bool)


class NumberReader:
    """Reads 1,234 by its column's other values, then by the file's, then by `data.decimal`."""

    def __init__(self, table: Table, columns: Iterable[Cells], decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._valid = {c: {m: matches(c.texts, _pattern(m)) for m in _OTHER} for c in columns}
        self._file_marks: set[str] = set()
        for cells in self._valid:
            # A column of codes such as 1.2 and 1.2b says nothing about the file's numbers.
            marks = self._evidence(cells)
            if marks and not cells.texts[~self.is_number(cells)].str.contains("[0-9]").any():
                self._file_marks |= set(marks)

    def is_number(self, cells: Cells) -> Mask:
        return self._valid[cells]["."] | self._valid[cells][","] | ~np.isnan(cells.typed)

    def rewrite(self, cells: Cells, among: Mask) -> pd.Series:
        """The chosen texts as numbers with a decimal point and no other mark."""
        thousands = _OTHER[self._decimal_mark(cells, among)]
        texts = cells.texts[among].str.replace(rf"{_SPACES}|[{thousands}]|^\+", "", regex=True)
        return texts.str.replace(",", ".").str.replace("\u2212", "-")

    def _evidence(self, cells: Cells) -> dict[str, Mask]:
        """For each decimal mark that the column shows, the texts that are numbers under it only."""
        valid = self._valid[cells]
        only = {mark: valid[mark] & ~valid[other] for mark, other in _OTHER.items()}
        return {mark: among for mark, among in only.items() if among.any()}

    def _decimal_mark(self, cells: Cells, among: Mask) -> str:
        table, evidence = self._table, self._evidence(cells)
        if len(evidence) == 2:
            usual, odd = sorted(evidence, key=lambda mark: -evidence[mark][cells.index].sum())
            line = table.lines[cells.first_row(evidence[usual])]
            problem = f"has the decimal mark '{odd}', but row {line} has '{usual}'. Use one."
            raise table.bad_cell(cells, evidence[odd], problem, "data.ignore")
        if evidence:
            return next(iter(evidence))
        doubtful = {mark: among & matches(cells.texts, f".*[{mark}].*") for mark in _OTHER}
        only_points = not doubtful[","].any()
        if only_points and not doubtful["."].any():
            return "."
        if len(self._file_marks) == 1:
            [mark] = self._file_marks
            if doubtful[_OTHER[mark]].any():
                log.info(
                    f"{table.origin}, column {cells.heading}: '{_OTHER[mark]}' is read as a "
                    f"thousands mark, because other columns have the decimal mark '{mark}'."
                )
            return mark
        if only_points and table.delimiter == ",":
            return "."
        if self._decimal:
            return self._decimal
        if only_points and table.delimiter != ";" and not self._file_marks:
            return "."
        problem = 'may have a decimal mark or a thousands mark. Set data.decimal to "." or ",".'
        raise table.bad_cell(cells, doubtful["."] | doubtful[","], problem, "data.decimal")
