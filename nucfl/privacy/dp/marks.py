"""Knowing a site's data again, after it was copied, edited, saved anew or read in another way.

The marks are keyed hashes of what the file holds, before any setting picks or changes a value. Each
also covers how often its row or value occurs. Two sites with other patients may well hold some
equal rows, but at most 1/e of them equally often, since a Poisson count has no likelier value.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.arrays import NamedArrays, read_arrays
from nucfl.data.cache import hash_key
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.folders import ImageFolder, read_images
from nucfl.data.reading import open_source
from nucfl.data.schema.naming import MISSING, is_number, normalize_value
from nucfl.data.storage import Rows, chunks
from nucfl.data.tables.header import training_header

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells, Table

Hashes = NDArray[np.uint64]

# The smallest hashes are a sample that any two copies agree on.
_MOST_ROWS, _VALUES_PER_COLUMN = 1 << 16, 32
# Serial numbers are alike at every site, so it takes several columns to know a table by.
_FEWEST_COLUMNS = 4


@dataclass(frozen=True)
class Marks:
    rows: Hashes
    values: Hashes  # of each column that has many, for an extract with other columns
    chance: float  # that two different people's rows are equal, a serial number aside

    def are_alike(self, other: Self) -> bool:
        """Whether the two share more than chance explains, and so some of their people."""
        fewest, most = sorted([len(self.rows), len(other.rows)])
        chance = min(self.chance, other.chance)
        most_of_them = min(fewest, fewest * (1 + chance) / 2 + math.sqrt(fewest))
        needed = min(most_of_them, 10 * (1 + chance * fewest * most))
        if fewest and _count_shared(self.rows, other.rows) >= needed:
            return True
        fewest = min(len(self.values), len(other.values))
        has_enough = fewest >= _FEWEST_COLUMNS * _VALUES_PER_COLUMN
        return has_enough and _count_shared(self.values, other.values) >= 0.75 * fewest

    def to_bytes(self) -> bytes:
        return save({"rows": self.rows, "values": self.values, "chance": np.array([self.chance])})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = load(content)
        return cls(arrays["rows"], arrays["values"], float(arrays["chance"][0]))


def read_marks(path: Path, options: ReadOptions, key: bytes) -> Marks:
    """`options` only say where the rows are. Ledgers hold these hashes, so they must not change."""
    with open_source(path, training_header(options), options) as source:
        if isinstance(source, NamedArrays):
            x = read_arrays(source, "train", ReadOptions()).x
            return _mark([_hash_rows(x, key)])
        if isinstance(source, ImageFolder):
            paths = np.asarray(read_images(source, "train", ReadOptions(confirm=[PIXELS])).x)
        elif images := options.image and source.find(options.image):
            from nucfl.data.tables.values import read_paths

            # Their names may be alike at every site.
            paths, _ = read_paths(source, images, options)
        else:
            return _mark_table(source, key)
    contents = ImageFiles(paths, str(path)).identify().keys
    assert contents is not None
    return _mark([_hash_rows(contents, key)])


def _mark_table(table: "Table", key: bytes) -> Marks:
    # pandas and R write a column of row numbers with no name.
    stored = table.coded or table.columns
    named = [c for c in stored if c.name and not c.name.startswith("unnamed: ")]
    columns = [_hash_cells(cells, key) for cells in named]
    salted = (own + _hash(key, c.name.encode()) for c, own in zip(named, columns, strict=True))
    values = [_sample(own, _VALUES_PER_COLUMN) for own in salted]
    return _mark(columns, *(own for own in values if len(own) == _VALUES_PER_COLUMN))


def _mark(columns: list[Hashes], *values: Hashes) -> Marks:
    rows = np.asarray(np.sum(columns, 0, np.uint64))  # in any order of the columns
    # The most varied of several columns may be a serial number, which tells no two sites apart.
    rest = rows - max(columns, key=lambda own: len(np.unique(own))) if columns[1:] else rows
    counts = np.unique_counts(rest).counts
    chance = (float((counts * (counts - 1)).sum()) + 2) / (len(rows) * (len(rows) - 1) + 2)
    none = np.empty(0, np.uint64)
    return Marks(_sample(rows, _MOST_ROWS), np.concatenate([none, *values]), chance)


def _sample(hashes: Hashes, most: int) -> Hashes:
    """The smallest distinct ones, each with its count added."""
    distinct, counts = np.unique_counts(hashes)
    order = np.argsort(distinct)[:most]
    return np.asarray(distinct[order] + counts[order].astype(np.uint64), np.uint64)


def _hash_cells(cells: "Cells", key: bytes) -> Hashes:
    hashes = [_hash(key, _spell(text).encode()) for text in cells.spellings.tolist()]
    return np.array(hashes, np.uint64)[cells.index]


def _spell(text: str) -> str:
    """The same for a value, whichever program saved it."""
    if is_number(number := text.replace(",", ".")):
        # A whole number may be an identifier. Any other may have lost digits.
        return normalize_value(number) if float(number).is_integer() else f"{float(number):.5g}"
    text = normalize_value(text)
    return "" if text in MISSING else text


def _hash_rows(x: Rows, key: bytes) -> Hashes:
    rows = (row for chunk in chunks(x) for row in chunk)
    return np.array([_hash(key, row.astype("<f4").tobytes()) for row in rows], np.uint64)


def _hash(key: bytes, content: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(hash_key(key + content)[:8], "little"))


def _count_shared(first: Hashes, second: Hashes) -> int:
    return len(np.intersect1d(first, second))
