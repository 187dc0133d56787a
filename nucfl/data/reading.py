"""Any supported file or folder as a Dataset."""

import logging
from pathlib import Path

import numpy as np

from nucfl.config.data import Reading
from nucfl.data.arrays import Arrays, read_arrays
from nucfl.data.dataset import Dataset, Part
from nucfl.data.declared import apply_declarations
from nucfl.data.faults import malformed
from nucfl.data.images import Images, read_images
from nucfl.data.memory import InMemory
from nucfl.data.repeats import note_repeats
from nucfl.data.screening import screen_classes
from nucfl.data.sources import open_source
from nucfl.data.tables.header import training_header
from nucfl.runtime.seeds import derive_rng

log = logging.getLogger("nucfl")


def read_dataset(path: Path, reading: Reading) -> Dataset:
    """A site's rows. The limit takes no run's seed, so a site holds the same rows in every run."""
    dataset = read_training_rows(path, reading)
    for note in dataset.notes:
        log.warning(f"{path}: {note}")
    return limit_rows(dataset, reading.limit, seed=0)


def read_training_rows(path: Path | InMemory, reading: Reading, at_site: bool = True) -> Dataset:
    """With `at_site`, names that could identify a person are refused."""
    dataset = read_part(path, reading, "train", at_site)
    if dataset is None:
        raise malformed(path, "holds a test set but no training rows.")
    if at_site and dataset.kind != "table" and not dataset.declared:
        screen_classes(dataset)
    return note_repeats(dataset) if at_site else dataset


def read_test_set(path: Path, reading: Reading) -> Dataset:
    """Rows that stay on the server: the path's test part if it has one, or else all of it."""
    return read_part(path, reading, "test") or read_training_rows(path, reading, at_site=False)


def read_part(
    path: Path | InMemory, reading: Reading, part: Part, at_site: bool = False
) -> Dataset | None:
    if part == "test" and (
        isinstance(path, InMemory) or (path.is_file() and path.suffix.lower() != ".npz")
    ):
        return None
    with open_source(path, training_header(reading), reading) as source:
        if isinstance(source, Arrays):
            dataset = read_arrays(source, part, reading.group, at_site)
        elif isinstance(source, Images):
            dataset = read_images(source, part, reading, at_site)
        else:
            from nucfl.data.tables.labelled import read_table

            return apply_declarations(read_table(source, reading, at_site), reading)
    return dataset and apply_declarations(dataset.relabel(reading.label_map), reading)


def limit_rows(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    if limit is None or limit >= len(dataset):
        return dataset
    return dataset.take(np.sort(derive_rng(seed, "limit").permutation(len(dataset))[:limit]))
