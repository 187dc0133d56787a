"""The earlier looks at a model, so that each row counts once and repeated looks stay one test."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.evaluation.reference import Estimate
from nucfl.evaluation.spending import Limits, Window
from nucfl.runs.migrations import migrate_history_1
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically

FORMAT = 2
# Where more rows than this repeat within a file, an equal row in another file may be a new case.
_CHANCE_REPEATS = 0.01

Hashes = NDArray[np.uint64]


class Departure(BaseModel):
    """What raised a measure's alarm."""

    side: int  # -1 if it is too low, and 1 if it is too high
    found: Estimate | None
    allowed: Limits
    rows: int
    looks: int  # that those rows came from


class Figures(BaseModel):
    this_look: Estimate | None  # None where the rows cannot give it
    so_far: Estimate | None
    allowed: Limits  # for rows with this look's predictions
    departure: Departure | None = None


class Look(BaseModel):
    """A file with labels that no earlier look had counted."""

    time: str
    file: str
    rows: int  # the new people, one row of whom tests the guarantees
    repeats: int  # of those, the ones equal to an earlier row of the same file
    counts: dict[str, tuple[int, int]]  # for each guarantee: its misses, and the rows it applies to
    alarms: list[str] = []  # the guarantees and measures that this look showed to be broken
    measured_rows: int = 0
    measures: dict[str, Figures] = {}
    digest: str = ""  # of all the file's labelled rows
    relabels: bool = False  # it gave many counted rows other labels, and took those rows over
    is_withdrawn: bool = False  # a later look took its rows over


class _Stored(BaseModel):
    looks: list[Look]
    sizes: list[int]  # of each look's keys
    files: list[str]


def hash_row(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


@dataclass(frozen=True)
class RowKeys:
    keys: Hashes
    repeated: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: Iterable[bytes]) -> Self:
        return cls.of_hashes(map(hash_row, rows))

    @classmethod
    def of_hashes(cls, rows: Iterable[bytes]) -> Self:
        """Equal rows of one file are told apart by the order in which they occur."""
        occurrences = Counter[bytes]()
        digests, repeated = [], []
        for content in rows:
            repeated.append(content in occurrences)
            occurrences[content] += 1
            digests.append(hashlib.sha256(content + b"%d" % occurrences[content]).digest()[:8])
        return cls(np.frombuffer(b"".join(digests), "<u8"), np.array(repeated, dtype=bool))


def _find_new(keys: Hashes, counted: Sequence[Hashes], repeats: int) -> Mask:
    """`repeats` are the rows, new or counted, that equal an earlier one of their own file."""
    if repeats > _CHANCE_REPEATS * (len(keys) + sum(map(len, counted))):
        # Dropping every match would keep only the unusual cases, which err more often. So an
        # earlier look's rows are dropped only if the file holds them all.
        counted = [own for own in counted if np.isin(own, keys).all()]
    return ~np.isin(keys, np.concatenate([np.zeros(0, np.uint64), *counted]))


def _is_included(look: Hashes, seen: Hashes, rows: int) -> bool:
    """Whether a file repeats a look: most of the one's rows are among the other's."""
    return bool(2 * np.isin(look, seen).sum() > min(len(look), rows))


class Labelled(NamedTuple):
    """Labelled rows, of a file or of all the looks."""

    keys: Hashes  # of a row's inputs and label, and different for equal rows of one file
    inputs: Hashes  # of its inputs alone, by which it is known when its label has changed
    people: Labels
    outcomes: Floats
    looks: Labels  # the look that counted it, from 0

    def take(self, rows: Mask | Labels) -> "Labelled":
        return Labelled._make(column[rows] for column in self)

    @property
    def window(self) -> Window:
        return Window(self.outcomes, self.people)

    @property
    def digest(self) -> str:
        return hashlib.sha256(np.sort(self.keys).tobytes()).hexdigest()[:16]


