"""Comparing a study with the earlier ones, and choosing whom to leave out of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from nucfl.privacy.differences.study import (
    HALVES,
    LEFT_OUT,
    SETS,
    TRAIN,
    Hashes,
    Mask,
    Parts,
    StoredStudy,
    Study,
)

Ids = NDArray[np.int64]
Readings = Callable[[], Mapping[str, Hashes]]
_PARTS = LEFT_OUT + 1


@dataclass(frozen=True)
class _TooNear:
    """One set of rows that differs too little from one of an earlier study."""

    rank: int  # its place in SETS
    lacking: int  # how many more people must differ
    shared: Mask  # the rows of the people whose leaving would add to the difference


class _Comparison:
    """One earlier study's rows, lined up with the present ones through one view of them."""

    def __init__(self, study: Study, earlier: StoredStudy, places: Ids, is_fullest: bool) -> None:
        """`places` has each earlier row's place among the present ones, or -1 if it is gone."""
        is_here, self.is_fullest, self._people = places >= 0, is_fullest, study.people
        self._readings = dict(zip(earlier.facts.readings, earlier.readings.T, strict=True))
        self._then = np.full(len(study.people), LEFT_OUT, np.uint8)
        self._then[places[is_here]] = earlier.parts[is_here]
        # People who have no row here any more get ids below 0.
        ids = -1 - np.arange(earlier.people.max() + 1)
        ids[earlier.people[is_here]] = study.people[places[is_here]]
        self._gone_parts, self._gone_people = earlier.parts[~is_here], ids[earlier.people[~is_here]]
        self._is_new = np.ones(study.people.max() + 1, bool)
        self._is_new[study.people[places[is_here]]] = False
        self._most_rows = np.bincount(earlier.people).max() + np.bincount(study.people).max()

    def count_rows(self, now: Parts) -> tuple[Ids, Ids]:
        """For each present set and each earlier one: the rows in both, and those in only one."""
        table = np.bincount(now * _PARTS + self._then, minlength=_PARTS**2).reshape(_PARTS, -1)
        table[LEFT_OUT] += np.bincount(self._gone_parts, minlength=_PARTS)
        both = SETS @ table @ SETS.T
        return both, (SETS @ table.sum(1))[:, None] + SETS @ table.sum(0) - 2 * both

    def find_near(
        self, now: Parts, readings: Readings, checked: Mask, repeated: Mask, least: int, floor: int
    ) -> Iterator[_TooNear]:
        both, apart = self.count_rows(now)
        # Sets with nobody in common give two sums, and a set under the floor gave none.
        sizes = SETS @ np.bincount(np.append(self._then, self._gone_parts), minlength=_PARTS)
        may_be_near = (both > 0) & (apart < least * self._most_rows) & (sizes >= floor)
        for own, other in np.argwhere(may_be_near & checked[:, None]).tolist():
            if not apart[own, other]:
                shared = readings().keys() & self._readings.keys()
                if any(readings()[name][own] != self._readings[name][other] for name in shared):
                    yield _TooNear(own, least, SETS[own][now])
            elif not repeated[own]:
                is_in, was_in = SETS[own][now], SETS[other][self._then]
                moved = np.flatnonzero(np.bincount(self._people[is_in != was_in]))
                differing = self._count_people(
                    moved, self._gone_people[SETS[other][self._gone_parts]]
                )
                if differing < least:
                    others = is_in & was_in & ~np.isin(self._people, moved)
                    yield _TooNear(own, least - differing, others if others.any() else is_in)

    def _count_people(self, moved: Ids, gone: Ids) -> int:
        """A person who is gone and one who is new may be one person, with a corrected value."""
        people = np.union1d(moved, gone)
        return len(people) - int(min((people < 0).sum(), self._is_new[moved].sum()))


def choose_rows(
    study: Study,
    list_earlier: Callable[[], Iterable[StoredStudy]],
    least: int,
    floor: int,
    start: Mask | None = None,
) -> Mask:
    """The rows to keep, so that each set differs from every earlier one by 0 or `least` people.

    `start` holds those that a resumed run has kept so far.
    """
    everyone: Mask = np.ones(len(study.people), bool)
    comparisons, repeats = list[_Comparison](), dict[bytes, Mask]()
    parts = study.parts(everyone)
    for earlier in list_earlier():
        comparisons += _line_up(study, parts, earlier)
        if earlier.facts.origin == study.origin:
            repeats[earlier.parts.tobytes()] = earlier.parts != LEFT_OUT
    find_nearest = partial(_find_nearest, study, comparisons, least, floor)
    # A study that is repeated leaves out the same people, and so tells nothing new.
    choices = repeats.values() if start is None else ()
    for kept in sorted(choices, key=lambda kept: (-kept.sum(), kept.tobytes())):
        if not find_nearest(kept):
            return kept
    # The origin is keyed, so a server cannot tell who goes. Training rows are the easiest to spare.
    lots = np.random.default_rng(int(study.origin, 16)).random(study.people.max() + 1)
    order = np.lexsort((lots[study.people], parts != TRAIN))
    kept = everyone if start is None else start
    while near := find_nearest(kept):
        people = study.people[order[near.shared[order]]]
        firsts = np.sort(np.unique(people, return_index=True)[1])
        kept = kept & ~np.isin(study.people, people[firsts[: near.lacking]])
    return kept


def _find_nearest(
    study: Study, comparisons: list[_Comparison], least: int, floor: int, kept: Mask
) -> _TooNear | None:
    now = study.parts(kept)
    checked, repeated = np.ones(len(SETS), bool), np.zeros(len(SETS), bool)
    checked[HALVES] = study.uses_halves
    for comparison in (each for each in comparisons if each.is_fullest):
        # The same split of an earlier study held just these rows, and was compared in its turn.
        repeated |= comparison.count_rows(now)[1].diagonal() == 0
    readings = cache(partial(study.read, now))
    found = (each.find_near(now, readings, checked, repeated, least, floor) for each in comparisons)
    firsts = filter(None, (next(near, None) for near in found))
    return min(firsts, key=lambda near: (near.rank, -near.lacking), default=None)


def _line_up(study: Study, parts: Parts, earlier: StoredStudy) -> list[_Comparison]:
    """A comparison for each view in which the two have a row in common."""
    comparisons, seen = list[_Comparison](), set[bytes]()
    for view, keys in zip(earlier.facts.views, earlier.keys, strict=True):
        if (own := study.keys(view)) is None:
            continue
        # Of rows that are alike, those in the same part are paired first.
        places = _pair(keys + earlier.parts, own + parts)
        free = np.ones(len(own), bool)
        free[places[places >= 0]] = False
        rest = _pair(keys[places < 0], own[free])
        places[places < 0] = np.append(np.flatnonzero(free), -1)[rest]
        if (places >= 0).any() and places.tobytes() not in seen:
            comparisons.append(_Comparison(study, earlier, places, is_fullest=not seen))
            seen.add(places.tobytes())
    return comparisons


def _pair(keys: Hashes, others: Hashes) -> Ids:
    """For each of `keys`, the place of an equal one among `others`, or -1. None serves twice."""
    order, other_order = np.argsort(keys), np.argsort(others)
    keys, others = keys[order], others[other_order]
    found = np.searchsorted(others, keys) + np.arange(len(keys)) - np.searchsorted(keys, keys)
    is_equal = found < len(others)
    is_equal[is_equal] = others[found[is_equal]] == keys[is_equal]
    places = np.full(len(keys), -1)
    places[order[is_equal]] = other_order[found[is_equal]]
    return places
