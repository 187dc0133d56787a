"""CSV, TSV and their relatives."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name

from nucfl.data.findings import malformed
from nucfl.data.tables.header import HEAD_ROWS, Header, HeaderMatch, Line, match_header, widest
from nucfl.data.tables.table import Table, collect

_NOT_TEXT = "Save it as CSV in UTF-8, as xlsx or as Parquet, without a password."

log = logging.getLogger("nucfl")


def read_delimited(content: bytes, origin: str, header: Header, encoding: str | None) -> Table:
    text = _decode(content, origin, encoding)
    if (nul := text.find("\0")) >= 0:
        row = text.count("\n", 0, nul) + 1
        raise malformed(origin, f"has a NUL character in row {row}. {_NOT_TEXT}")
    if not re.search(r"\S", text):
        raise malformed(origin, "is empty.")
    if re.match(r"(?:\s|%.*\n)*+@relation\b", text[: 2**16], re.IGNORECASE):
        raise malformed(origin, "is an ARFF file, which nucfl does not read. Save it as CSV.")
    delimiter, layout = _find_delimiter(text, header, origin)
    return collect(_split(text, delimiter, origin, prose=header.prose), layout, origin, delimiter)


def _decode(content: bytes, origin: str, encoding: str | None) -> str:
    legacy = encoding or "cp1252"
    # In order of preference. Cells are not prose, so the library's ranking would misread some.
    allowed = ["utf_8", "utf_16", "utf_32", iana_name(legacy, False), "utf_16_le", "utf_16_be"]
    matches = from_bytes(content, threshold=1, cp_isolation=allowed, preemptive_behaviour=False)
    if not matches:
        problem = f"is not Unicode or {legacy} text. Set data.encoding if it is other text."
        raise malformed(origin, f"{problem} {_NOT_TEXT}", "data.encoding")
    match = min(matches, key=lambda match: allowed.index(match.encoding))
    if match.encoding == "cp1252" and not encoding:
        # Nearly any bytes pass as Windows-1252, which would garble the rows that are UTF-8.
        if not content.decode(errors="ignore").isascii():
            problem = "is only partly UTF-8 text. Save it as UTF-8, or set data.encoding."
            raise malformed(origin, problem, "data.encoding")
        log.info(f"{origin} is not UTF-8, so it is read as Windows-1252. See data.encoding.")
    return str(match)


def _find_delimiter(text: str, header: Header, origin: str) -> tuple[str, HeaderMatch]:
    heads: list[Line] = []
    found: dict[str, HeaderMatch] = {}
    guess = None
    for delimiter in ",;\t| ":
        # Any title falls apart at its spaces, so they separate only where nothing else does.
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
