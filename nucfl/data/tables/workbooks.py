"""Excel workbooks. calamine reads the values, after a scan for what it would hide or choke on."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree as Xml
from zipfile import ZipFile

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from nucfl.data.arrays import BAD_ARCHIVE, require_memory
from nucfl.data.findings import malformed, too_large
from nucfl.data.schema.naming import normalize_value
from nucfl.data.tables.header import HEAD_ROWS, Header, HeaderMatch, Line, match_header, widest
from nucfl.data.tables.table import MAX_FILE_BYTES, Table, check_size, collect
from nucfl.errors import InputError, listing

_BLOCK = 2**20
_CELL_BYTES = 150  # the most that calamine takes for a cell, its text aside
_Heads = dict["_Sheet", list[Line]]  # the top rows of each sheet


def read_workbook(file: BinaryIO, path: Path, header: Header, sheet: str | None) -> Table:
    try:
        with ZipFile(file) as archive:
            _check_sizes(archive, path)
            file.seek(0)
            book = CalamineWorkbook.from_filelike(file)
            titles, lengths = _titles(path, book, sheet), _measure_shared_texts(archive)
            sheets = [_Sheet(path, archive, book, title, lengths) for title in titles]
    except InputError:
        raise
    except (*BAD_ARCHIVE, CalamineError, LookupError, SyntaxError) as error:
        problem = "is not an xlsx workbook, or is damaged. Unpack it, or save it as xlsx or CSV."
        raise malformed(path, problem) from error
    heads = {sheet: list(sheet.lines(HEAD_ROWS)) for sheet in sheets}
    lines = [line for head in heads.values() for line in head]
    if not _match_headers(heads, header):
        header = header.guess(lines) or header
    found = _match_headers(heads, header)
    if not found:
        raise header.not_found(path, widest(lines))
    best = max(layout.score[:2] for layout in found.values())
    chosen, *rivals = [sheet for sheet, layout in found.items() if layout.score[:2] == best]
    if rivals:
        names = listing(sheet.title for sheet in (chosen, *rivals))
        problem = f"has the table on several sheets: {names}. Choose one with data.sheet."
        raise malformed(path, problem, "data.sheet")
    chosen.refuse_hidden_blanks(found[chosen].after_line)
    return collect(chosen.lines(), found[chosen], str(path), delimiter=None)


def _match_headers(heads: _Heads, header: Header) -> dict["_Sheet", HeaderMatch]:
    return {sheet: found for sheet, head in heads.items() if (found := match_header(head, header))}


def _check_sizes(archive: ZipFile, path: Path) -> None:
    members = archive.infolist()
    _check_unpacked(sum(member.file_size for member in members), path)
    # calamine aborts the process if it runs out of memory. On opening, it takes in the file, and
    # all its parts but the sheets, at up to four times their size.
    parts = (m for m in members if m.filename.endswith(".xml") and "worksheets/" not in m.filename)
    require_memory(sum(m.compress_size for m in members) + 4 * sum(m.file_size for m in parts))
    for name in archive.namelist():
        if name.endswith(".xml"):
            with archive.open(name) as source:
                # Excel's longest cell is 32,767 characters, so every full block holds a tag.
                while len(block := source.read(_BLOCK)) == _BLOCK:
                    if b"<" not in block:
                        raise malformed(path, "has a cell of over a megabyte. Remove it.")


def _check_unpacked(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise too_large(path, f"{MAX_FILE_BYTES // 2**30} GiB for a table, unpacked")


def _measure_shared_texts(archive: ZipFile) -> list[int]:
    """The length of each text that the workbook holds once, and that calamine copies to cells."""
    lengths = []
    for name in archive.namelist():
        if name.lower() == "xl/sharedstrings.xml":
            with archive.open(name) as source:
                for _, element in Xml.iterparse(source):
                    if element.tag.endswith("}si"):
                        lengths.append(sum(map(len, element.itertext())))
                        element.clear()
    return lengths


def _titles(path: Path, book: CalamineWorkbook, sheet: str | None) -> list[str]:
    if sheet is None or len(book.sheet_names) == 1:
        return [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    wanted = normalize_value(sheet)
    if titles := [title for title in book.sheet_names if normalize_value(title) == wanted]:
        return titles
    problem = f"has no sheet {sheet!r}, only {listing(book.sheet_names)}. Mend data.sheet."
    raise malformed(path, problem, "data.sheet")


class _Sheet:
    def __init__(
        self, path: Path, archive: ZipFile, book: CalamineWorkbook, title: str, lengths: list[int]
    ) -> None:
        self.path, self.title = path, title
        # calamine gives a formula with no result, and an error such as #DIV/0!, as an empty cell.
        self._unsaved: list[str] = []
        self._errors: dict[tuple[int, int], str] = {}
        zeros: dict[int, str] = {}
        results: set[int] = set()
        rows = columns = filled = text = 0
        for cell in _cells(archive, title):
            parts = {part.tag.rpartition("}")[2]: part.text for part in cell}
            row, column = _place(cell.get("r", "A1"))
            rows, columns, filled = max(rows, row), max(columns, column), filled + 1
            if cell.get("t") == "s" and (shared := parts.get("v")):
                text += lengths[int(shared)]
            else:
                text += sum(map(len, cell.itertext()))
            if "f" in parts and not parts.get("v") and cell.get("t", "n") == "n":
                self._unsaved.append(cell.get("r", ""))
            elif cell.get("t") == "e":
                self._errors[row, column] = parts.get("v") or ""
            elif "f" in parts and parts.get("v") == "0":
                zeros.setdefault(column, cell.get("r", ""))
            elif "f" in parts:
                results.add(column)
        # XlsxWriter saves 0 for each formula, and asks the next program to work them all out.
        if re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")):
            self._unsaved += [first for column, first in zeros.items() if column not in results]
        # calamine holds the whole rectangle in memory, and aborts the process if it cannot.
        if rows * columns > 10**7 + 20 * filled:
            problem = f"has stray values as far out as row {rows} and column {columns}."
            raise malformed(path, f"{problem} Remove them from the sheet {title}.", "data.sheet")
        check_size(str(path), filled, 1)
        _check_unpacked(text, path)
        # The texts are held by calamine, and again as Python's.
        self._bytes = _CELL_BYTES * rows * columns + 3 * text
        require_memory(self._bytes)
        self._sheet = book.get_sheet_by_name(title, load_merged_cells=True)

    def lines(self, most: int | None = None) -> Iterator[Line]:
        require_memory(self._bytes)
        rows = self._sheet.to_python(skip_empty_area=False, nrows=most)
        for row, values in enumerate(rows, start=1):
            cells = [self._errors.get((row, n), value) for n, value in enumerate(values, start=1)]
            yield row, [_restore_type(value) for value in cells]

    def refuse_hidden_blanks(self, header_line: int) -> None:
        if self._unsaved:
            problem = f"has a formula with no saved result in cell {self._unsaved[0]}."
            raise malformed(self.path, f"{problem} Open it in a spreadsheet program and save it.")
        for (top, left), (bottom, _) in self._sheet.merged_cell_ranges or ():
            if bottom > top >= header_line:
                problem = f"has merged cells in rows {top + 1} to {bottom + 1}, column {left + 1}."
                raise malformed(self.path, f"{problem} Unmerge them and fill in each row.")


def _restore_type(value: object) -> object:
    """calamine gives whole numbers as floats, and drops a time of midnight. As categories they
    must keep the spelling that stored models know."""
    if type(value) is date:
        return datetime.combine(value, time())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _cells(archive: ZipFile, title: str) -> Iterator[Any]:
    """The XML of each cell of a sheet that holds anything."""
    sheets = Xml.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    links = {v for s in sheets if s.get("name") == title for k, v in s.items() if k.endswith("}id")}
    for link in Xml.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
        if link.get("Id") in links:
            with archive.open(re.sub("^(/?xl/)?", "xl/", link.attrib["Target"])) as source:
                for _, element in Xml.iterparse(source):
                    if element.tag.endswith("}row"):
                        yield from (cell for cell in element if len(cell))
                        element.clear()


def _place(reference: str) -> tuple[int, int]:
    """B7 is row 7, column 2."""
    letters = reference.rstrip("0123456789")
    column = sum((ord(letter) - 64) * 26**power for power, letter in enumerate(letters[::-1]))
    return int(reference[len(letters) :]), column
