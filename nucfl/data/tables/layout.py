"""Finding the header among titles and blank rows, and collecting the rows under it."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa

from nucfl.data.fitting import misfit
from nucfl.data.names import column_key, tidy
from nucfl.data.tables.table import Cells, Table, check_size
from nucfl.errors import InputError, listing, suggestion

# A row's number in the file, and its cells.
Record = tuple[int, list[str]]
HEAD_ROWS = 100
_CELLS_PER_CHUNK = 200_000
_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


@dataclass(frozen=True)
class Wanted:
    """Names that mark the header, and the columns that a file without one may have."""

    names: Sequence[str]
    layouts: Sequence[Sequence[str]] = ()
    is_label: bool = False
    named_by: str = "data.columns names"

    def not_found(self, origin: str, seen: Sequence[str]) -> InputError:
        """`seen` may be a row of data, so it stays out of the public wording."""
        seen = [tidy(cell)[:30] for cell in seen if tidy(cell)]
        hint = suggestion(self.names[0], seen) if self.is_label else ""
        hint = hint if hint.startswith("Did") else f"Its widest top row has: {listing(seen)}."
        if self.layouts:
            problem = f"does not have the {len(self.layouts[0])} columns that {self.named_by}."
            return InputError(
                f"{origin} {problem} Its rows have {len(seen)}.", public=f"The table {problem}"
            )
        if self.is_label:
            problem = f"has no column named {self.names[0]}."
            mend = (
                "Set data.label to the column of classes, and data.columns if there is no header."
            )
        else:
            problem = f"has no header with the model's columns ({listing(self.names)})."
            mend = "Add one."
        return InputError(f"{origin} {problem} {hint} {mend}", public=f"The table {problem} {mend}")


@dataclass(frozen=True)
class Layout:
    """The headings, the last line before the data, and how sure the finding is."""

    headings: list[str]
    after_line: int
    score: tuple[int, ...]


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _extent(cells: Sequence[str]) -> int:
    return max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=0)


def widest(head: Sequence[Record]) -> list[str]:
    return max((cells for _, cells in head), key=_filled, default=[])


def find_layout(head: Sequence[Record], wanted: Wanted) -> Layout | None:
    rows = [(line, cells) for line, cells in head if _filled(cells)]
    if not rows:
        return None
    usual = median(_filled(cells) for _, cells in rows[len(rows) // 2 :])
    names = {column_key(name) for name in wanted.names}
    best = None
    for line, cells in rows:
        hits = len(names.intersection(column_key(cell) for cell in cells if not cell.isdigit()))
        # A title may mention a name too, but it is narrower than the table.
        score = (hits, int(2 * _filled(cells) > usual))
        if hits and (best is None or score > best.score[:2]):
            best = Layout(cells[: _extent(cells)], line, (*score, _filled(cells)))
        if best and best.score[:2] == (len(names), 1):
            break
    if not wanted.layouts or (best and 2 * best.score[0] > len(names) and best.score[1]):
        return best
    return _without_header(rows, wanted)


def _without_header(rows: Sequence[Record], wanted: Wanted) -> Layout | None:
    wide = [(line, cells) for line, cells in rows if _filled(cells) > 1] or rows
    [(length, agreeing)] = Counter(len(cells) for _, cells in wide).most_common(1)
    extent = max(_extent(cells) for _, cells in wide)
    # 1,5;2,5;0 has three cells at its commas too, but they hold the true separator.
    unmixed = sum(not any(re.search(r"[;\t|]", cell) for cell in cells) for _, cells in wide)
    for width in (length, extent):
        for names in wanted.layouts:
            if len(names) == width:
                return Layout(list(names), wide[0][0] - 1, (0, agreeing, unmixed, width))
    return None


def collect(records: Iterable[Record], layout: Layout, origin: str, delimiter: str | None) -> Table:
    headings, width = layout.headings, len(layout.headings)
    check_size(origin, 0, width)
    keys, first_heading = [column_key(heading) for heading in headings], headings[0].strip()
    chunks: list[list[pa.Array]] = [[] for _ in headings]
    rows: list[list[str]] = []
    lines = array("q")

    def store() -> None:
        check_size(origin, len(lines), width)
        for chunk, texts in zip(chunks, zip(*rows, strict=True), strict=False):
            chunk.append(pa.array(texts, pa.large_string()))
        rows.clear()

    for line, cells in records:
        if line <= layout.after_line:
            continue
        first = cells[0].strip(" \t\xa0\ufeff\x1a") if cells else ""
        if len(cells) != width or not first or first[0] == "#" or first == first_heading:
            if _is_filler(first, cells, keys):
                continue
            # A workbook leaves out a row's empty last cells; in text that is a broken row.
            if _extent(cells) > width or (len(cells) < width and delimiter):
                raise _ragged(origin, line, cells, width)
            cells = (cells + [""] * (width - len(cells)))[:width]
        rows.append(cells)
        lines.append(line)
        if len(rows) * width >= _CELLS_PER_CHUNK and len(rows) >= 256:
            store()
    store()
    columns = []
    for heading, chunk in zip(headings, chunks, strict=True):
        texts = pd.Series(pa.chunked_array(chunk, pa.large_string()), dtype="str")
        columns.append(Cells.of(heading, texts))
        chunk.clear()
    table = Table(origin, columns, np.array(lines, dtype=np.int64), delimiter)
    _refuse_total(table)
    return table


def _refuse_total(table: Table) -> None:
    cells = table.columns[0]
    if len(table) > 1 and len(table.columns) > 1:
        last = np.arange(len(cells.values)) == cells.index[-1]
        alone = cells.first_row(last) == len(table) - 1
        if alone and cells.values.iloc[cells.index[-1]].lower().rstrip(":") in _TOTALS:
            raise table.bad_cell(
                cells, last, "begins a row of totals, not of data. Remove the row."
            )


def _is_filler(first: str, cells: list[str], keys: list[str]) -> bool:
    """A blank row, a comment, or the header once more."""
    if not any(cell.strip() for cell in cells[1:]):
        return not first or (first[0] == "#" and len(keys) > 1) or [column_key(first)] == keys
    if first.startswith("# ") and len(cells) < len(keys):
        return True
    pairs = zip(cells, keys, strict=False)
    return len(cells) >= len(keys) and all(column_key(cell) == key for cell, key in pairs)


def _ragged(origin: str, line: int, cells: list[str], width: int) -> InputError:
    if len(cells) < width:
        count, mend = len(cells), "Complete the row, or remove it if it is a note or a total."
    else:
        count = _extent(cells)
        mend = "Name every column, and put quotes around a value that holds the separator."
    return misfit(origin, f"has {count} values in row {line}, but {width} columns. {mend}")
