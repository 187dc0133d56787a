"""A file in any table format, or a DataFrame, as a Table."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from nucfl.config.data import ReadOptions
from nucfl.data.findings import malformed, too_large
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.header import HEAD_ROWS, Header, HeaderMatch, Line, match_header, widest
from nucfl.data.tables.packages import FORMATS, read_package
from nucfl.data.tables.table import (
    MAX_CELLS,
    MAX_FILE_BYTES,
    SOUND_FORMATS,
    Table,
    check_size,
    collect,
    decode_table_text,
)
from nucfl.data.tables.workbooks import read_workbook

_PACKED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
# These formats are known by their first bytes only so that the error can name them.
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an old Excel workbook or one with a password",
    rb"(?s).{8}ENCRYPTED": "an SPSS file with a password",
    rb"\*\*COMPRESSED\*\* ": "a SAS file of PROC CPORT",
    rb"\0{12}\xc2\xea\x81\x63": "a SAS catalog of labels, with no data",
    rb"RD[ABX][1-3]\r?\n[ABX]\r?\n": "an R workspace (.RData or .rda)",
    rb"[BX]\n(\0{3}[\2\3]|[\2\3]\0{3})|A\r?\n[23](\r?\n\d{6}){2}": "an R object (.rds)",
    rb"ARROW1": "a Feather file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF-": "a PDF",
    rb"\x28\xb5\x2f\xfd": "packed with zstd",
    rb'\[?\{"|[\[{]\n ': "a JSON file",
}
_BLOCK = 2**18


def open_table(
    path: Path, header: Header, options: ReadOptions, schema: Schema | None = None
) -> Table:
    """The format is told from the content, since names such as .data and .txt say nothing."""
    if not path.is_file():
        raise malformed(path, "is not a regular file. Give the path of a saved table.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise too_large(path, f"{MAX_FILE_BYTES // 2**30} GiB for a table")
    with path.open("rb") as file:
        start = file.read(8)
    unpack = next((opener for magic, opener in _PACKED.items() if start.startswith(magic)), None)
    if unpack:
        size = _measure_unpacked(path, unpack)
    with (unpack or open)(path, "rb") as file:
        start = file.read(512)
        file.seek(0)
        for magic, kind in _FOREIGN.items():
            if re.match(magic, start):
                raise malformed(path, f"is {kind}, which nucfl does not read. Save it as CSV.")
        if form := next((form for form in FORMATS if re.match(form.start, start)), None):
            return read_package(file.read(), path, form, options, schema)
        is_parquet = start.startswith(b"PAR1") or path.suffix.lower() == ".parquet"
        if not is_parquet and not start.startswith(b"PK\x03\x04"):
            if size > MAX_CELLS:  # each cell takes a byte at the least
                _count_cells(file, path)
            return _read_delimited(file.read(), str(path), header, options.encoding)
        # These are read out of order, for which a packed file would be unpacked many times.
        whole = io.BytesIO(file.read()) if unpack else file
        if is_parquet:
            return _read_parquet(whole, path)
        return read_workbook(whole, path, header, options.sheet)


def _measure_unpacked(path: Path, unpack: Callable[..., Any]) -> int:
    """A first pass that keeps nothing, since a small file can unpack to more than memory holds."""
    size = 0
    try:
        with unpack(path) as stream:
            while block := stream.read(_BLOCK):
                if (size := size + len(block)) > MAX_FILE_BYTES:
                    raise too_large(path, f"{MAX_FILE_BYTES // 2**30} GiB for a table, unpacked")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise malformed(path, "is packed, but damaged or cut short. Fetch it again.") from error
    return size


def _count_cells(file: BinaryIO, path: Path) -> None:
    """Refuse too many cells by their separators, before any is built."""
    cells = 0
    while block := file.read(_BLOCK):
        counts = np.bincount(np.frombuffer(block, np.uint8), minlength=256)
        between = int(counts[list(b",;\t|")].max())
        cells += between + int(counts[ord("\n")]) if between else len(block.split())
        check_size(str(path), cells, 1)
    file.seek(0)


def from_frame(frame: pd.DataFrame, origin: str) -> Table:
    check_size(origin, *frame.shape)
    return Table.of(origin, frame.items(), len(frame))


def _read_parquet(source: BinaryIO, path: Path) -> Table:
    try:
        with parquet.ParquetFile(source) as file:
            rows, schema = file.metadata.num_rows, file.schema_arrow
            check_size(str(path), rows, len(schema))
            # pandas stores a frame's unnamed index as a column.
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            # With little memory, Arrow aborts the process if it cannot start a thread.
            columns = ((name, _series(file.read([name], use_threads=False)[0])) for name in names)
            return Table.of(str(path), columns, rows)
    except MemoryError:  # Arrow's own is also an ArrowException, but the file may be sound
        raise
    except (pa.ArrowException, UnicodeError, OverflowError) as error:
        raise malformed(path, "is not a Parquet file, or is damaged. Save it again.") from error


def _series(values: Any) -> pd.Series:
    values.validate(full=True)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_float32(values.type):
        return values.to_pandas()  # as text, NumPy's 0.1 is 0.1 and Arrow's is 0.10000000149
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.to_pandas(types_mapper=pd.ArrowDtype)
    if values.type in (pa.string(), pa.large_string(), pa.bool_()) or (
        # Arrow would write a duration as a count of its own unit, which differs among files.
        pa.types.is_temporal(values.type) and not pa.types.is_duration(values.type)
    ):
        return pd.Series(values.cast(pa.large_string()), dtype="str")
    return pd.Series(values.to_pylist(), dtype=object)


def _read_delimited(content: bytes, origin: str, header: Header, encoding: str | None) -> Table:
    """CSV, TSV and their relatives."""
    decoded = decode_table_text(content, origin, encoding)
    text = str(decoded)
    if (nul := text.find("\0")) >= 0:
        row = text.count("\n", 0, nul) + 1
        causes = "so it is damaged, is not text, or is UTF-16 with no byte-order mark"
        problem = f"has a NUL character in row {row}, {causes}."
        raise malformed(origin, f"{problem} Save it as {SOUND_FORMATS}.")
    if not re.search(r"\S", text):
        raise malformed(origin, "is empty.")
    if re.match(r"(?:\s|%.*\n)*+@relation\b", text[: 2**16], re.IGNORECASE):
        raise malformed(origin, "is an ARFF file, which nucfl does not read. Save it as CSV.")
    delimiter, layout = _find_delimiter(text, header, origin)
    table = collect(_split(text, delimiter, origin, prose=header.prose), layout, origin, delimiter)
    return replace(table, encoding=decoded.encoding)


def _find_delimiter(text: str, header: Header, origin: str) -> tuple[str, HeaderMatch]:
    """The delimiter is the one that shows the header. csv.Sniffer is misled by titles above it."""
    heads: list[list[Line]] = []
    found: dict[str, HeaderMatch] = {}
    for delimiter in ",;\t| ":
        # Spaces would split any title too, so they are tried only where nothing else separates.
        if delimiter == " " and len(widest([*chain(*heads)])) > 1:
            break
        heads.append(list(islice(_split(text, delimiter, origin, checked=False), HEAD_ROWS)))
        if layout := match_header(heads[-1], header):
            found[delimiter] = layout
    if not found and (guess := next(filter(None, map(header.guess, heads)), None)):
        return _find_delimiter(text, guess, origin)
    if not found:
        raise header.not_found(origin, widest([*chain(*heads)]))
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
