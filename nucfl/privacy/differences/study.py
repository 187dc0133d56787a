"""A study's rows at one site, as keyed hashes: who is in which split, and how they were read."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.identity import scramble
from nucfl.data.schema.naming import column_key
from nucfl.data.splits import SiteData, calibrates, people_of
from nucfl.protocol.messages import Plan

Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Parts = NDArray[np.uint8]
View = tuple[str, ...]  # the columns by which rows are known

# The part of a study that a row is in. These numbers are stored, and so is the order of SETS.
TRAIN, CALIBRATION, CONFORMAL, TEST, LEFT_OUT = range(5)
_HOLDOUT = (CALIBRATION, CONFORMAL)
# The sets of rows that a server can get a sum over, by asking or by adding. The first two are the
# holdout's halves, and each set comes before those that hold it.
_SETS = [(CALIBRATION,), (CONFORMAL,), _HOLDOUT, (TEST,), (TRAIN,), (*_HOLDOUT, TEST)]
_SETS += [(TRAIN, *_HOLDOUT), (TRAIN, TEST), (TRAIN, *_HOLDOUT, TEST)]
SETS = np.array([[part in parts for part in range(LEFT_OUT + 1)] for parts in _SETS])
HALVES = slice(0, 2)


class Facts(BaseModel):
    origin: str  # equal for two studies that split the same rows in the same way
    views: list[View]
    readings: list[str]  # what each column of `StoredStudy.readings` is about


@dataclass(frozen=True)
class StoredStudy:
    facts: Facts
    keys: Hashes  # for each view, a hash of each row
    parts: Parts
    people: NDArray[np.int32]  # numbered from 0
    readings: Hashes  # for each of SETS, a hash of how each column was read


class Study:
    """The rows of its training split come first, then those of the holdout and the test split."""

    def __init__(self, data: SiteData, plan: Plan, key: bytes) -> None:
        # These decide whether what few people hold is trained on.
        config, self._few = (
            plan.config,
            [plan.has_few_sites, plan.has_few_sites or plan.has_small_sums],
        )
        self._splits, self._config, self._key = (data.train, data.holdout, data.test), config, key
        checksums = [rows.checksums for rows in self._splits if rows.checksums]
        assert len(checksums) == len(self._splits), "a real site reads through read_site"
        self._own_name, self._mapping = checksums[0].own_name, checksums[0].mapping
        cells = np.concatenate([own.cells for own in checksums])
        self._cells = dict(zip(checksums[0].names.values(), cells.T, strict=True))
        self._keys: dict[View, Hashes] = {}
        self.people = np.unique_inverse(people_of(*self._splits))[1]
        self.uses_halves = config.decision.wanted or config.reads_selection

    def parts(self, kept: Mask) -> Parts:
        """The holdout is halved even if this study does not ask for that, since a resume may."""
        sizes = [len(rows) for rows in self._splits]
        parts = np.repeat(np.array([TRAIN, CONFORMAL, TEST], np.uint8), sizes)
        held = np.flatnonzero(kept[parts == CONFORMAL])
        groups, seed = self._splits[1].groups, self._config.seed
        is_first = calibrates(len(held), None if groups is None else groups[held], seed)
        parts[sizes[0] + held[is_first]] = CALIBRATION
        parts[~kept] = LEFT_OUT
        return parts

    def keep(self, kept: Mask) -> SiteData:
        by_split = np.split(kept, np.cumsum([len(rows) for rows in self._splits])[:-1])
        pairs = zip(self._splits, by_split, strict=True)
        return SiteData(*(rows.take(np.flatnonzero(own)) for rows, own in pairs))

    def keys(self, view: View) -> Hashes | None:
        """A hash of each row's cells in these columns, or None if the file lacks one of them."""
        if view not in self._keys and set(view) <= self._cells.keys():
            salted = (_join(self._cells[name], zlib.crc32(name.encode())) for name in view)
            self._keys[view] = self._hash(sum(salted, np.zeros(len(self.people), np.uint64)))
        return self._keys.get(view)

    @cached_property
    def views(self) -> list[View]:
        """All columns, and two halves. If one column is dropped or rewritten, a half still serves.

        A later file with more columns serves in every view.
        """
        distinct = {name: len(np.unique(cells)) for name, cells in self._cells.items()}
        whole = tuple(sorted(distinct, key=lambda name: (-distinct[name], name)))
        counts = {v: len(np.unique(self._known(v))) for v in (whole, whole[::2], whole[1::2]) if v}
        return [view for view, count in counts.items() if count >= 0.9 * counts[whole]]

    @cached_property
    def origin(self) -> str:
        parts = self.parts(np.ones(len(self.people), bool))
        content = self._known(self.views[0]).tobytes() + parts.tobytes() + self.people.tobytes()
        return hashlib.blake2b(content, key=self._key, digest_size=16).hexdigest()

    def read(self, parts: Parts) -> dict[str, Hashes]:
        """For each column and each of SETS, a hash of the values that the settings made of it.

        Bounds, missing values or a map of labels can change one person's value and nobody else's.
        """
        sums = {name: SETS @ _add(terms, parts, LEFT_OUT + 1) for name, terms in self._inputs()}
        for name, (column, values) in self._partitions().items():
            # The sum is over the classes' members, so renaming a class changes nothing.
            index = np.unique_inverse(values)[1]
            terms = _join(self._cells[column], zlib.crc32(column.encode()))
            size = (LEFT_OUT + 1) * (index.max() + 1)
            members = _add(terms, index * (LEFT_OUT + 1) + parts, size).reshape(-1, LEFT_OUT + 1)
            sums[name] = scramble(members @ SETS.T).sum(0)
        # These count even if they change no value. Otherwise the number of people who are left out
        # would tell a server whether somebody has a value that it names.
        config, sizes = self._config, np.bincount(parts, minlength=LEFT_OUT + 1).astype(np.uint64)
        keys = config.data.model_dump(include={"bounds", "missing", "categories", "label_map"})
        keys |= {"map": self._mapping} if self._mapping else {}
        # Either of these can keep a few people's codes, which would otherwise count as missing.
        keys |= {key: own for key in ("confirm", "numeric") if (own := getattr(config.data, key))}
        # Two horizons may lie on either side of one person's time.
        keys |= {"horizon": config.evaluation.horizon} if config.data.time else {}
        floor = max(FEWEST_PEOPLE, config.privacy.min_rows or 0)
        sums["settings"] = (
            SETS @ sizes * _checksum([keys, floor, config.data.image_size, *self._few])
        )
        # Subgroups move the edges of the test rows' blocks, and two sets of edges differ by a few.
        tested = TRAIN if config.evaluation.folds and sizes[TRAIN] else TEST
        sums["subgroups"] = SETS[:, tested] * sizes[tested] * _checksum(config.evaluation.subgroups)
        return {name: self._hash(own) for name, own in sums.items()}

    def store(self, kept: Mask) -> StoredStudy:
        readings = self.read(parts := self.parts(kept))
        return StoredStudy(
            Facts(origin=self.origin, views=self.views, readings=list(readings)),
            np.stack([self._known(view) for view in self.views]),
            parts,
            self.people.astype(np.int32),
            np.column_stack(list(readings.values())),
        )

    def _inputs(self) -> Iterator[tuple[str, Hashes]]:
        """A term for each row of each input, from its cell and the value that was made of it."""
        for place, column in enumerate(self._splits[0].columns):
            values = np.concatenate([np.asarray(rows.x)[:, place] for rows in self._splits])
            bits = np.where(np.isnan(values), np.float32(np.inf), values).view(np.uint32)
            if not column.coded_by_value:  # its codes depend on which categories the file holds
                sums = [zlib.crc32(name.encode()) for name in column.categories]
                bits = np.array([*sums, 0], np.uint32)[np.searchsorted(column.codes, values)]
            if name := self._own_name(column.name):
                yield f"input {name}", _join(self._cells[name], bits)

    def _partitions(self) -> dict[str, tuple[str, NDArray[np.generic]]]:
        """The label and the subgroups, each with its column in the file and its rows' values."""
        label = self._own_name(column_key(self._config.data.labels[0])) or ""
        values = np.concatenate([rows.y for rows in self._splits])
        if outcomes := [rows.outcomes for rows in self._splits if rows.outcomes is not None]:
            whole = np.nan_to_num(np.concatenate(outcomes), nan=-1)
            values = np.unique(whole, axis=0, return_inverse=True)[1].ravel()
        found = {"label": (label, values)}
        for name in self._splits[0].side_columns:
            levels = np.concatenate([rows.side_columns[name] for rows in self._splits])
            column = str(self._own_name(column_key(name)))
            found[f"subgroup {column}"] = column, levels
        return dict(found)

    def _known(self, view: View) -> Hashes:
        keys = self.keys(view)
        assert keys is not None
        return keys

    def _hash(self, words: Hashes) -> Hashes:
        keyed, content, digests = hashlib.blake2b(key=self._key, digest_size=8), words.tobytes(), []
        for start in range(0, len(content), 8):
            (own := keyed.copy()).update(content[start : start + 8])
            digests.append(own.digest())
        return np.frombuffer(b"".join(digests), np.uint64)


def _checksum(settings: object) -> np.uint64:
    return np.uint64(zlib.crc32(json.dumps(settings, sort_keys=True).encode()))


def _join(high: NDArray[np.uint32], low: NDArray[np.uint32] | int) -> Hashes:
    return scramble(high.astype(np.uint64) << np.uint64(32) | np.asarray(low, np.uint64))


def _add(terms: Hashes, places: NDArray[np.integer], size: int) -> Hashes:
    sums = np.zeros(size, np.uint64)
    np.add.at(sums, places, terms)
    return sums