@dataclass
class History:
    looks: list[Look] = field(default_factory=list)
    keys: list[Hashes] = field(default_factory=list)  # of each look's people, for the guarantees
    counted: Labelled | None = None  # every row, for the measures
    files: list[str] = field(default_factory=list)  # a digest of each, with or without labels

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        arrays, stored = read_tensors(path, "np", FORMAT, _Stored, [migrate_history_1])
        keys = np.split(arrays.pop("keys"), np.cumsum(stored.sizes, dtype=int))[:-1]
        columns = {name.removeprefix("rows/"): column for name, column in arrays.items()}
        return cls(stored.looks, keys, Labelled(**columns) if columns else None, stored.files)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"keys": np.concatenate([np.zeros(0, np.uint64), *self.keys])}
        if self.counted is not None:
            columns = self.counted._asdict().items()
            arrays |= {f"rows/{name}": np.ascontiguousarray(column) for name, column in columns}
        stored = _Stored(looks=self.looks, sizes=list(map(len, self.keys)), files=self.files)
        write_atomically(path, save(arrays, header(FORMAT, stored)))

    def number_file(self, content: bytes) -> int:
        """Which of the distinct files this is, from 1. A file that is given again keeps its own."""
        if (digest := hashlib.sha256(content).hexdigest()[:16]) not in self.files:
            self.files.append(digest)
        return self.files.index(digest) + 1

    def add(self, look: Look, keys: Hashes) -> None:
        self.looks.append(look)
        self.keys.append(keys)

    def find_new(self, rows: RowKeys) -> Mask:
        """Which of a file's people have not been counted."""
        repeats = int(rows.repeated.sum()) + sum(look.repeats for look in self.looks)
        return _find_new(rows.keys, self.keys, repeats)

    def find_included(self, rows: RowKeys) -> list[Look]:
        """The looks whose people this file repeats."""
        seen = rows.keys[~self.find_new(rows)]
        return [
            look
            for look, keys in zip(self.looks, self.keys, strict=True)
            if _is_included(keys, seen, len(rows.keys)) and not look.is_withdrawn
        ]

    def since_alarm(self, name: str) -> int:
        """How many looks came before the test of this name last began afresh."""
        looks = list(enumerate(self.looks))
        starts = [place + 1 for place, look in looks if name in look.alarms]
        return max([0, *starts, *(place for place, look in looks if look.relabels)])

    def match(self, rows: Labelled) -> tuple[Mask, Labels]:
        """Which rows are new, and for each the place of a counted one that it relabels, or -1."""
        places = np.full(len(rows.keys), -1)
        if (counted := self.counted) is None:
            return places < 0, places
        looks = [counted.looks == look for look in np.unique(counted.looks)]
        files = [rows.inputs, *(counted.inputs[own] for own in looks)]
        repeats = sum(len(own) - len(np.unique(own)) for own in files)
        is_new = _find_new(rows.keys, [counted.keys[own] for own in looks], repeats)
        if repeats <= _CHANCE_REPEATS * sum(map(len, files)):
            is_open = ~np.isin(counted.keys, rows.keys)
        else:
            # Equal inputs are then no sign of one row, unless a whole look's are here again.
            is_open, held = np.zeros(len(counted.keys), bool), Counter(rows.inputs.tolist())
            for own in looks:
                if Counter(counted.inputs[own].tolist()) <= held:
                    is_open |= own & ~np.isin(counted.keys, rows.keys)
                    is_new &= ~np.isin(rows.keys, counted.keys[own])
        waiting: dict[int, list[int]] = {}
        for place in np.flatnonzero(is_open & np.isin(counted.inputs, rows.inputs[is_new])):
            waiting.setdefault(int(counted.inputs[place]), []).append(int(place))
        for row in np.flatnonzero(is_new) if waiting else ():
            if same := waiting.get(int(rows.inputs[row])):
                places[row] = same.pop()
        return is_new & (places < 0), places

    def find_repeated(self, rows: Labelled, is_new: Mask) -> list[Look]:
        """The looks whose rows this file repeats."""
        counted, seen = self.counted, rows.keys[~is_new]
        return [
            look
            for place, look in enumerate(self.looks)
            if counted is not None
            and not look.is_withdrawn
            and (
                look.digest == rows.digest
                or _is_included(counted.keys[counted.looks == place], seen, len(rows.keys))
            )
        ]

    def count(self, rows: Labelled, is_new: Mask, places: Labels, takes_over: bool) -> None:
        """Add the coming look's rows. One that is relabelled stays in the look that first had it,
        since a look of corrections alone would be no fair sample, unless the look takes over all.
        """
        number, old = (
            len(self.looks),
            rows.take(places[:0]) if self.counted is None else self.counted,
        )
        is_kept, is_changed = np.ones(len(old.keys), bool), places >= 0
        is_kept[places[is_changed]] = False
        looks = np.full(len(rows.keys), number)
        if takes_over:
            is_kept &= ~np.isin(old.keys, rows.keys[~is_new])
            for place, look in enumerate(self.looks):
                own = old.looks == place
                look.is_withdrawn |= bool(2 * is_kept[own].sum() < own.sum())
        else:
            looks[is_changed] = old.looks[places[is_changed]]
        added = rows._replace(looks=looks).take(is_new | is_changed | takes_over)
        self.counted = Labelled._make(
            map(np.concatenate, zip(old.take(is_kept), added, strict=True))
        )
