"""The earlier looks at a model, so that each row counts once and repeated looks stay one test."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.runs.folder import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 1
# Where more rows than this repeat within a file, an equal row in another file may be a new case.
_CHANCE_REPEATS = 0.01

Hashes = NDArray[np.uint64]


class Look(BaseModel):
    """The labelled rows of one file that no earlier look had counted."""

    time: str
    file: str
    rows: int
    repeats: int  # rows equal to an earlier row of the same file
    counts: dict[str, tuple[int, int]]  # for each guarantee: its misses, and the rows it applies to
    alarms: list[str] = []  # the guarantees that this look showed to be broken


class _Looks(BaseModel):
    looks: list[Look]


@dataclass(frozen=True)
class RowKeys:
    keys: Hashes
    repeated: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: Iterable[bytes]) -> Self:
        """Hash the rows, telling equal rows of one file apart by the order in which they occur."""
        occurrences = Counter[bytes]()
        digests, repeated = [], []
        for row in rows:
            content = hashlib.sha256(row).digest()
            repeated.append(content in occurrences)
            occurrences[content] += 1
            digests.append(hashlib.sha256(content + b"%d" % occurrences[content]).digest()[:8])
        return cls(np.frombuffer(b"".join(digests), "<u8"), np.array(repeated, dtype=bool))


@dataclass
class History:
    looks: list[Look] = field(default_factory=list)
    keys: list[Hashes] = field(default_factory=list)  # of each look's rows

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        arrays, stored = read_tensors(path, "np", FORMAT, _Looks)
        ends = np.cumsum([look.rows for look in stored.looks])
        return cls(stored.looks, np.split(arrays["keys"], ends[:-1]))

    def save(self, path: Path) -> None:
        arrays = {"keys": np.concatenate(self.keys)}
        write_atomically(path, save(arrays, header(FORMAT, _Looks(looks=self.looks))))

    def add(self, look: Look, keys: Hashes) -> None:
        self.looks.append(look)
        self.keys.append(keys)

    def find_new(self, rows: RowKeys) -> NDArray[np.bool_]:
        """Which of a file's rows have not been counted."""
        repeats = rows.repeated.sum() + sum(look.repeats for look in self.looks)
        total = len(rows.keys) + sum(look.rows for look in self.looks)
        counted = self.keys
        if repeats > _CHANCE_REPEATS * total:
            # Dropping every match would keep only the unusual cases, which err more often. So an
            # earlier look's rows are dropped only if the file holds them all.
            counted = [keys for keys in counted if np.isin(keys, rows.keys).all()]
        return ~np.isin(rows.keys, np.concatenate([np.zeros(0, np.uint64), *counted]))

    def find_included(self, rows: RowKeys) -> list[Look]:
        """The looks that this file repeats: most of the one's rows are among the other's."""
        seen = rows.keys[~self.find_new(rows)]
        return [
            look
            for look, keys in zip(self.looks, self.keys, strict=True)
            if 2 * np.isin(keys, seen).sum() > min(look.rows, len(rows.keys))
        ]

    def since_alarm(self, guarantee: str) -> tuple[list[tuple[int, int]], int]:
        """A guarantee's counts in each look since its last alarm, and how many came before."""
        alarms = [number for number, look in enumerate(self.looks, 1) if guarantee in look.alarms]
        start = max(alarms, default=0)
        return [look.counts[guarantee] for look in self.looks[start:]], start
