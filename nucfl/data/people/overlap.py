"""Rows and people that a simulation's sites share with each other, or with its test set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nucfl.config.data import NO_GROUP, ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, Mend, Stop, is_confirmed
from nucfl.data.people.copies import RowHashes
from nucfl.data.people.grouping import COPIES
from nucfl.data.people.signs import BLANK, Ids, as_groups, count, join
from nucfl.data.schema.naming import hash_ids
from nucfl.errors import listing

_FEWEST_DISTINCT = 10  # two sites may hold fewer rows than this in common by chance


def find_equal_sites(sites: Mapping[str, Dataset]) -> Iterator[Finding]:
    alike: dict[bytes, list[str]] = {}
    for name, rows in sites.items():
        if count(own := RowHashes(rows).ids) >= _FEWEST_DISTINCT:
            labelled = own ^ hash_ids(rows.classes)[rows.y]
            alike.setdefault(np.sort(labelled).tobytes(), []).append(name)
    for names in alike.values():
        if len(names) > 1:
            problem = "hold the same rows, which would count as many times. Give each site its own."
            yield Stop(f"{listing(names)} {problem}", subject=COPIES)


def join_sites(
    sites: dict[str, Dataset], options: ReadOptions
) -> tuple[dict[str, Dataset], list[Finding]]:
    """Copies of a row at several sites get one group, and so fall on the same side at each."""
    gives_way = options.group == NO_GROUP or options.is_private or is_confirmed(COPIES, options)
    if gives_way or len(sites) < 2:
        return sites, []
    hashes, sizes = RowHashes(*sites.values()), [len(rows) for rows in sites.values()]
    if (copies := hashes.copies(np.repeat(np.arange(len(sites)), sizes))) is None:
        return sites, []
    known = np.concatenate([_known_ids(rows) for rows in sites.values()])
    # Patients whose ids agree are on one side already, as they are at real sites.
    if hashes.copies(np.where(known == BLANK, np.arange(len(known)), known)) is None:
        return sites, []
    groups = join(np.where(known == BLANK, hashes.singles(), known), copies)
    parts = np.split(as_groups(groups), np.cumsum(sizes)[:-1])
    joined = {
        name: replace(rows, groups=own, grouped_by=(*rows.grouped_by, "all their inputs"))
        for (name, rows), own in zip(sites.items(), parts, strict=True)
    }
    return joined, [Mend("Some rows are at several sites, and fall on the same side at each.")]


def _known_ids(rows: Dataset) -> Ids:
    ids = rows.ids if rows.groups is None else rows.groups
    return np.full(len(rows), BLANK) if ids is None else ids


def separate_test_set(
    training: Sequence[Dataset], test: Dataset, options: ReadOptions, is_named: bool
) -> tuple[Dataset, list[Finding]]:
    """The test set without the rows that are trained on. If it `is_named`, it may be the wrong
    file, and is no part of a published set."""
    prefix, ids = f"The test set in {test.origin} ", [rows.ids for rows in training]
    if test.ids is not None and all(own is not None for own in ids):
        trained = np.concatenate([own for own in ids if own is not None])
        shared = np.intersect1d(trained, test.ids[test.ids != BLANK])
        if options.named_group and len(shared):
            problem = f"shares {len(shared):,} of its groups (data.group) with the rows that are"
            return test, [
                Stop(f"{problem} trained on. Keep each group on one side.", prefix=prefix)
            ]
        if len(shared) and not all(_counts_rows(rows) for rows in (*training, test)):
            problem = (
                f"shares {len(shared):,} of its patients' ids with the rows that are trained on, "
                "which would make every metric look too good. Keep each patient on one side, or "
                "confirm `test` if the two files give the same ids to different people."
            )
            if not is_confirmed("test", options):
                return test, [Stop(problem, prefix=prefix, subject="test")]
        elif not len(shared) and test.columns:  # they are other people, with equal values
            return test, []

    hashes, sizes = RowHashes(*training, test), [len(rows) for rows in training]
    *parts, tested = np.split(hashes.ids, np.cumsum(sizes))
    is_seen = np.isin(tested, hashes.ids[: sum(sizes)])
    is_varied = count(tested) >= max(20, 0.9 * len(test))
    is_inside = is_varied and (
        is_seen.all() or any(len(own) >= 20 and np.isin(own, tested).all() for own in parts)
    )
    is_same = any(np.array_equal(np.sort(own), np.sort(tested)) for own in parts)
    problem = "holds the rows that are trained on. Name other rows, or remove it so that each site"
    stop = Stop(f"{problem} keeps some back.", prefix=f"data.test_source: {test.origin} ")
    if is_named and (is_same or is_inside):
        return test, [stop]
    if options.group == NO_GROUP or is_confirmed(COPIES, options) or not is_seen.any():
        return test, []
    copies = hashes.copies(np.repeat([0, 1], [sum(sizes), len(test)]))
    if copies is None:
        return test, []
    if (is_copy := is_seen & (copies[sum(sizes) :] != BLANK)).all():
        return test, [replace(stop, prefix=prefix, subject=COPIES)]
    left_out = f"{is_copy.sum():,} of the {len(test):,} test rows are copies of training rows"
    return test.take(np.flatnonzero(~is_copy)), [Mend(f"{left_out}, and are left out.")]


def _counts_rows(rows: Dataset) -> bool:
    """Whether the ids merely number a file's rows, so that any two files share some."""
    assert rows.ids is not None
    numbers = hash_ids(map(str, range(len(rows) + 1)))
    return count(rows.ids) == len(rows) and bool(np.isin(rows.ids, numbers).all())
