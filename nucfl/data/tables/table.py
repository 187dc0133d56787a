"""A table as its file held it, and errors that point into it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from charset_normalizer import CharsetMatch
from numpy.typing import NDArray
from pandas.arrays import ArrowStringArray
from pyarrow import compute

from nucfl.config.values import decode_text
from nucfl.data.findings import DataError, Finding, Stop, data_error, malformed, too_large
from nucfl.data.schema.naming import column_key
from nucfl.data.tables.header import HeaderMatch, Line, filled_width
from nucfl.data.tables.pool import Pool, texts_match
from nucfl.errors import keep_on_one_line, listing, suggestion

MAX_FILE_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 300_000_000
SOUND_FORMATS = "CSV in UTF-8, as xlsx or as Parquet, without a password"

Mask = NDArray[np.bool_]
_BLANKS = " \t\r\n\xa0\u2009\u202f\u3000\u200b\ufeff\x1a"
_TEXT = pd.StringDtype("pyarrow", np.nan)
_POOL_VALUES = 2**16
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


@dataclass(frozen=True, eq=False)
class Cells:
    """One column, as its distinct values (text or typed numbers) and each row's index into them."""

    heading: str
    position: int  # from 1
    values: pd.Series
    index: NDArray[np.int32]

    @classmethod
    def of(cls, heading: object, position: int, column: pd.Series | pa.ChunkedArray) -> "Cells":
        keep_on_one_line(str(heading))
        if isinstance(column, pd.Series) and column.dtype == "str":
            column = _as_arrow(column).fill_null("")
        if isinstance(column, pa.ChunkedArray):
            coded = compute.utf8_trim(column.combine_chunks(), _BLANKS).dictionary_encode()
            index, values = (
                coded.indices.to_numpy(),
                ArrowStringArray(coded.dictionary, dtype=_TEXT),
            )
        elif column.dtype.kind in "iuf":
            index, values = pd.factorize(column, use_na_sentinel=False)
        else:
            column = pd.Series([_text_or_number(value) for value in column], dtype=object)
            index, values = pd.factorize(column, use_na_sentinel=False)
        distinct = pd.Series(values, copy=False)
        return cls(str(heading).strip(_BLANKS), position, distinct, index.astype(np.int32))

    @cached_property
    def name(self) -> str:
        return column_key(self.heading)

    @cached_property
    def typed(self) -> NDArray[np.float64]:
        """The values that the file stores as numbers, with NaN for the others."""
        pool, part = self._pooled
        return pool.typed[part]

    @cached_property
    def texts(self) -> pd.Series:
        """The values that the file stores as text, with "" for the others."""
        pool, part = self._pooled
        return pd.Series(pool.texts.array[part], copy=False)

    @cached_property
    def spellings(self) -> pd.Series:
        """Every value as text, for names and messages."""
        pool, part = self._pooled
        return pd.Series(pool.spellings.array[part], copy=False)

    def each(self, function: Callable[..., NDArray[Any]], *arguments: Hashable) -> NDArray[Any]:
        """This column's part of `function(pool, *arguments)`, which gives an item for each value.

        The function runs once for many columns, so use this for whatever is asked of every column.
        """
        pool, part = self._pooled
        return pool.each(function, *arguments)[part]

    def matches(self, pattern: str) -> Mask:
        """Whether each of `texts` is the pattern, when in lower case."""
        return self.each(texts_match, pattern)

    @cached_property
    def _pooled(self) -> tuple[Pool, slice]:
        """A column has a pool of its own, unless a table has put it in one with its neighbours."""
        return Pool(self.values), slice(None)

    @property
    def has_few_values(self) -> bool:
        return len(self.values) <= min(len(self.index) / 5, 100)

    def first_row(self, among: Mask) -> int:
        """The first row whose value is one of `values[among]`."""
        return int(among[self.index].argmax())


