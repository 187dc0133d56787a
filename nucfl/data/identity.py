"""Knowing a row, and whose it is, from the file alone, whatever settings it is read with."""

import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from nucfl.data.storage import Rows, chunks

if TYPE_CHECKING:
    from nucfl.data.tables.pool import Pool
    from nucfl.data.tables.table import Table

_NUMBER = r"-?[0-9]{1,40}(\.[0-9]{0,40})?(e[-+]?[0-9]{1,2})?"
_HEAD_BYTES = 2**16


@dataclass(frozen=True, eq=False)
class Checksums:
    """A checksum of each cell as the file holds it. They stay in a real site's memory."""

    cells: NDArray[np.uint32]  # rows by columns. An image or a row of an array is one cell
    # The columns' names as they were read, each with its own: its heading, or else its position.
    names: dict[str, str]
    # The file's name for each column that its mapping renamed, and that mapping as JSON.
    renamed: dict[str, str] = field(default_factory=dict)
    mapping: str = ""

    def own_name(self, name: str) -> str | None:
        """That of the study's column `name`, if the file has it."""
        return self.names.get(self.renamed.get(name, name))

    def __getitem__(self, rows: NDArray[np.int64]) -> Self:
        return replace(self, cells=self.cells[rows])

    @classmethod
    def of_table(cls, table: "Table") -> Self:
        named = {cells.name: cells for cells in table.coded or table.columns if cells.name}
        has_header = table.rows_above is not None
        names = {name: name if has_header else str(c.position) for name, c in named.items()}
        sums = [cells.each(_check_values)[cells.index] for cells in named.values()]
        return cls(np.column_stack(sums), names)

    @classmethod
    def of_rows(cls, x: Rows) -> Self:
        """`x` holds numbers, or the paths of image files."""
        check = _check_file if x.dtype == object else lambda row: zlib.crc32(row.tobytes())
        sums = [check(row) for chunk in chunks(x) for row in chunk]
        return cls(np.array(sums, np.uint32)[:, None], {"": ""})


def _check_values(pool: "Pool") -> NDArray[np.uint32]:
    """Saving a table anew, or reading it in another encoding, leaves these as they were."""
    import pyarrow as pa

    texts = pool.spellings.str.lower().str.replace(",", ".")
    is_number = np.array(texts.str.fullmatch(_NUMBER), dtype=bool)
    sums = np.empty(len(texts), np.uint32)
    if is_number.any():
        bits = np.array(pa.array(texts[is_number]).cast(pa.float64())).view(np.uint64)
        sums[is_number] = scramble(bits) >> np.uint64(32)
    words = texts[~is_number].str.replace(r"[^ -~]+", "?", regex=True)
    sums[~is_number] = [zlib.crc32(word.encode()) for word in words.tolist()]
    return sums


def _check_file(path: str) -> int:
    with Path(path).open("rb") as file:
        return zlib.crc32(file.read(_HEAD_BYTES), Path(path).stat().st_size % 2**32)


def scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's mixing step (Steele et al. 2014). Stored records rest on its exact values."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
