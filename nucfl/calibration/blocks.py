"""Blocks of neighbouring predictions, each of at least `floor` people (microaggregation).

A histogram that is made of whole blocks has no cell of fewer people. The blocks depend on the
model's logits and not on labels or a calibrator, so views of the same rows share them, and
subtracting two views leaves whole blocks. A floor of 1 leaves every value as it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.merging import choose_withheld
from nucfl.calibration.metrics import Binned, Floats, Labels, Mask, softmax
from nucfl.calibration.query import Predictions
from nucfl.core import published_floor

# Blocks that misplace no more than this share of a split's rows leave its accuracy as it is.
_NEGLIGIBLE = 0.01


def identify_people(predictions: Predictions) -> Labels:
    """Each row's person, numbered from 0."""
    if predictions.people is None:
        return np.arange(len(predictions.labels))
    return np.unique(predictions.people, return_inverse=True)[1]


def total_people(predictions: Predictions) -> Floats:
    """The split's people, as an array for an answer."""
    return np.array(float(identify_people(predictions).max(initial=-1) + 1))


def count_people(people: Labels, cells: NDArray[Any], size: int) -> Floats:
    """How many different people each cell holds."""
    distinct = np.unique(people * size + cells)
    return np.bincount(distinct % size, minlength=size).astype(np.float64)


def weigh_rows(people: Labels) -> Floats:
    """Each person's rows weigh 1 together, so no rows weigh more than the people they are of."""
    return np.asarray(1 / np.bincount(people)[people])


@dataclass(frozen=True)
class Blocks:
    """`index` is each row's block, numbered from 0. With None, each row stands alone."""

    index: Labels | None = None

    @classmethod
    def along(
        cls, values: Floats, floor: int, people: Labels, strata: Labels | None = None
    ) -> "Blocks":
        """Neighbours in `values`, within each stratum. Where it can, a block ends at 0."""
        if floor <= 1:
            return cls()
        order, index, count = np.argsort(values, kind="stable"), np.empty(len(values), np.int64), 0
        parts = (
            [order] if strata is None else [order[strata[order] == s] for s in np.unique(strata)]
        )
        for part in parts:
            for rows in _split_at(part, int((values[part] < 0).sum()), floor, people):
                index[rows] = count + (own := _cut(people[rows], floor))
                count += own[-1] + 1
        return cls(index)

    def mean(self, values: Floats) -> Floats:
        """Each row takes its block's mean."""
        if self.index is None:
            return values
        return np.asarray(np.bincount(self.index, values) / np.bincount(self.index))[self.index]

    def lowest(self, values: Floats) -> Floats:
        """Each row takes its block's lowest value."""
        if self.index is None:
            return values
        np.minimum.at(least := np.full(self.index.max() + 1, np.inf), self.index, values)
        return least[self.index]

    def highest(self, values: Floats) -> Floats:
        return -self.lowest(-values)


