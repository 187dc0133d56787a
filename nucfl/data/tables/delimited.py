"""CSV, TSV and their relatives."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nucfl.config.values import decode_text
from nucfl.data.findings import malformed
from nucfl.data.tables.header import HEAD_ROWS, Header, HeaderMatch, Line, match_header, widest
from nucfl.data.tables.table import Table, collect

_FORMATS = "CSV in UTF-8, as xlsx or as Parquet, without a password"


def read_delimited(content: bytes, origin: str, header: Header, encoding: str | None) -> Table:
    legacy = encoding or "cp1252"  # what Excel saves as CSV on a Western Windows
    if (decoded := decode_text(content, legacy)) is None:
        problem = f"is neither Unicode nor {legacy} text. Name its encoding in data.encoding."
        raise malformed(origin, f"{problem} Or save it as {_FORMATS}.", "data.encoding")
    text = str(decoded)
    if (nul := text.find("\0")) >= 0:
        row = text.count("\n", 0, nul) + 1
        causes = "so it is damaged, is not text, or is UTF-16 with no byte-order mark"
        problem = f"has a NUL character in row {row}, {causes}."
        raise malformed(origin, f"{problem} Save it as {_FORMATS}.")
    if not re.search(r"\S", text):
        raise malformed(origin, "is empty.")
    if re.match(r"(?:\s|%.*\n)*+@relation\b", text[: 2**16], re.IGNORECASE):
        raise malformed(origin, "is an ARFF file, which nucfl does not read. Save it as CSV.")
    delimiter, layout = _find_delimiter(text, header, origin)
    table = collect(_split(text, delimiter, origin, prose=header.prose), layout, origin, delimiter)
    return replace(table, encoding=decoded.encoding)


def _find_delimiter(text: str, header: Header, origin: str) -> tuple[str, HeaderMatch]:
    """The delimiter is the one that shows the header. csv.Sniffer is misled by titles above it."""
    heads: list[Line] = []
    found: dict[str, HeaderMatch] = {}
    guess = None
    for delimiter in ",;\t| ":
        # Spaces would split any title too, so they are tried only where nothing else separates.
        if delimiter == " " and len(widest(heads)) > 1:
            break
        head = list(islice(_split(text, delimiter, origin, checked=False), HEAD_ROWS))
        heads += head
        guess = guess or header.guess(head)
        if layout := match_header(head, header):
            found[delimiter] = layout
    if not found and guess:
        return _find_delimiter(text, guess, origin)
    if not found:
        raise header.not_found(origin, widest(heads))
    return max(found.items(), key=lambda item: item[1].score)


def _split(
    text: str, delimiter: str, origin: str, checked: bool = True, prose: bool = False
) -> Iterator[Line]:
    lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n|$)", text))
    if delimiter == " ":
        lines = (line.strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=prose)
    line = 1
    try:
        for cells in reader:
            spans_lines = reader.line_num > line and not prose
            if checked and spans_lines and _has_swallowed_rows(cells, delimiter):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if checked:
            raise malformed(
                origin,
                f"has a quotation mark in row {line} that is never closed, or a value of over "
                f"{csv.field_size_limit():,} characters. Mend that row.",
            ) from error


def _has_swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a quoted value's further lines all look like rows of the table."""
    least = max(1, len(cells) - 1)
    for cell in cells:
        further = [line for line in cell.splitlines()[1:] if line.strip()]
        whole = further if len(further) < 2 else further[:-1]
        if whole and all(line.count(delimiter) >= least for line in whole):
            return True
    return False
