"""Any supported file or folder as a Dataset."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from nucfl.config.data import BUILT_IN_DATA, PIXELS, ReadOptions
from nucfl.data import arrays
from nucfl.data.arrays import NamedArrays, read_arrays
from nucfl.data.checks.repeats import note_repeats
from nucfl.data.checks.screening import note_personal_classes, refuse_personal
from nucfl.data.dataset import Dataset, SourceSplit
from nucfl.data.findings import data_error, malformed
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.folders import ImageFolder, note_scans, read_images
from nucfl.data.images.pictures import is_image_file
from nucfl.data.images.resizing import decode_thumbnails
from nucfl.data.memory import InMemory
from nucfl.data.schema.declared import apply_declarations
from nucfl.data.tables.header import Header, training_header
from nucfl.errors import suggestion
from nucfl.runtime.seeds import derive_rng

if TYPE_CHECKING:
    from nucfl.data.tables.table import Table

log = logging.getLogger("nucfl")


class Preparer(Protocol):
    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        """Turn texts, image files or pixels into the rows that the model takes."""


class CheckOnly:
    """Stands in for a backbone that is not at hand, to find the faults in a site's files."""

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        if dataset.kind == "images":
            paths, window = np.asarray(dataset.x), options.bounds.get(PIXELS)
            ImageFiles(paths, dataset.origin, window, dataset.keys).verify()
        return dataset


def read_site(
    path: Path,
    options: ReadOptions,
    backbone: Preparer | None = None,
    own: ReadOptions | None = None,
) -> Dataset:
    """A site's rows. The limit takes no run's seed, so a site holds the same rows in every run.

    `reading` may be a server's. `own` holds what the data's owner has set.
    """
    dataset = read_training_rows(path, options, for_backbone=bool(backbone))
    refuse_personal(dataset, own)
    for note in dataset.notes:
        log.warning(f"{path}: {note}")
    return prepare(limit_rows(dataset, options.limit, seed=0), options, backbone)


def read_training_rows(
    path: Path | InMemory, options: ReadOptions, at_site: bool = True, for_backbone: bool = False
) -> Dataset:
    """With `at_site`, names that could identify a person are refused."""
    dataset = read_part(path, options, "train", at_site, for_backbone)
    if dataset is None:
        raise malformed(path, "holds a test set but no training rows.")
    if at_site and dataset.kind != "table" and not dataset.declared:
        dataset = note_personal_classes(dataset)
    return note_repeats(dataset) if at_site else dataset


def read_test_set(path: Path, options: ReadOptions, backbone: Preparer | None = None) -> Dataset:
    """Rows that stay on the server: the path's test part if it has one, or else all of it."""
    test = read_part(path, options, "test", False, bool(backbone))
    test = test or read_training_rows(path, options, False, bool(backbone))
    return prepare(test, options, backbone)


def read_part(
    path: Path | InMemory,
    options: ReadOptions,
    part: SourceSplit,
    at_site: bool = False,
    for_backbone: bool = False,
) -> Dataset | None:
    """With `for_backbone`, image files stay as paths, and the rows are yet to be prepared."""
    if part == "test" and (
        isinstance(path, InMemory) or (path.is_file() and path.suffix.lower() != ".npz")
    ):
        return None
    with open_source(path, training_header(options), options) as source:
        if isinstance(source, NamedArrays):
            dataset = read_arrays(source, part, options.group, at_site)
            dataset = dataset and dataset.relabel(options.label_map)
        elif isinstance(source, ImageFolder):
            dataset = read_images(source, part, options, at_site)
            dataset = dataset and dataset.relabel(options.label_map)
        else:
            from nucfl.data.tables.labelled import read_table

            dataset = read_table(source, options, at_site)
    if dataset and dataset.kind == "images":
        dataset = note_scans(dataset, options)
        dataset = dataset if for_backbone else decode_thumbnails(dataset, options)
    return dataset and apply_declarations(dataset, options, for_backbone or bool(options.text))


def prepare(dataset: Dataset, options: ReadOptions, backbone: Preparer | None) -> Dataset:
    return backbone.prepare(dataset, options) if backbone else dataset


def limit_rows(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    if limit is None or limit >= len(dataset):
        return dataset
    return dataset.take(np.sort(derive_rng(seed, "limit").permutation(len(dataset))[:limit]))


_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".p")


@contextmanager
def open_source(
    path: Path | InMemory, header: Header, options: ReadOptions
) -> Iterator["NamedArrays | ImageFolder | Table"]:
    """What the path holds. Arrays and images are read later, so use them inside the block."""
    if isinstance(path, InMemory):
        yield path.open(options)
        return
    try:
        if not path.exists():
            beside = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
            hint = suggestion(path.name, [*beside, *BUILT_IN_DATA])
            hint = hint if hint.startswith("Did") else "Check the path."
            raise data_error("unreadable", f"{path} does not exist. {hint}")
        yield _open(path, header, options)
    except OSError as error:
        message = f"Cannot read {error.filename or path}: {error.strerror or error}."
        raise data_error("unreadable", message) from error


def _open(path: Path, header: Header, options: ReadOptions) -> "NamedArrays | ImageFolder | Table":
    suffix = path.suffix.lower()
    if path.is_dir():
        return arrays.open_folder(path) or ImageFolder(path)
    if is_image_file(path):
        return ImageFolder(path)
    if suffix == ".npz":
        return arrays.open_npz(path)
    if suffix == ".npy":
        return NamedArrays(path, {"x": partial(arrays.load_array, path)})
    if re.search(r"[-.]idx\d", path.name):
        return NamedArrays(path, {"x": partial(arrays.read_idx, path)})
    if suffix in _PICKLES:
        raise malformed(path, "is a pickle, which is never opened. Save it with numpy.savez.")
    # Imported late, because pandas is slow to load and only tables need it.
    from nucfl.data.tables.formats import open_table

    return open_table(path, header, options)


def read(
    source: Path, options: ReadOptions, *, test: bool = False, backbone: Preparer | None = None
) -> Dataset:
    return (read_test_set if test else read_site)(source, options, backbone)