def _cut(people: Labels, floor: int) -> Labels:
    """The block of each row, for rows in order. Rows that are left over join the last block."""
    count = len(people)
    if np.bincount(people).max() == 1:
        return np.arange(count) * max(1, count // floor) // count
    index, seen, block = [], set(), 0
    for person in people.tolist():
        index.append(block)
        seen.add(person)
        if len(seen) == floor:
            seen, block = set(), block + 1
    return np.minimum(index, max(0, block - 1))


def _split_at(rows: Labels, place: int, floor: int, people: Labels) -> list[Labels]:
    """Two runs of enough people that meet as near to `place` as they can, or else one run."""
    if not 0 < place < len(rows):
        return [rows]
    first, last = (
        np.sort(np.unique(people[own], return_index=True)[1])[floor - 1 : floor] + 1
        for own in (rows, rows[::-1])
    )
    if not len(first) or first[0] + last[0] > len(rows):
        return [rows]
    return np.split(rows, [np.clip(place, first[0], len(rows) - last[0])])


def stratify(
    columns: Mapping[str, NDArray[Any]], floor: int, people: Labels
) -> tuple[Labels, dict[str, Mask]]:
    """Each row's stratum, and for each column the rows whose stratum has one level of it.

    Each column in turn divides each stratum by its levels, but those of under `floor` people stay
    together with their complement. So any sum or difference of levels is made of whole strata.
    """
    strata, is_known = np.zeros(len(people), np.int64), {}
    for name, values in columns.items():
        levels = np.unique_inverse(values)[1] + 1
        size = levels.max() + 1
        counts = count_people(people, strata * size + levels, (strata.max() + 1) * size)
        for stratum, own in enumerate(counts.reshape(-1, size)):
            pooled = choose_withheld(own[:, None], floor)
            levels[(strata == stratum) & np.isin(levels, pooled)] = 0
        strata, is_known[name] = np.unique_inverse(strata * size + levels)[1], levels > 0
    return strata, is_known


@dataclass(frozen=True)
class Neighbours:
    """The blocks from which a split is measured. With `by_subgroup`, they lie within subgroups.

    With two classes one order serves every view. With more, no order does, so the confidence and
    each class's probability have their own.
    """

    predictions: Predictions
    by_subgroup: bool = False

    @cached_property
    def people(self) -> Labels:
        return identify_people(self.predictions)

    def in_subgroup(self, column: str, level: str) -> Mask:
        """The level's rows, less those whose stratum mixes it with another level."""
        rows = np.asarray(self.predictions.side_columns[column] == level)
        return rows if self._strata is None else rows & self._strata[1][column]

    def of_class(self, place: int) -> Blocks:
        """Neighbours in that class's probability."""
        logits = self.predictions.logits
        if self.predictions.floor <= 1:
            return Blocks()
        if logits.shape[1] == 2:
            return self._by_margin
        return self._along(self._probs[:, place])

    def blur(self, probs: Floats, bins: int) -> Binned:
        """What to put in `bins` bins in place of these probabilities of the same rows."""
        if self.predictions.floor <= 1:
            return Binned.of(probs)
        if probs.shape[1] == 2:
            # A block predicts as one, or its hits less its cases would show its minority's labels.
            return Binned.of(np.column_stack([self._by_margin.mean(own) for own in probs.T]))
        means = np.array(probs.T, order="C")
        # A class with all its rows in the first bin needs no blocks, which saves time among many.
        for place in np.flatnonzero(means.max(1) > 1 / bins).tolist():
            means[place] = self.of_class(place).mean(means[place])
        return Binned(probs.argmax(1), self.by_confidence.mean(probs.max(1)), means.T)

    def count_lost(self, probs: Floats, binned: Binned) -> Floats:
        """What the split's correct rows and its summed confidence lose where blocks predict as one.

        Neither says how many rows that moves. The confidence is rounded to half a row, so that it
        gives nobody's risk, and a person who alone is moved counts without their label.
        """
        predicted, labels = probs.argmax(1), self.predictions.labels
        moved = predicted != binned.predicted
        if probs.shape[1] > 2 or moved.mean() <= _NEGLIGIBLE:
            return np.zeros(2)
        confidence, hits = (probs.max(1) - binned.confidence).sum(), binned.predicted == labels
        is_alone = len(np.unique(self.people[moved])) == 1
        correct = round(confidence) if is_alone else (predicted == labels).sum() - hits.sum()
        room = len(labels) - np.array([hits.sum(), binned.confidence.sum()])
        return np.array([correct, round(2 * confidence) / 2]).clip(max=np.floor(2 * room) / 2)

    @cached_property
    def _probs(self) -> Floats:
        return softmax(self.predictions.logits)

    @cached_property
    def _by_margin(self) -> Blocks:
        return self._along(self.predictions.logits[:, 1] - self.predictions.logits[:, 0])

    @cached_property
    def by_confidence(self) -> Blocks:
        if self.predictions.floor <= 1 or self.predictions.logits.shape[1] == 2:
            return self.of_class(1)
        return Blocks.along(self._probs.max(1), self.predictions.floor, self.people)

    @cached_property
    def _strata(self) -> tuple[Labels, dict[str, Mask]] | None:
        """They have the published floor, since two columns' published levels can be subtracted."""
        floor, columns = self.predictions.floor, self.predictions.side_columns
        if floor <= 1 or not (self.by_subgroup and columns):
            return None
        return stratify(columns, published_floor(floor), self.people)

    def _along(self, values: Floats) -> Blocks:
        strata = None if self._strata is None else self._strata[0]
        return Blocks.along(values, self.predictions.floor, self.people, strata)
