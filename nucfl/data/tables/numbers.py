"""Numbers written with a decimal point or a decimal comma, with or without thousands marks."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nucfl.data.tables.table import Cells, Mask, Table

log = logging.getLogger("nucfl")

_SPACES = "[ '\u2019\xa0\u2009\u202f]"
_PLAIN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_OTHER = {".": ",", ",": "."}
DOUBTFUL = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"


def cell_text(value: object) -> str:
    """A typed cell as text. The number 1.234 gains a zero, so that it cannot pass for 1234."""
    text = str(value)
    return f"{text}0" if not isinstance(value, str) and re.fullmatch(DOUBTFUL, text) else text


def _pattern(mark: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(([{_OTHER[mark]}][0-9]{{3}})+|({_SPACES}[0-9]{{3}})+)"
    body = rf"([0-9]+|{grouped})([{mark}][0-9]*)?|[{mark}][0-9]+"
    return f"[+\u2212-]?({body})([eE][+-]?[0-9]+)?"


def matches(values: pd.Series, pattern: str) -> Mask:
    return np.array(values.str.fullmatch(f"(?:{pattern})"), dtype=bool)


@dataclass(frozen=True)
class _Readings:
    """Which of a column's texts are numbers under each decimal mark, and which are settled."""

    valid: dict[str, Mask]
    settled: Mask

    def evidence(self, mark: str) -> Mask:
        return self.valid[mark] & ~self.valid[_OTHER[mark]] & ~self.settled

    @property
    def marks(self) -> set[str]:
        return {mark for mark in _OTHER if self.evidence(mark).any()}


class NumberReader:
    """Reads 1,234 by its column's other values, then by the file's, then by `data.decimal`."""

    def __init__(self, table: Table, columns: Iterable[Cells], decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._readings = {cells: self._try_both(cells) for cells in columns}
        self._file_marks: set[str] = set()
        for cells, readings in self._readings.items():
            # A column of codes such as 1.2 and 1.2b says nothing about the file's numbers.
            words = cells.values[~self.is_number(cells)]
            if not words.str.contains("[0-9]").any():
                self._file_marks |= readings.marks

    def is_number(self, cells: Cells) -> Mask:
        valid = self._readings[cells].valid
        return valid["."] | valid[","]

    def plain(self, cells: Cells, among: Mask) -> pd.Series:
        """The chosen numbers with a decimal point and nothing else."""
        texts = cells.values[among]
        mark = self._mark(cells, among)
        if mark == "." and matches(texts, _PLAIN).all():
            return texts
        rewritten = texts.str.replace(f"{_SPACES}|[{_OTHER[mark]}]", "", regex=True)
        rewritten = rewritten.str.replace(",", ".").str.replace("\u2212", "-")
        return rewritten.mask(self._readings[cells].settled[among], texts)

    def _try_both(self, cells: Cells) -> _Readings:
        valid = {mark: matches(cells.values, _pattern(mark)) for mark in _OTHER}
        if self._table.delimiter:
            return _Readings(valid, matches(cells.values, "[+-]?[0-9]+"))
        # Typed numbers were written out by this program, whatever the file's language.
        return _Readings(valid, matches(cells.values, _PLAIN) & ~matches(cells.values, DOUBTFUL))

    def _mark(self, cells: Cells, among: Mask) -> str:
        readings = self._readings[cells]
        if len(readings.marks) == 2:
            usual, odd = sorted(_OTHER, key=lambda m: -readings.evidence(m)[cells.index].sum())
            line = self._table.lines[cells.first_row(readings.evidence(usual))]
            raise self._table.bad_cell(
                cells,
                readings.evidence(odd),
                f"has the decimal mark '{odd}', but row {line} has '{usual}'. Use one of them.",
            )
        if readings.marks:
            return readings.marks.pop()
        unsettled = among & ~readings.settled
        doubtful = {m: unsettled & matches(cells.values, f".*[{m}].*") for m in _OTHER}
        if not (doubtful["."] | doubtful[","]).any():
            return "."
        only_points, delimiter = not doubtful[","].any(), self._table.delimiter
        if len(self._file_marks) == 1:
            [mark] = self._file_marks
            if doubtful[_OTHER[mark]].any():
                log.info(
                    f"{self._table.origin}, column {cells.heading}: '{_OTHER[mark]}' is read as a "
                    f"thousands mark, because other columns have the decimal mark '{mark}'."
                )
            return mark
        if only_points and delimiter == ",":
            return "."
        if self._decimal:
            return self._decimal
        if only_points and delimiter != ";" and not self._file_marks:
            return "."
        raise self._table.bad_cell(
            cells,
            doubtful["."] | doubtful[","],
            'may have a decimal mark or a thousands mark. Set data.decimal to "." or ",".',
        )
