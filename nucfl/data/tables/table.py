"""A table as its file held it, and errors that point into it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.data.findings import DataError, Stop, data_error, malformed, too_large
from nucfl.data.schema.naming import column_key
from nucfl.data.tables.header import HeaderMatch, Line, filled_width
from nucfl.errors import suggestion

MAX_FILE_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 300_000_000

Mask = NDArray[np.bool_]
_BLANKS = " \t\r\n\xa0\u2009\u202f\u3000\u200b\ufeff\x1a"
_FULL_WIDTH_NUMBER = "[-.,\uff0b-\uff0e\uff10-\uff19]+"
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


@dataclass(frozen=True, eq=False)
class Cells:
    """One column, as its distinct values (text or typed numbers) and each row's index into them."""

    heading: str
    position: int  # from 1
    values: pd.Series
    index: NDArray[np.int32]

    @classmethod
    def of(cls, heading: object, position: int, column: pd.Series) -> "Cells":
        if column.dtype == "str":
            column = column.fillna("").str.strip(_BLANKS)
        elif column.dtype.kind not in "iuf":
            column = pd.Series([_text_or_number(value) for value in column], dtype=object)
        index, values = pd.factorize(column, use_na_sentinel=False)
        return cls(str(heading).strip(_BLANKS), position, pd.Series(values), index.astype(np.int32))

    @cached_property
    def name(self) -> str:
        return column_key(self.heading)

    @cached_property
    def typed(self) -> NDArray[np.float64]:
        """The values that the file stores as numbers, with NaN for the others."""
        if self.values.dtype.kind in "iuf":
            return np.asarray(self.values.to_numpy(np.float64, na_value=np.nan))
        return np.array([np.nan if isinstance(v, str) else v for v in self.values.tolist()], float)

    @cached_property
    def texts(self) -> pd.Series:
        """The values that the file stores as text, with "" for the others."""
        if self.values.dtype.kind in "iuf":
            return pd.Series("", self.values.index, dtype="str")
        texts = self.spellings.where(np.isnan(self.typed), "")
        wide = texts.str.fullmatch(_FULL_WIDTH_NUMBER)
        return texts.mask(wide, texts.str.normalize("NFKC")) if wide.any() else texts

    @cached_property
    def spellings(self) -> pd.Series:
        """Every value as text, for names and messages."""
        return self.values.astype("str").fillna("")

    @property
    def has_few_values(self) -> bool:
        return len(self.values) <= min(len(self.index) / 5, 100)

    def first_row(self, among: Mask) -> int:
        """The first row whose value is one of `values[among]`."""
        return int(among[self.index].argmax())


def _text_or_number(value: object) -> object:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
    return value if is_number else str(value).strip(_BLANKS)


@dataclass(frozen=True, eq=False)
class Table:
    origin: str
    columns: Sequence[Cells]
    lines: NDArray[np.int64]  # each row's number in the file
    delimiter: str | None = None
    rows_above: int | None = 0  # as in HeaderMatch
    encoding: str | None = None  # of a text file

    @classmethod
    def of(cls, origin: str, columns: Iterable[tuple[object, pd.Series]], rows: int) -> "Table":
        cells = [Cells.of(name, n, column) for n, (name, column) in enumerate(columns, start=1)]
        return cls(origin, cells, np.arange(1, rows + 1))

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str) -> Cells | None:
        found = self._by_name.get(column_key(name), [])
        if len(found) > 1:
            problem = f"has two columns named {found[0].name}. Rename or remove one."
            columns, prefix = (found[0].position,), f"{self.origin} "
            raise Stop(problem, "malformed", "data.ignore", columns, prefix=prefix).error()
        return found[0] if found else None

    def lacks_column(self, name: str, setting: str) -> DataError:
        hint = suggestion(column_key(name), [cells.name for cells in self.columns])
        problem = f"has no column {name}, which {setting} names. {hint}"
        return data_error("missing-column", problem, setting, origin=self.origin)

    def bad_cell(
        self, cells: Cells, among: Mask, problem: str, key: str | None = None
    ) -> DataError:
        """An error about the first cell that holds one of `cells.values[among]`."""
        row = cells.first_row(among)
        text = cells.spellings.iloc[cells.index[row]]
        shown = repr(text if len(text) <= 40 else f"{text[:40]}...") if text else "the empty cell"
        message = f"row {self.lines[row]}, column {cells.heading}: {shown} {problem}"
        code: str = "bad-labels" if key == "data.label_map" else "bad-values"
        return Stop(message, code, key, (cells.position,), prefix=f"{self.origin}, ").error()

    @cached_property
    def _by_name(self) -> dict[str, list[Cells]]:
        columns = defaultdict(list)
        for cells in self.columns:
            columns[cells.name].append(cells)
        return columns


def check_size(origin: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise too_large(origin, f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells for a table")


def collect(
    lines: Iterable[Line], layout: HeaderMatch, origin: str, delimiter: str | None
) -> Table:
    """The rows under the header. They are packed in chunks, which takes far less memory."""
    width, keys = len(layout.headings), [column_key(heading) for heading in layout.headings]
    first_heading = layout.headings[0].strip()
    dtype = "str" if delimiter else object
    chunks: list[pd.DataFrame] = []
    numbers: list[int] = []
    rows: list[list[Any]] = []

    def pack() -> None:
        check_size(origin, len(numbers), width)
        chunks.append(pd.DataFrame(rows, columns=range(width), dtype=dtype))
        rows.clear()

    for number, cells in lines:
        if number <= layout.after_line:
            continue
        first = str(cells[0]).strip(_BLANKS) if cells else ""
        if len(cells) != width or not first or first[0] == "#" or first == first_heading:
            if _is_filler(first, [str(cell) for cell in cells], keys):
                continue
            if filled_width(cells) > width or len(cells) < width:
                raise _ragged_row(origin, number, cells, width)
        rows.append(cells[:width])
        numbers.append(number)
        if len(rows) >= max(256, 200_000 // width):
            pack()
    pack()
    columns = zip(layout.headings, (c for _, c in pd.concat(chunks).items()), strict=True)
    table = replace(Table.of(origin, columns, 0), lines=np.array(numbers, dtype=np.int64))
    _refuse_totals(table)
    return replace(table, delimiter=delimiter, rows_above=layout.rows_above)


def _refuse_totals(table: Table) -> None:
    cells = table.columns[0]
    if len(table) > 1 and len(table.columns) > 1:
        last = np.arange(len(cells.values)) == cells.index[-1]
        is_total = cells.texts.iloc[cells.index[-1]].lower().rstrip(":") in _TOTALS
        if is_total and cells.first_row(last) == len(table) - 1:
            raise table.bad_cell(cells, last, "begins a row of totals. Remove the row.")


def _is_filler(first: str, cells: list[str], keys: list[str]) -> bool:
    """Whether a row is blank, a comment, or the header once more."""
    if not any(cell.strip() for cell in cells[1:]):
        return not first or (first[0] == "#" and len(keys) > 1) or [column_key(first)] == keys
    if len(cells) < len(keys):
        return first.startswith("# ")
    return all(column_key(cell) == key for cell, key in zip(cells, keys, strict=False))


def _ragged_row(origin: str, line: int, cells: list[Any], width: int) -> DataError:
    count, advice = len(cells), "Complete the row, or remove it if it is a note or a total."
    if count > width:
        count = filled_width(cells)
        advice = "Name every column, and put quotes around a value that holds the separator."
    return malformed(origin, f"has {count} values in row {line}, but {width} columns. {advice}")
