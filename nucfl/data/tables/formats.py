"""A file in any table format, or a DataFrame, as a Table."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from nucfl.config.data import ReadOptions
from nucfl.data.findings import malformed, too_large
from nucfl.data.tables.delimited import read_delimited
from nucfl.data.tables.header import Header
from nucfl.data.tables.table import MAX_FILE_BYTES, Table, check_size
from nucfl.data.tables.workbooks import read_workbook

_PACKED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
# These formats are known by their first bytes only so that the error can name them.
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old Excel workbook or one with a password",
    b"$FL2": "an SPSS file",
    b"<stata_dta>": "a Stata file",
    b"HEADER RECORD*": "a SAS transport file",
    b"ARROW1": "a Feather file",
    b"SQLite format": "an SQLite database",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    **dict.fromkeys((b'{"', b'[{"', b"[\n ", b"{\n "), "a JSON file"),
}


def open_table(path: Path, header: Header, options: ReadOptions) -> Table:
    """The format is told from the content, since names such as .data and .txt say nothing."""
    if not path.is_file():
        raise malformed(path, "is not a regular file. Give the path of a saved table.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large(path, f"{MAX_FILE_BYTES // 2**30} GiB for a table")
    with path.open("rb") as file:
        return _read_content(_unpack(file, path), path, header, options)


def _unpack(file: BinaryIO, path: Path) -> BinaryIO:
    start = file.read(8)
    file.seek(0)
    unpack = next((opener for magic, opener in _PACKED.items() if start.startswith(magic)), None)
    if unpack is None:
        return file
    content = io.BytesIO()
    try:
        with unpack(file) as stream:
            while block := stream.read(2**22):
                if content.write(block) and content.tell() > MAX_FILE_BYTES:
                    raise too_large(path, f"{MAX_FILE_BYTES // 2**30} GiB for a table, unpacked")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise malformed(path, "is packed, but damaged or cut short. Fetch it again.") from error
    content.seek(0)
    return content


def _read_content(file: BinaryIO, path: Path, header: Header, options: ReadOptions) -> Table:
    start = file.read(20)
    file.seek(0)
    for magic, kind in _FOREIGN.items():
        if start.startswith(magic):
            raise malformed(path, f"is {kind}, which nucfl does not read. Save it as CSV.")
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _read_parquet(file, path)
    if start.startswith(b"PK\x03\x04"):
        return read_workbook(file, path, header, options.sheet)
    return read_delimited(file.read(), str(path), header, options.encoding)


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
            return Table.of(str(path), ((n, _series(file.read([n])[0])) for n in names), rows)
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
