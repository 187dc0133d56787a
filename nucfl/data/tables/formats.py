"""A file in any table format, or a DataFrame, as a Table."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from nucfl.config.data import Reading
from nucfl.data.faults import malformed, too_large
from nucfl.data.tables.delimited import read_delimited
from nucfl.data.tables.header import Header
from nucfl.data.tables.table import MAX_FILE_BYTES, Table, check_size
from nucfl.data.tables.workbooks import read_workbook


def open_table(path: Path, header: Header, reading: Reading) -> Table:
    """The format is told from the content, since names such as .data and .txt say nothing."""
    if not path.is_file():
        raise malformed(path, "is not a regular file. Give the path of a saved table.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large(path, f"{MAX_FILE_BYTES // 2**30} GiB for a table")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    if magic == b"PK\x03\x04":
        return read_workbook(path, header, reading.sheet)
    return read_delimited(path.read_bytes(), str(path), header, reading.encoding)


def from_frame(frame: pd.DataFrame, origin: str) -> Table:
    check_size(origin, *frame.shape)
    return Table.of(origin, frame.items(), len(frame))


def _read_parquet(path: Path) -> Table:
    try:
        with parquet.ParquetFile(path) as file:
            rows, schema = file.metadata.num_rows, file.schema_arrow
            check_size(str(path), rows, len(schema))
            # pandas stores a frame's unnamed index as a column.
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            return Table.of(str(path), ((n, _series(file.read([n])[0])) for n in names), rows)
    except (pa.ArrowException, UnicodeError) as error:
        raise malformed(path, "is not a Parquet file, or is damaged. Save it again.") from error


def _series(values: Any) -> pd.Series:
    values.validate(full=True)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values.to_pandas(types_mapper=pd.ArrowDtype)
    if values.type in (pa.string(), pa.large_string(), pa.bool_()):
        return pd.Series(values.cast(pa.large_string()), dtype="str")
    return pd.Series(values.to_pylist(), dtype=object)
