"""The cache on disk of what is slow to make for each row, by a hash of the row's content."""

import hashlib
import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nucfl.data.storage import Indices, LazyRows
from nucfl.errors import Fault, InputError
from nucfl.runtime.progress import progress_bar

log = logging.getLogger("nucfl")

# Raise this when a cache's table changes, or when an input would now give another value.
FORMAT = 1
KEY_BYTES = 16
_LOCK_SECONDS = 600
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# A cache that has no file keeps this much in memory, and computes the rest whenever it is read.
_UNWRITTEN_BYTES = 256 * 2**20
_writes_cache = ContextVar("writes_cache", default=True)

Keys = NDArray[np.uint8]  # KEY_BYTES for each row


class CacheError(InputError):
    """The cache's folder cannot be used."""


def hash_key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def as_keys(keys: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)


@contextmanager
def without_cache() -> Iterator[None]:
    """The rows that are read in this block leave nothing on the disk, then or later."""
    before = _writes_cache.set(False)
    try:
        yield
    finally:
        _writes_cache.reset(before)


def open_cache(
    kind: str, recipe: str, keys: Keys, compute: Callable[[Indices], Sequence[bytes]]
) -> "Values":
    if _writes_cache.get():
        return Cache(cache_path(kind, recipe), keys, compute)
    return _InMemory(keys, compute)


def cache_path(kind: str, recipe: str = "") -> Path:
    """`recipe` holds all that a value depends on, apart from its row."""
    folder = Path(os.environ.get("NUCFL_CACHE") or "~/.cache/nucfl/rows").expanduser()
    return folder.absolute() / f"format-{FORMAT}" / f"{kind}-{hash_key(recipe.encode()).hex()}.db"


class Values:
    """Values that are slow to compute, one for each of `keys`. `compute` makes any rows' values."""

    keys: Keys

    def fill(self, task: str, batch_size: int, order: Indices | None = None) -> int:
        """Compute what is missing, and return how much that was."""
        raise NotImplementedError

    def read(self, rows: Indices, batch_size: int = 64) -> list[bytes]:
        raise NotImplementedError

    def rows(self, shape: tuple[int, ...], dtype: DTypeLike) -> LazyRows:
        """The values as arrays, all of one shape."""
        read = partial(self._read_array, shape, np.dtype(dtype))
        return LazyRows(read, np.arange(len(self.keys)), shape, np.dtype(dtype))

    def _read_array(self, shape: tuple[int, ...], dtype: DTypeLike, rows: Indices) -> NDArray[Any]:
        return np.frombuffer(bytearray().join(self.read(rows)), dtype).reshape(len(rows), *shape)


@dataclass(frozen=True, eq=False)
class _InMemory(Values):
    keys: Keys
    compute: Callable[[Indices], Sequence[bytes]]
    _kept: dict[int, bytes] = field(default_factory=dict)

    def fill(self, task: str, batch_size: int, order: Indices | None = None) -> int:
        rows = np.arange(len(self.keys)) if order is None else order
        with progress_bar(task, len(rows)) as advance:
            for start in range(0, len(rows), batch_size):
                advance(len(self.read(rows[start : start + batch_size], batch_size)))
        return len(rows)

    def read(self, rows: Indices, batch_size: int = 64) -> list[bytes]:
        values = {row: self._kept[row] for row in rows.tolist() if row in self._kept}
        lost = np.array([row for row in rows.tolist() if row not in values], np.int64)
        for start in range(0, len(lost), batch_size):
            batch = lost[start : start + batch_size]
            for row, value in zip(batch.tolist(), self.compute(batch), strict=True):
                values[row] = value
                if len(self._kept) * len(value) < _UNWRITTEN_BYTES:
                    self._kept[row] = value
        return [values[row] for row in rows.tolist()]


@dataclass(frozen=True, eq=False)
class Cache(Values):
    """Values on the disk.

    A cache is one SQLite file of values, each under a hash of what it was computed from. So a
    changed input never gets an old value, and any split or subset of the rows shares one cache.
    Transactions hide a write that was cut off, and a checksum catches later damage to a value.
    """

    path: Path
    keys: Keys
    compute: Callable[[Indices], Sequence[bytes]]

    def fill(self, task: str, batch_size: int, order: Indices | None = None) -> int:
        """Compute what is missing, a batch at a time, so that a stopped pass keeps its work."""
        query = "SELECT 1 FROM entries WHERE key = ?"
        absent = np.ones(len(self.keys), bool)
        with self._transaction() as database:
            for row, key in enumerate(self.keys):
                absent[row] = database.execute(query, [key.tobytes()]).fetchone() is None
        # Discarding a damaged file takes the values that were found in it too.
        rows = np.flatnonzero(absent | (not self.path.exists()))
        rows = rows if order is None else order[np.isin(order, rows)]
        with progress_bar(task, len(rows)) as advance:
            for start in range(0, len(rows), batch_size):
                advance(len(self._store(rows[start : start + batch_size])))
        return len(rows)

    def read(self, rows: Indices, batch_size: int = 64) -> list[bytes]:
        """The rows' values. Any that was lost or damaged is computed again."""
        query = "SELECT value, checksum FROM entries WHERE key = ?"
        values: dict[int, bytes] = {}
        with self._transaction() as database:
            for row in rows.tolist():
                key = self.keys[row].tobytes()
                value, checksum = database.execute(query, [key]).fetchone() or (None, None)
                if isinstance(value, bytes) and checksum == zlib.crc32(key + value):
                    values[row] = value
        lost = np.array([row for row in rows.tolist() if row not in values], np.int64)
        for start in range(0, len(lost), batch_size):
            batch = lost[start : start + batch_size]
            values.update(zip(batch.tolist(), self._store(batch), strict=True))
        return [values[row] for row in rows.tolist()]

    def _store(self, rows: Indices) -> Sequence[bytes]:
        values = self.compute(rows)
        entries = zip((key.tobytes() for key in self.keys[rows]), values, strict=True)
        with self._transaction() as database:
            database.executemany(
                "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)",
                ((key, zlib.crc32(key + value), value) for key, value in entries),
            )
        return values

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A file that turns out to be damaged is deleted, and the block is cut short."""
        try:
            try:
                database = self._connect()
            except sqlite3.DatabaseError as error:
                self._discard_if_damaged(error)
                database = self._connect()
            try:
                with closing(database), database:
                    yield database
            except sqlite3.DatabaseError as error:
                self._discard_if_damaged(error)
        except (OSError, sqlite3.Error) as error:
            raise CacheError(
                f"Cannot use the cache in {self.path.parent}: "
                f"{getattr(error, 'strerror', None) or error}. "
                "Set NUCFL_CACHE to a folder on a local disk that has room.",
                public=Fault("unreadable"),
            ) from error

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            # The values show patients' images, so other users of the machine may not read them.
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
        database = sqlite3.connect(self.path, timeout=_LOCK_SECONDS)
        try:
            database.executescript(
                "PRAGMA page_size = 16384; CREATE TABLE IF NOT EXISTS entries "
                "(key BLOB PRIMARY KEY, checksum INTEGER, value BLOB)"
            )
        except sqlite3.Error:
            database.close()
            raise
        return database

    def _discard_if_damaged(self, error: sqlite3.DatabaseError) -> None:
        if not error.sqlite_errorname.startswith(_DAMAGED):
            raise error
        log.warning(f"The cache {self.path} is damaged, so it is made again.")
        self.path.unlink(missing_ok=True)
