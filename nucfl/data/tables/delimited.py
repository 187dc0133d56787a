"""CSV, TSV and their relatives: the encoding, the separator, and the rows."""

import codecs
import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from nucfl.data.fitting import misfit
from nucfl.data.tables.layout import HEAD_ROWS, Layout, Record, Wanted, collect, find_layout, widest
from nucfl.data.tables.table import Table, check_size
from nucfl.errors import shareable

_DELIMITERS = ",;\t|"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_HEAD_CHARACTERS = 2**23
_NOT_A_TABLE = (
    "is not a table that nucfl reads. Save it as CSV, TSV, xlsx or Parquet, unpacked and "
    "without a password."
)

log = logging.getLogger("nucfl")


def read_delimited(path: Path, wanted: Wanted, fallback_encoding: str | None) -> Table:
    encoding = _encoding(path, fallback_encoding)
    try:
        with path.open(encoding=encoding, newline="") as file:
            head = file.read(_HEAD_CHARACTERS)
            lines = [
                m[0] for m in islice(re.finditer(r"[^\r\n]*(\r\n?|\n|$)", head), 2 * HEAD_ROWS)
            ]
            delimiter, layout = _dialect(lines, wanted, str(path))
            rows = path.stat().st_size * max(head.count("\n"), head.count("\r"))
            # Halved, because it is an estimate; the rows are counted as they are read.
            check_size(str(path), rows // len(head.encode(encoding)) // 2, len(layout.headings))
            file.seek(0)
            return collect(_records(file, delimiter, str(path)), layout, str(path), delimiter)
    except UnicodeError as error:
        raise misfit(
            str(path), f"is not {encoding} text throughout. Save it as UTF-8, or set data.encoding."
        ) from error


def _encoding(path: Path, fallback: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(2**16)
        for mark, name in _MARKS.items():
            if start.startswith(mark):
                return name
        for name, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
            if 2 * high_bytes.count(0) > len(high_bytes) and start.count(0) <= 0.55 * len(start):
                return name
        if (nul := start.find(0)) >= 0:
            row = start.count(b"\n", 0, nul) + 1
            stray = f"has a NUL character in row {row}, so it is damaged or is not text. Mend it."
            raise misfit(str(path), stray if row > 1 else _NOT_A_TABLE)
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        broken = accented = 0
        while block := file.read(2**22):
            text = decoder.decode(block)
            if not text.isascii():
                own = text.count("\ufffd") - block.count("\ufffd".encode())
                broken += own
                accented += len(text) - len(text.encode("ascii", "ignore")) - own
        broken += len(decoder.decode(b"", final=True))
    if not broken:
        return "utf-8"
    if fallback:
        try:
            "".encode(fallback)
        except LookupError as error:
            raise shareable(
                f"data.encoding: there is no encoding {fallback!r}. Examples: cp1250, shift_jis."
            ) from error
        return fallback
    if accented:
        raise misfit(
            str(path), "is only partly UTF-8 text. Save it as UTF-8, or set data.encoding."
        )
    log.info(f"{path} is not UTF-8, so it is read as Windows-1252. data.encoding names another.")
    return "cp1252"


def _dialect(lines: list[str], wanted: Wanted, origin: str) -> tuple[str, Layout]:
    if not "".join(lines).strip():
        raise misfit(origin, "is empty.")
    heads: list[Record] = []
    found: dict[str, Layout] = {}
    for delimiter in _DELIMITERS + " ":
        # Any title falls apart at its spaces, so they separate only where nothing else does.
        if delimiter == " " and any(len(layout.headings) > 1 for layout in found.values()):
            break
        head = list(islice(_records(lines, delimiter, origin, checked=False), HEAD_ROWS))
        if delimiter != " " or len(widest(heads)) < 2:
            heads += head
            if layout := find_layout(head, wanted):
                found[delimiter] = layout
    if not found:
        raise wanted.not_found(origin, widest(heads))
    return max(found.items(), key=lambda item: item[1].score)


def _records(
    lines: Iterable[str], delimiter: str, origin: str, checked: bool = True
) -> Iterator[Record]:
    if delimiter == " ":
        lines = (line.strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if checked and reader.line_num > line and _swallowed_rows(cells, delimiter):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if checked:
            raise misfit(
                origin,
                f"has a quotation mark in row {line} that is never closed, or a value of over "
                f"{csv.field_size_limit():,} characters. Mend that row.",
            ) from error


def _swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a quoted value's further lines all look like rows of the table."""
    least = max(1, len(cells) - 1)
    for cell in cells:
        further = [line for line in cell.splitlines()[1:] if line.strip()]
        whole = further if len(further) < 2 else further[:-1]
        if whole and all(line.count(delimiter) >= least for line in whole):
            return True
    return False
