"""A file in any table format, or a DataFrame, as a Table."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from nucfl.config.data import Reading
from nucfl.data.fitting import misfit
from nucfl.data.tables.delimited import read_delimited
from nucfl.data.tables.layout import Wanted
from nucfl.data.tables.numbers import DOUBTFUL, cell_text
from nucfl.data.tables.table import MAX_FILE_BYTES, Cells, Table, check_size


def open_table(path: Path, wanted: Wanted, reading: Reading) -> Table:
    """The format is told from the content, since names such as .data and .txt say nothing."""
    if not path.is_file():
        raise misfit(str(path), "is not a regular file. Give the path of a saved table.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise misfit(str(path), f"is over {MAX_FILE_BYTES // 2**30} GiB, the limit for a table.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    if magic == b"PK\x03\x04":
        from nucfl.data.tables.workbooks import read_workbook

        return read_workbook(path, wanted, reading.sheet)
    return read_delimited(path, wanted, reading.encoding)


def from_frame(frame: pd.DataFrame, origin: str) -> Table:
    check_size(origin, *frame.shape)
    columns = []
    for heading, values in frame.items():
        if values.dtype.kind in "iuf":
            texts = _as_text(pa.array(values, from_pandas=True))
        else:
            texts = values.astype(object).map(cell_text, na_action="ignore").astype("str")
        columns.append(Cells.of(str(heading), texts))
    return Table(origin, columns, np.arange(1, len(frame) + 1))


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows, schema = file.metadata.num_rows, file.schema_arrow
            check_size(str(path), rows, len(schema))
            # pandas stores a frame's unnamed index as a column.
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            columns = [Cells.of(name, _as_text(file.read([name]).column(0))) for name in names]
    except (pa.ArrowException, UnicodeError) as error:
        raise misfit(str(path), "is not a Parquet file, or is damaged. Save it again.") from error
    return Table(str(path), columns, np.arange(1, rows + 1))


def _as_text(values: Any) -> pd.Series:
    values.validate(full=True)
    if pa.types.is_nested(values.type) or "binary" in str(values.type):
        return (
            pd.Series(values.to_pylist(), dtype=object).map(repr, na_action="ignore").astype("str")
        )
    texts = pd.Series(values.cast(pa.large_string()), dtype="str")
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        # cell_text, for a whole column at once.
        return texts.mask(texts.str.fullmatch(DOUBTFUL), texts + "0")
    return texts
