"""Where rows are kept: in memory, or on the disk to be read when they are needed.

Both kinds have `len`, `shape` and `dtype`. Indexing selects rows, and `np.asarray` reads them.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Indices = NDArray[np.int64]
Read = Callable[[Indices], NDArray[Any]]
RowFunction = Callable[[NDArray[Any]], NDArray[Any]]

# Rows up to this size are simply kept in memory.
RESIDENT_BYTES = 32 * 2**20
_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True, eq=False)
class LazyRows:
    """`read` gives the rows at any indices of their source. It must pickle, to reach a worker."""

    read: Read
    indices: Indices
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # With this, a row may be longer than `row_shape`. Rows that are read together are then filled
    # up with it to the longest.
    padding: int | None = None

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return replace(self, indices=self.indices[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        rows = self.read(self.indices) if len(self) else np.empty(self.shape, self.dtype)
        return np.asarray(rows, dtype)


Rows = NDArray[Any] | LazyRows


def chunks(rows: Rows, size: int | None = None) -> Iterator[NDArray[Any]]:
    """The rows in order, `size` at a time, or else a few megabytes at a time."""
    size = size or max(1, _CHUNK_BYTES // (math.prod(rows.shape[1:]) * rows.dtype.itemsize))
    for start in range(0, len(rows), size):
        yield np.asarray(rows[start : start + size])


def is_small(nbytes: int) -> bool:
    return nbytes <= RESIDENT_BYTES


def load_if_small(rows: Rows) -> Rows:
    return load(rows) if is_small(rows.nbytes) else rows


def load(rows: Rows) -> Rows:
    """The rows in memory. Those of unequal lengths are made from memory, and stay as they are."""
    return rows if _padding(rows) is not None else np.asarray(rows)


def _padding(rows: Rows) -> int | None:
    return rows.padding if isinstance(rows, LazyRows) else None


def transform(rows: Rows, function: RowFunction) -> Rows:
    """Apply a function that treats each row alone: now, or whenever lazy rows are read."""
    if not isinstance(rows, LazyRows):
        return function(rows)
    empty = function(np.asarray(rows[:0]))
    read = partial(_read_transformed, rows.read, function)
    return LazyRows(read, rows.indices, empty.shape[1:], empty.dtype)


def spool(parts: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: DTypeLike) -> Rows:
    """Keep chunks that are slow to compute: if they are many, in a nameless temporary file."""
    if is_small(math.prod(shape) * np.dtype(dtype).itemsize):
        rows, start = np.empty(shape, dtype), 0
        for part in parts:  # Each is copied at once, since keeping them fragments the heap.
            rows[start : start + len(part)] = part
            start += len(part)
        return rows
    with tempfile.TemporaryFile() as file:
        for part in parts:
            file.write(part.astype(dtype).tobytes())
        file.flush()
        stored = np.memmap(file, dtype, "r", shape=shape)
    return LazyRows(stored.__getitem__, np.arange(shape[0]), shape[1:], stored.dtype)


def concatenate(parts: Sequence[Rows]) -> Rows:
    if not any(isinstance(part, LazyRows) for part in parts):
        return np.concatenate(parts)
    indices = np.arange(sum(len(part) for part in parts))
    read, first = partial(_read_parts, parts), parts[0]
    return LazyRows(read, indices, first.shape[1:], first.dtype, _padding(first))


def _read_transformed(read: Read, function: RowFunction, indices: Indices) -> NDArray[Any]:
    return function(read(indices))


def _read_parts(parts: Sequence[Rows], indices: Indices) -> NDArray[Any]:
    found, start = [], 0
    for part in parts:
        inside = (indices >= start) & (indices < start + len(part))
        found.append((inside, np.asarray(part[indices[inside] - start])))
        start += len(part)
    shape = max(own.shape[1:] for _, own in found)
    rows = np.full((len(indices), *shape), _padding(parts[0]) or 0, parts[0].dtype)
    for inside, own in found:
        (rows if own.shape[1:] == shape else rows[:, : own.shape[1]])[inside] = own
    return rows
