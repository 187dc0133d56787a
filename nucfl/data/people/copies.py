"""Rows that are equal, where chance does not explain it."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dataset import Dataset
from nucfl.data.identity import scramble
from nucfl.data.people.likeness import find_changing_inputs
from nucfl.data.people.signs import BLANK, Ids, count
from nucfl.data.storage import chunks

Sums = NDArray[np.uint64]

_FEWEST_DISTINCT, _FEWEST_COPIED = 20, 3
_TIMES_CHANCE = 10
_TRIED_INPUTS = 32
# A rare difference says little about how often rows match, so it is not scaled up past this.
_MOST_ODDS = 4


class RowHashes:
    """A hash of each row's inputs, for the rows of several parts in turn.

    It is the same on any machine, and whatever the order of a table's columns and categories. It
    is a sum of one term for each input, so an input can be taken out again.
    """

    def __init__(self, *parts: Dataset, without: Sequence[int] = ()) -> None:
        self._parts, first = parts, parts[0]
        self._places = [{c.name: place for place, c in enumerate(p.columns)} for p in parts]
        self._inputs: Sequence[Any] = sorted(set.intersection(*map(set, self._places)))
        if self._inputs:
            self._sums = sum(map(self._term, self._inputs), np.zeros(sum(map(len, parts)), "u8"))
        else:
            self._sums = np.concatenate([_sum_words(part) for part in parts])
            if all(_has_features(p) and p.x.shape[1:] == first.x.shape[1:] for p in parts):
                self._inputs = range(first.x.shape[1])
        left_out = {first.columns[place].name if first.columns else place for place in without}
        self._inputs = [name for name in self._inputs if name not in left_out]
        self._sums = self._sums - sum(map(self._term, left_out), np.uint64(0))
        self.ids: Ids = (scramble(self._sums) >> np.uint64(1)).astype(np.int64)

    def _term(self, name: str | int) -> Sums:
        if isinstance(name, int):
            values = [np.asarray(part.x)[:, name] for part in self._parts]
            return _as_words(np.concatenate(values)) * _weigh(np.array([name]))
        parts = zip(self._parts, self._places, strict=True)
        words = [_column_words(part, places[name]) for part, places in parts]
        return np.concatenate(words) * _weigh(np.array([zlib.crc32(name.encode())]))

    def singles(self) -> Ids:
        """A negative id for each row, which follows from its inputs and yet no other row has."""
        order = np.argsort(self.ids, kind="stable")
        earlier = np.empty(len(order), np.uint64)
        earlier[order] = np.arange(len(order)) - np.searchsorted(self.ids[order], self.ids[order])
        return (self.ids.view(np.uint64) + earlier | np.uint64(2**63)).view(np.int64)

    def copies(self, owners: Ids) -> Ids | None:
        """The hashes, if rows of different `owners` are equal far more often than by chance.

        Where rows match by chance, others match in all inputs but one. Those near misses, which
        copying does not make, say how many matches to expect however the inputs are related.
        """
        _, index, sizes = np.unique(self.ids, return_inverse=True, return_counts=True)
        if not _FEWEST_DISTINCT <= len(sizes) < len(index):
            return None
        # A row that is this common, such as a blank one, is as common among new people.
        kept = 10 * sizes[index] <= len(index)
        sums, owner = self._sums[kept], scramble(owners[kept].view(np.uint64))
        owned = np.unique(sums + owner, return_index=True)[1]
        if np.count_nonzero(np.unique_counts(sums[owned]).counts > 1) < _FEWEST_COPIED:
            return None
        matches = _count_pairs(sums) - _count_pairs(sums + owner)
        for term in (term[kept] for term in self._tried_terms()):
            near = _count_pairs(sums - term) - _count_pairs(sums - term + owner) - matches
            same = _count_pairs(term)
            odds = same / max(1, len(term) * (len(term) - 1) // 2 - same)
            if matches < _TIMES_CHANCE * near * min(odds, _MOST_ODDS):
                return None
        return np.where(kept, self.ids, BLANK)

    def _tried_terms(self) -> Iterator[Sums]:
        return map(self._term, self._inputs[:: 1 + len(self._inputs) // _TRIED_INPUTS])


def find_near_copies(rows: Dataset, owners: Ids) -> Ids | None:
    """As `RowHashes.copies`, for rows that differ in a few inputs, such as a visit's number."""
    if not _has_features(rows) or not (changing := find_changing_inputs(np.asarray(rows.x))):
        return None
    return RowHashes(rows, without=changing).copies(owners)


def count_known(own: NDArray[Any], known: NDArray[Any]) -> int:
    """How many of these rows' hashes are among the `known` ones, or 0 if chance explains that.

    New rows of few or coarse inputs match by chance, as often as the known ones match each other.
    """
    counts, found = np.unique_counts(known).counts, int(np.isin(own, known).sum())
    chance = counts[counts > 1].sum() / max(len(known), 1)
    variance = len(own) * chance * (1 - chance) * (1 + 2 * len(own) / max(len(known), 1))
    return found if found > len(own) * chance + 4 * np.sqrt(variance + 1) else 0


def count_copies(ids: Ids) -> int:
    return int(np.count_nonzero(ids != BLANK)) - count(ids[ids != BLANK])


def _count_pairs(values: Sums) -> int:
    counts = np.unique_counts(values).counts
    return int(counts @ (counts - 1)) // 2


def _has_features(rows: Dataset) -> bool:
    return rows.x.ndim == 2 and rows.x.dtype.kind in "biuf"


def _weigh(places: NDArray[Any]) -> Sums:
    return scramble(places.astype(np.uint64) + np.uint64(1)) | np.uint64(1)


def _as_words(values: NDArray[Any]) -> Sums:
    """Adding 0 makes one value of 0 and -0."""
    floats = np.where(np.isnan(values), np.inf, values).astype(np.float32) + np.float32(0)
    return scramble(floats.view(np.uint32).astype(np.uint64))


def _column_words(rows: Dataset, place: int) -> Sums:
    column, values = rows.columns[place], np.asarray(rows.x)[:, place]
    words = _as_words(values)
    if column.categories:
        filled = ~np.isnan(values)
        names = np.array([zlib.crc32(each.encode()) for each in column.categories], np.uint64)
        words[filled] = scramble(names)[np.searchsorted(column.codes, values[filled])]
    return words


def _sum_words(rows: Dataset) -> Sums:
    content = rows.x
    if content.dtype == object:
        content = np.asarray(rows.identify_rows().keys)
    sums = [np.empty(0, np.uint64)]
    for chunk in chunks(content):
        flat = np.ascontiguousarray(chunk).reshape(len(chunk), -1)
        if _has_features(rows):
            words = _as_words(flat)
        else:  # four pixels at a time are four times as fast
            raw = flat.view(np.uint8)
            words = (raw if raw.shape[1] % 4 else raw.view("<u4")).astype(np.uint64)
        sums.append(words @ _weigh(np.arange(words.shape[1])))
    return np.concatenate(sums)


def fingerprint_rows(splits: Sequence[Dataset], salt: str) -> str:
    """A hash that is equal for the same rows, whatever their split and their order."""
    names = [column.name for column in splits[0].columns] if splits[0].keys is None else []
    order = np.argsort(names) if names else ...
    checksums = [
        zlib.crc32(row[order].tobytes(), int(label))
        for rows in splits
        for row, label in zip(
            chain.from_iterable(chunks(rows.x if rows.keys is None else rows.keys)),
            rows.y,
            strict=True,
        )
    ]
    return hashlib.sha256(salt.encode() + np.sort(checksums).tobytes()).hexdigest()
