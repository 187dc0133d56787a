"""Rows behind one interface, whether they are in memory or are read when they are needed.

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

# Rows up to this size are simply kept in memory.
RESIDENT_BYTES = 32 * 2**20
_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True, eq=False)
class LazyRows:
    """`read` gives the rows at any indices of their source. It must pickle, to reach a worker."""

    read: Callable[[Indices], NDArray[Any]]
    indices: Indices
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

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
    return np.asarray(rows) if is_small(rows.nbytes) else rows


def transform(rows: Rows, function: Callable[[NDArray[Any]], NDArray[Any]]) -> Rows:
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
    return LazyRows(partial(_read_parts, parts), indices, parts[0].shape[1:], parts[0].dtype)


def _read_transformed(
    read: Callable[[Indices], NDArray[Any]],
    function: Callable[[NDArray[Any]], NDArray[Any]],
    indices: Indices,
) -> NDArray[Any]:
    return function(read(indices))


def _read_parts(parts: Sequence[Rows], indices: Indices) -> NDArray[Any]:
    rows = np.empty((len(indices), *parts[0].shape[1:]), parts[0].dtype)
    start = 0
    for part in parts:
        inside = (indices >= start) & (indices < start + len(part))
        rows[inside] = np.asarray(part[indices[inside] - start])
        start += len(part)
    return rows