def _as_arrow(texts: pd.Series) -> pa.ChunkedArray:
    array = pa.array(texts, pa.large_string())
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _pool_columns(columns: Iterable[Cells]) -> None:
    """A column with many values stays alone, so that nothing is done to it unless it is read."""
    groups: defaultdict[object, list[Cells]] = defaultdict(list)
    total = 0
    for cells in dict.fromkeys(columns):
        if "_pooled" not in vars(cells) and (size := len(cells.values)) < _POOL_VALUES / 8:
            total += size
            groups[cells.values.dtype, total // _POOL_VALUES].append(cells)
    for group in groups.values():
        joined = pd.concat([cells.values for cells in group], ignore_index=True)
        if joined.dtype == _TEXT:  # Arrow would compile a pattern anew for each column's chunk
            whole = _as_arrow(joined).combine_chunks()
            joined = pd.Series(ArrowStringArray(whole, dtype=_TEXT))
        pool, start = Pool(joined), 0
        for cells in group:
            vars(cells)["_pooled"] = pool, slice(start, start := start + len(cells.values))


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
    encoding: str | None = None  # of text that does not name its own
    # What reading has found in single columns. It matters only if the column is used.
    findings: list[Finding] = field(default_factory=list)
    # The columns before value labels, where there are any. Settings choose between labels and
    # codes, so whatever must know a row from study to study goes by these.
    coded: Sequence[Cells] = ()

    def __post_init__(self) -> None:
        _pool_columns([*self.columns, *self.coded])

    @classmethod
    def of(cls, origin: str, columns: Iterable[tuple[object, Any]], rows: int) -> "Table":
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

    def findings_in(self, columns: Iterable[Cells]) -> list[Finding]:
        """The findings about these columns. A mend that was made in several is told once."""
        headings = {cells.position: cells.heading for cells in columns}
        alike: dict[str, list[Finding]] = defaultdict(list)
        for finding in self.findings:
            if finding.columns[0] in headings:
                alike[finding.message].append(finding)
        told: list[Finding] = []
        for first, *others in alike.values():
            places = tuple(dict.fromkeys(finding.columns[0] for finding in (first, *others)))
            if isinstance(first, Stop):
                told.append(replace(first, prefix=f"{self.origin}, "))
            else:
                message = f"In {listing(headings[place] for place in places)}, {first.message}"
                told.append(replace(first, message=message, columns=places))
        return told

    @cached_property
    def _by_name(self) -> dict[str, list[Cells]]:
        columns = defaultdict(list)
        for cells in self.columns:
            columns[cells.name].append(cells)
        return columns


def decode_table_text(content: bytes, origin: object, encoding: str | None) -> CharsetMatch:
    legacy = encoding or "cp1252"  # what Excel saves as CSV on a Western Windows
    if (decoded := decode_text(content, legacy)) is None:
        problem = f"is neither Unicode nor {legacy} text. Name its encoding in data.encoding."
        raise malformed(origin, f"{problem} Or save it as {SOUND_FORMATS}.", "data.encoding")
    return decoded


def check_size(origin: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise too_large(origin, f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells for a table")


def collect(
    lines: Iterable[Line], layout: HeaderMatch, origin: str, delimiter: str | None
) -> Table:
    """The rows under the header. They are packed in chunks, which takes far less memory."""
    width, keys = len(layout.headings), [column_key(heading) for heading in layout.headings]
    first_heading = layout.headings[0].strip()
    chunks: list[tuple[Any, int]] = []  # the cells, one column after another, and the rows' count
    numbers: list[int] = []
    rows: list[list[Any]] = []

    def pack() -> None:
        check_size(origin, len(numbers), width)
        flat = list(chain.from_iterable(rows))
        packed = pa.array(flat, pa.large_string()) if delimiter else np.array(flat, dtype=object)
        chunks.append((packed.take(np.arange(len(flat)).reshape(-1, width).T.ravel()), len(rows)))
        rows.clear()

    def join(place: int) -> pd.Series | pa.ChunkedArray:
        parts = [chunk[place * count : (place + 1) * count] for chunk, count in chunks]
        if delimiter:
            return pa.chunked_array(parts)
        return pd.Series(np.concatenate(parts), dtype=object)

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
        if len(rows) >= max(32, 200_000 // width):
            pack()
    pack()
    columns = zip(layout.headings, map(join, range(width)), strict=True)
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
