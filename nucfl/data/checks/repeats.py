"""Rows that occur twice, so that a model would be measured on what it was trained on."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dataset import Dataset
from nucfl.data.storage.rows import Rows, chunks
from nucfl.errors import InputError


def note_repeats(dataset: Dataset) -> Dataset:
    """Point out copies of rows, unless the inputs take so few values that chance explains them."""
    if dataset.groups is not None or len(dataset) < 20:
        return dataset
    copies = _count_copies(_contents(dataset))
    if copies < max(3, len(dataset) / 50):
        return dataset
    if dataset.x.ndim == 2 and copies < 10 * _count_chance_copies(np.array(dataset.x)):
        return dataset
    return dataset.note(
        f"{copies:,} of {len(dataset):,} rows are duplicates of others. Copies fall on both sides "
        "of a split, which flatters every figure and promise. Remove them, or set data.group."
    )


def compare_with_test(training: Sequence[Dataset], test: Dataset, named: bool) -> list[str]:
    """A note if a test set overlaps the training data. One `named` by mistake is refused."""
    if test.groups is not None:
        ids = [rows.groups for rows in training if rows.groups is not None]
        if ids and (shared := len(np.intersect1d(np.concatenate(ids), test.groups))):
            raise InputError(
                f"The test set in {test.origin} shares {shared:,} of its groups (data.group) with "
                "the rows that are trained on. Keep each group on one side."
            )
    names = sorted({c.name for c in test.columns} & {c.name for c in training[0].columns})
    tested, seen = _hash_inputs(test, names), np.zeros(len(test), dtype=bool)
    varied = len(np.unique(tested)) >= max(20, 0.9 * len(test))
    for rows in training:
        own = _hash_inputs(rows, names)
        same = np.array_equal(np.sort(own), np.sort(tested))
        seen |= np.isin(tested, own)
        inside = varied and (seen.all() or (len(own) >= 20 and np.isin(own, tested).all()))
        if named and (same or inside):
            raise InputError(
                f"data.test_source: {test.origin} holds the rows that are trained on. Name other "
                "rows, or remove it so that each site keeps some back."
            )
    if not varied or seen.sum() < max(3, len(test) / 50):
        return []
    return [
        f"{seen.sum():,} of the {len(test):,} test rows are duplicates of the sites' rows, which "
        "flatters every figure. Remove them from the test set."
    ]


def compare_sites(sites: Mapping[str, Dataset]) -> list[str]:
    """A note for each simulated site that holds part of an earlier one's rows.

    The server finds whole copies by itself, and groups keep shared rows on one side of a split.
    """
    notes, earlier, first_site = [], dict[str, NDArray[np.int64]](), dict[int, str]()
    for name, rows in sites.items():
        own = np.unique(_hash_inputs(rows, sorted(column.name for column in rows.columns)))
        if rows.groups is not None or len(own) < max(20, 0.98 * len(rows)):
            continue  # rows that repeat within a site may well repeat between sites
        shared = Counter(first_site.setdefault(row, name) for row in own.tolist())
        notes += [
            f"{count:,} of the {len(rows):,} rows of {name} are also rows of {other}. One's test "
            "rows may be the other's training rows, which flatters every figure and promise."
            for other, count in shared.items()
            if other != name and 4 * count > len(own) and not np.array_equal(own, earlier[other])
        ]
        earlier[name] = own
    return notes


def fingerprint_rows(parts: Sequence[Dataset], salt: str) -> str:
    """Equal at two sites that hold the same rows, whatever their split and the order of their rows
    and columns."""
    names = [column.name for column in parts[0].columns] if parts[0].keys is None else []
    order = np.argsort(names) if names else ...
    checksums = [
        zlib.crc32(row[order].tobytes(), int(label))
        for part in parts
        for row, label in zip(chain.from_iterable(chunks(_contents(part))), part.y, strict=True)
    ]
    return hashlib.sha256(salt.encode() + np.sort(checksums).tobytes()).hexdigest()


def _hash_inputs(dataset: Dataset, names: Iterable[str]) -> NDArray[np.int64]:
    """Equal for equal rows of two files, whatever the order of their columns and categories."""
    if dataset.keys is not None or not dataset.columns:
        return _hash_rows(_contents(dataset))
    places = {column.name: place for place, column in enumerate(dataset.columns)}
    x = np.asarray(dataset.x)[:, [places[name] for name in names if name in places]].astype(
        np.float64
    )
    for values, name in zip(x.T, (name for name in names if name in places), strict=True):
        column, filled = dataset.columns[places[name]], ~np.isnan(values)
        if column.categories:
            hashes = np.array([hash(category) for category in column.categories], np.float64)
            values[filled] = hashes[np.searchsorted(column.codes, values[filled])]
    return _hash_rows(np.where(np.isnan(x), np.inf, x))


def _contents(dataset: Dataset) -> Rows:
    return dataset.x if dataset.keys is None else dataset.keys


def _hash_rows(x: Rows) -> NDArray[np.int64]:
    return np.array([hash(row.tobytes()) for chunk in chunks(x) for row in chunk], dtype=np.int64)


def _count_copies(x: Rows) -> int:
    return len(x) - len(np.unique(_hash_rows(x)))


def _count_chance_copies(x: NDArray[Any]) -> int:
    """The copies that are left once the most varied feature is shuffled, which parts true ones."""
    richest = np.argmax([len(np.unique(values)) for values in x.T])
    np.random.default_rng(0).shuffle(x[:, richest])
    return _count_copies(x)
