"""Checks for rows and people that recur, so that a model is tested on what it was trained on."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.arrays import NamedArrays
from nucfl.data.checks import ParsedSource
from nucfl.data.checks.identifiers import names_person, repeats_like_people
from nucfl.data.dataset import Dataset, NewDataset
from nucfl.data.findings import Finding, Note, Stop
from nucfl.data.images.folders import group_folders, ungrouped_image
from nucfl.data.schema.floors import count_holders
from nucfl.data.schema.naming import MISSING, column_key, hash_ids
from nucfl.data.storage import Rows, chunks
from nucfl.errors import InputError, suggestion

if TYPE_CHECKING:
    from nucfl.data.tables.table import Table

_FEW_VALUES = 10  # so few name kinds of thing, and not people
_OPTIMISTIC = "which makes every metric and guarantee look too good"


def check_groups_found(source: ParsedSource) -> Iterator[Finding]:
    """The readers pass over a data.group that is not there, because a test set needs none."""
    group, dataset = source.options.group, source.dataset
    if not group or dataset.groups is not None or (source.table and source.table.find(group)):
        return
    if source.table:
        yield source.table.lacks_column(group, "data.group").stop
    elif source.arrays:
        hint = suggestion(group, source.arrays.loaders)
        problem = f"has no array {group}, which data.group names. {hint}"
        yield Stop(problem, "missing-column", "data.group", prefix=f"{dataset.origin} ")
    else:
        yield ungrouped_image(np.asarray(dataset.x)[0]).stop


def check_ungrouped_ids(source: ParsedSource) -> Iterator[Finding]:
    """Without data.group, a column, an array or folders may still show whose each row is."""
    if source.options.group:
        return
    risk = f"one can fall on both sides of a split, {_OPTIMISTIC}"
    if source.table:
        for cells in filter(repeats_like_people, source.ignored):
            yield Note(
                f"The ignored column {cells.heading} repeats ({len(cells.values):,} values in "
                f"{len(cells.index):,} rows). If it names patients, {risk}. "
                f'Set data.group = "{cells.heading}".'
            )
    elif source.arrays:
        if key := _find_repeated_array(source.arrays, len(source.dataset)):
            yield Note(f'The array {key} repeats. Set data.group = "{key}".')
    else:
        folders = list(filter(None, group_folders(source.dataset)))
        if 2 * len(folders) > len(source.dataset) and 3 < len(set(folders)) < len(folders):
            yield Note(
                f"The images lie in {len(set(folders)):,} subfolders of their classes. If each is "
                f'a patient\'s, {risk}. Set data.group = "folder".'
            )


def find_patients(source: ParsedSource) -> NDArray[np.int64] | None:
    """Whose each row is, if the file shows that, and data.group does not keep their rows together.

    The floors count people, and a server must not undo them by naming no group, or another one.
    """
    group, own, groups = source.options.group, source.own.group, source.dataset.groups
    own = None if own == group else own
    if group and names_person(column_key(group)) and not own:
        return None
    ids = None
    if source.table:
        ids = _read_patient_column(source, source.table, own)
    elif source.arrays:
        if key := _find_repeated_array(source.arrays, len(source.dataset), also=own):
            ids = np.unique_inverse(source.arrays.load(key).ravel())[1]
    elif all(folders := group_folders(source.dataset)) and len(set(folders)) > _FEW_VALUES:
        ids = hash_ids(folders)
    if ids is None or groups is None:
        return ids
    return ids if count_holders(ids, groups)[1].max() > 1 else None


def _read_patient_column(
    source: ParsedSource, table: "Table", own: str | None
) -> NDArray[np.int64] | None:
    group = table.find(source.options.group) if source.options.group else None
    many = [c for c in table.columns if len(c.values) > _FEW_VALUES and c is not group]
    named = [cells for cells in many if names_person(cells.name) or cells.name == "id"]
    # Under any other heading, an input is taken at its word. A file with no header has no words.
    unread = {*source.ignored, *(source.categories if table.rows_above is None else ())}
    others = [c for c in many if c in unread and (not group or len(c.values) < len(group.values))]
    cells = table.find(own) if own else None
    if not (cells := cells or next(filter(repeats_like_people, (*named, *others)), None)):
        return None
    is_blank = np.array(cells.spellings.str.lower().isin(MISSING), dtype=bool)[cells.index]
    return np.where(is_blank, np.arange(len(table)), hash_ids(cells.spellings)[cells.index])


def check_duplicates(source: ParsedSource) -> Iterator[Finding]:
    """Copies of rows are noted, unless the inputs take so few values that chance explains them."""
    dataset = source.finished
    if dataset.groups is not None or len(dataset) < 20:
        return
    copies = _count_copies(_contents(dataset))
    if copies < max(3, len(dataset) / 50):
        return
    if dataset.x.ndim != 2 or copies >= 10 * _count_chance_copies(np.array(dataset.x)):
        yield Note(
            f"{copies:,} of {len(dataset):,} rows are duplicates of others. Copies fall on both "
            f"sides of a split, {_OPTIMISTIC}. Remove them, or set data.group."
        )


def find_repeated_id(
    rows: NewDataset, arrays: NamedArrays | None, options: ReadOptions
) -> str | None:
    """The name of a column or an array that seems to say which new rows are one person's."""
    if arrays:
        return _find_repeated_array(arrays, len(rows), also="writer")
    others = (cells for cells in rows.unused if cells.name != column_key(options.label))
    return next((cells.heading for cells in others if repeats_like_people(cells)), None)


