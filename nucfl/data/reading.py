"""Any supported file or folder as a Dataset."""

import logging
from pathlib import Path
from typing import Protocol

import numpy as np

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.arrays import Arrays, read_arrays
from nucfl.data.checks.repeats import note_repeats
from nucfl.data.checks.screening import note_personal_classes, refuse_personal
from nucfl.data.dataset import Dataset, Part
from nucfl.data.declared import apply_declarations
from nucfl.data.faults import malformed
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.folders import Images, note_scans, read_images
from nucfl.data.images.thumbnails import decode_thumbnails
from nucfl.data.memory import InMemory
from nucfl.data.sources import open_source
from nucfl.data.tables.header import training_header
from nucfl.runtime.seeds import derive_rng

log = logging.getLogger("nucfl")


class Preparer(Protocol):
    def prepare(self, dataset: Dataset, reading: ReadOptions) -> Dataset:
        """Turn texts, image files or pixels into the rows that the model takes."""


class CheckOnly:
    """Stands in for a backbone that is not at hand, to find the faults in a site's files."""

    def prepare(self, dataset: Dataset, reading: ReadOptions) -> Dataset:
        if dataset.kind == "images":
            paths, window = np.asarray(dataset.x), reading.bounds.get(PIXELS)
            ImageFiles(paths, dataset.origin, window, dataset.keys).verify()
        return dataset


def read_dataset(
    path: Path,
    reading: ReadOptions,
    backbone: Preparer | None = None,
    own: ReadOptions | None = None,
) -> Dataset:
    """A site's rows. The limit takes no run's seed, so a site holds the same rows in every run.

    `reading` may be a server's. `own` holds what the data's owner has set.
    """
    dataset = read_training_rows(path, reading, for_backbone=bool(backbone))
    refuse_personal(dataset, own)
    for note in dataset.notes:
        log.warning(f"{path}: {note}")
    return prepare(limit_rows(dataset, reading.limit, seed=0), reading, backbone)


def read_training_rows(
    path: Path | InMemory, reading: ReadOptions, at_site: bool = True, for_backbone: bool = False
) -> Dataset:
    """With `at_site`, names that could identify a person are refused."""
    dataset = read_part(path, reading, "train", at_site, for_backbone)
    if dataset is None:
        raise malformed(path, "holds a test set but no training rows.")
    if at_site and dataset.kind != "table" and not dataset.declared:
        dataset = note_personal_classes(dataset)
    return note_repeats(dataset) if at_site else dataset


def read_test_set(path: Path, reading: ReadOptions, backbone: Preparer | None = None) -> Dataset:
    """Rows that stay on the server: the path's test part if it has one, or else all of it."""
    test = read_part(path, reading, "test", False, bool(backbone))
    test = test or read_training_rows(path, reading, False, bool(backbone))
    return prepare(test, reading, backbone)


def read_part(
    path: Path | InMemory,
    reading: ReadOptions,
    part: Part,
    at_site: bool = False,
    for_backbone: bool = False,
) -> Dataset | None:
    """With `for_backbone`, image files stay as paths, and the rows are yet to be prepared."""
    if part == "test" and (
        isinstance(path, InMemory) or (path.is_file() and path.suffix.lower() != ".npz")
    ):
        return None
    with open_source(path, training_header(reading), reading) as source:
        if isinstance(source, Arrays):
            dataset = read_arrays(source, part, reading.group, at_site)
            dataset = dataset and dataset.relabel(reading.label_map)
        elif isinstance(source, Images):
            dataset = read_images(source, part, reading, at_site)
            dataset = dataset and dataset.relabel(reading.label_map)
        else:
            from nucfl.data.tables.labelled import read_table

            dataset = read_table(source, reading, at_site)
    if dataset and dataset.kind == "images":
        dataset = note_scans(dataset, reading)
        dataset = dataset if for_backbone else decode_thumbnails(dataset, reading)
    return dataset and apply_declarations(dataset, reading, for_backbone or bool(reading.text))


def prepare(dataset: Dataset, reading: ReadOptions, backbone: Preparer | None) -> Dataset:
    return backbone.prepare(dataset, reading) if backbone else dataset


def limit_rows(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    if limit is None or limit >= len(dataset):
        return dataset
    return dataset.take(np.sort(derive_rng(seed, "limit").permutation(len(dataset))[:limit]))
