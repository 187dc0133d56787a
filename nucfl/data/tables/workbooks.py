"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import get_column_letter, range_boundaries

from nucfl.data.arrays import BAD_ARCHIVE
from nucfl.data.fitting import misfit
from nucfl.data.names import fold
from nucfl.data.tables.layout import HEAD_ROWS, Record, Wanted, collect, find_layout, widest
from nucfl.data.tables.numbers import cell_text
from nucfl.data.tables.table import MAX_FILE_BYTES, Table
from nucfl.errors import InputError, listing

_DAMAGE = (*BAD_ARCHIVE, LookupError, SyntaxError, TypeError)
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_workbook(path: Path, wanted: Wanted, sheet: str | None) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                limit = MAX_FILE_BYTES // 2**30
                raise misfit(str(path), f"unpacks to over {limit} GiB, the limit for a table.")
        with ExitStack() as stack, warnings.catch_warnings():
            # They are about styles and extensions, which hold no data.
            warnings.filterwarnings("ignore", module="openpyxl")
            return _Workbook(path, stack).table(wanted, sheet)
    except InputError:
        raise
    except _DAMAGE as error:
        raise misfit(
            str(path), "is not an xlsx workbook, or is damaged. Save it again as xlsx or CSV."
        ) from error


class _Workbook:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._origin = str(path)

        @cache
        def book(results: bool) -> Any:
            file = stack.enter_context(path.open("rb"))
            opened = openpyxl.load_workbook(file, read_only=True, data_only=results)
            return stack.enter_context(closing(opened))

        self._book = book

    def table(self, wanted: Wanted, sheet: str | None) -> Table:
        sheets = self._book(False).worksheets
        titles = [s.title for s in sheets if s.sheet_state == "visible"]
        if sheet is not None and len(sheets) > 1:
            titles = [s.title for s in sheets if fold(s.title) == fold(sheet)]
            if not titles:
                raise InputError(
                    f"{self._origin} has no sheet {sheet!r}, only "
                    f"{listing(s.title for s in sheets)}. Mend data.sheet.",
                    public=f"The workbook has no sheet {sheet!r}. Mend data.sheet.",
                )
        heads = {t: list(islice(self._records(t, checked=False), HEAD_ROWS)) for t in titles}
        found = {t: layout for t, head in heads.items() if (layout := find_layout(head, wanted))}
        if not found:
            rows = [row for head in heads.values() for row in head]
            raise wanted.not_found(self._origin, widest(rows))
        best = max(layout.score[:2] for layout in found.values())
        titles = [title for title, layout in found.items() if layout.score[:2] == best]
        if len(titles) > 1:
            raise InputError(
                f"{self._origin} has the table on several sheets: {listing(titles)}. "
                "Choose one with data.sheet.",
                public="The workbook has the table on several sheets. Choose one with data.sheet.",
            )
        layout = found[titles[0]]
        self._refuse_merged(titles[0], layout.after_line)
        return collect(self._records(titles[0]), layout, self._origin, delimiter=None)

    def _rows(self, title: str, results: bool) -> Iterator[tuple[int, Any]]:
        sheet = self._book(results)[title]
        # Some programs write a wrong extent, which would cut the table short.
        sheet.reset_dimensions()
        yield from enumerate(sheet.iter_rows(), start=1)

    def _records(self, title: str, checked: bool = True) -> Iterator[Record]:
        # Formulas and their results come from separate passes; the second starts only if needed.
        results = self._rows(title, results=True)
        for line, row in self._rows(title, results=False):
            if any(cell.data_type == "f" for cell in row):
                saved = next(cells for number, cells in results if number == line)
                for formula, result in zip(row, saved, strict=True):
                    unsaved = result.value is None and result.data_type == "n"
                    if checked and formula.data_type == "f" and unsaved:
                        raise misfit(
                            self._origin,
                            f"has a formula with no saved result in cell {formula.coordinate}. "
                            "Open the workbook in a spreadsheet program and save it.",
                        )
                row = saved
            yield line, ["" if cell.value is None else cell_text(cell.value) for cell in row]

    def _refuse_merged(self, title: str, header_line: int) -> None:
        """All but the first of some merged cells would read as missing values."""
        # openpyxl lists merged cells only when it holds the whole workbook in memory.
        with self._book(False)[title]._get_source() as source:
            tail = b""
            while block := source.read(2**22):
                for span in _MERGED.findall(tail + block):
                    left, top, _, bottom = range_boundaries(span.decode())
                    if bottom > top > header_line:
                        raise misfit(
                            self._origin,
                            f"has merged cells in rows {top} to {bottom}, column "
                            f"{get_column_letter(left)}. Unmerge them and give each row its value.",
                        )
                tail = block[-64:]