def _find_repeated_array(arrays: NamedArrays, rows: int, also: str | None = None) -> str | None:
    """An array that is named like a patient, or `also`, and that has one value in several rows."""
    for key in arrays.loaders:
        if key == also or names_person(column_key(key)):
            # It is no input, so one that cannot be read, such as pandas' text, harms nothing.
            with suppress(InputError):
                ids = arrays.load(key)
                if len(np.unique(ids)) < ids.size == rows:
                    return key
    return None


def compare_with_test(training: Sequence[Dataset], test: Dataset, named: bool) -> list[Finding]:
    """A test set may overlap the training rows. If it was `named`, it may be the wrong file."""
    if test.groups is not None:
        ids = [rows.groups for rows in training if rows.groups is not None]
        if ids and (shared := len(np.intersect1d(np.concatenate(ids), test.groups))):
            problem = f"shares {shared:,} of its groups (data.group) with the rows that are trained"
            prefix = f"The test set in {test.origin} "
            return [Stop(f"{problem} on. Keep each group on one side.", prefix=prefix)]
    names = sorted({c.name for c in test.columns} & {c.name for c in training[0].columns})
    tested, seen = _hash_inputs(test, names), np.zeros(len(test), dtype=bool)
    varied = len(np.unique(tested)) >= max(20, 0.9 * len(test))
    for rows in training:
        own = _hash_inputs(rows, names)
        same = np.array_equal(np.sort(own), np.sort(tested))
        seen |= np.isin(tested, own)
        inside = varied and (seen.all() or (len(own) >= 20 and np.isin(own, tested).all()))
        if named and (same or inside):
            advice = "Name other rows, or remove it so that each site keeps some back."
            prefix = f"data.test_source: {test.origin} "
            return [Stop(f"holds the rows that are trained on. {advice}", prefix=prefix)]
    if not varied or seen.sum() < max(3, len(test) / 50):
        return []
    problem = f"{seen.sum():,} of the {len(test):,} test rows are duplicates of the sites' rows"
    return [Note(f"{problem}, {_OPTIMISTIC}. Remove them from the test set.")]


def compare_sites(sites: Mapping[str, Dataset]) -> Iterator[Finding]:
    """A simulated site may hold part of an earlier one's rows.

    The server finds whole copies by itself, and groups keep shared rows on one side of a split.
    """
    earlier, first_site = dict[str, NDArray[np.int64]](), dict[int, str]()
    for name, rows in sites.items():
        own = np.unique(_hash_inputs(rows, sorted(column.name for column in rows.columns)))
        if rows.groups is not None or len(own) < max(20, 0.98 * len(rows)):
            continue  # rows that repeat within a site may well repeat between sites
        shared = Counter(first_site.setdefault(row, name) for row in own.tolist())
        for other, count in shared.items():
            if other != name and 4 * count > len(own) and not np.array_equal(own, earlier[other]):
                yield Note(
                    f"{count:,} of the {len(rows):,} rows of {name} are also rows of {other}. "
                    f"One's test rows may be the other's training rows, {_OPTIMISTIC}."
                )
        earlier[name] = own


def fingerprint_rows(splits: Sequence[Dataset], salt: str) -> str:
    """A hash that is equal for the same rows, whatever their split and their order."""
    names = [column.name for column in splits[0].columns] if splits[0].keys is None else []
    order = np.argsort(names) if names else ...
    checksums = [
        zlib.crc32(row[order].tobytes(), int(label))
        for rows in splits
        for row, label in zip(chain.from_iterable(chunks(_contents(rows))), rows.y, strict=True)
    ]
    return hashlib.sha256(salt.encode() + np.sort(checksums).tobytes()).hexdigest()


def _hash_inputs(dataset: Dataset, names: Iterable[str]) -> NDArray[np.int64]:
    """A hash of each row, which does not depend on the order of columns and categories."""
    if dataset.keys is not None or not dataset.columns:
        return _hash_rows(_contents(dataset))
    places = {column.name: place for place, column in enumerate(dataset.columns)}
    chosen = [places[name] for name in names if name in places]
    x = np.asarray(dataset.x)[:, chosen].astype(np.float64)
    for values, place in zip(x.T, chosen, strict=True):
        column, filled = dataset.columns[place], ~np.isnan(values)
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
    """The copies that chance gives. Shuffling the most varied feature breaks up real duplicates."""
    richest = np.argmax([len(np.unique(values)) for values in x.T])
    np.random.default_rng(0).shuffle(x[:, richest])
    return _count_copies(x)
