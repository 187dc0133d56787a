"""Data that is already arrays: .npz files and MNIST's idx format."""

import gzip
import logging
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset, NewDataset, SourceSplit
from nucfl.data.findings import data_error, malformed, too_large
from nucfl.data.schema import naming
from nucfl.data.schema.conform import compact
from nucfl.data.schema.schema import MAX_CLASSES, MAX_VALUES_PER_ROW, Schema
from nucfl.errors import InputError, listing

MAX_ARRAY_BYTES = 16 * 2**30
CONTINUOUS = "A continuous outcome is not supported."
SEVERAL_FINDINGS = "Several findings take a table or manifest, with a list as data.label."
_CUT_THEM = f"{CONTINUOUS} Cut it into a few classes before saving it."
# zipfile raises RuntimeError for a password or an unknown compression.
BAD_ARCHIVE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, gzip.BadGzipFile)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
# The keys of each split are ours, then MedMNIST's, then Keras's.
_INPUTS = {"train": ("x", "X", "train_images", "x_train"), "test": ("test_images", "x_test")}
_LABELS = {"train": ("y", "Y", "train_labels", "y_train"), "test": ("test_labels", "y_test")}
_INPUTS["val"], _LABELS["val"] = ("val_images", "x_val"), ("val_labels", "y_val")

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class NamedArrays:
    """Named arrays, each read when it is asked for."""

    path: Path | str
    loaders: dict[str, Callable[[], NDArray[Any]]]

    def find(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self.loaders), None)

    def has(self, split: SourceSplit) -> bool:
        return self.find(*_INPUTS[split], *_LABELS[split]) is not None

    def load(self, key: str) -> NDArray[Any]:
        return self.loaders[key]()


def open_npz(path: Path) -> NamedArrays:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except BAD_ARCHIVE as error:
        raise malformed(path, "is not an .npz file, or is cut short. Use numpy.savez.") from error
    if sum(member.file_size for member in members) > MAX_ARRAY_BYTES:
        raise too_large(path, f"{MAX_ARRAY_BYTES // 2**30} GiB, unpacked")
    keys = [member.filename.removesuffix(".npy") for member in members]
    sizes = zip(keys, (member.file_size for member in members), strict=True)
    return NamedArrays(path, {key: partial(load_array, path, key, size) for key, size in sizes})


def open_folder(folder: Path) -> NamedArrays | None:
    """A folder's idx files, or its train.npz and test.npz, under MedMNIST's keys."""
    loaders: dict[str, Callable[[], NDArray[Any]]] = {}
    for prefix, split in (("train", "train"), ("t10k", "test"), ("test", "test")):
        for content in ("images", "labels"):
            files = sorted(folder.glob(f"*{prefix}-{content}[-.]idx*"))
            files = [file for file in files if file.is_file() and not file.name.startswith(".")]
            if len({file.name.removesuffix(".gz") for file in files}) > 1:
                raise malformed(folder, f"has several idx files of {split} {content}. Keep one.")
            if files:
                loaders[f"{split}_{content}"] = partial(read_idx, files[0])
    for name in ("writers.npz", "train.npz"):
        if (folder / name).exists():
            loaders |= open_npz(folder / name).loaders
    roles = dict.fromkeys(_INPUTS["train"], "images") | dict.fromkeys(_LABELS["train"], "labels")
    for split in ("test", "val"):
        if (path := folder / f"{split}.npz").exists():
            own = open_npz(path).loaders
            loaders |= {f"{split}_{roles.get(key, key)}": load for key, load in own.items()}
    return NamedArrays(folder, loaders) if loaders else None


def read_arrays(arrays: NamedArrays, split: SourceSplit, options: ReadOptions) -> Dataset:
    """The training or the test rows. A plain x and y count as training rows."""
    x, y = arrays.find(*_INPUTS[split]), arrays.find(*_LABELS[split])
    if x is None or y is None:
        has_test_set = arrays.find(*_INPUTS["test"]) and arrays.find(*_LABELS["test"])
        if has_test_set and not arrays.has(split):
            raise malformed(arrays.path, "holds a test set but no training rows.")
        needs = "the arrays x and y (or MedMNIST's train_images and train_labels)"
        raise malformed(arrays.path, f"holds {listing(arrays.loaders)}, but needs {needs}.")
    listed = arrays.find(f"{split}_classes", "classes")
    classes = [naming.tidy(text) for text in _decode(arrays.load(listed))] if listed else None
    dataset = from_arrays(arrays.load(x), arrays.load(y), str(arrays.path), classes)
    has_plain_names = x in ("x", "X") or (split, options.named_group) == ("train", "writer")
    if writers := _read_per_row(arrays, "writer", split, len(dataset), has_plain_names):
        dataset = replace(dataset, site_ids=writers[0], site_names=writers[1])
    groups = _read_groups(arrays, options.named_group, split, len(dataset), split == "train")
    return replace(dataset, groups=groups).relabel(options.label_map)


def load_inputs(arrays: NamedArrays) -> tuple[NDArray[Any], SourceSplit]:
    """The inputs that a finished model is to predict, and the split that they belong to."""
    only = list(arrays.loaders) if len(arrays.loaders) == 1 else []
    if not (key := arrays.find("test_images", "x", "X", "x_test", *only)):
        raise InputError(f"{arrays.path} holds {listing(arrays.loaders)}. Save the inputs as x.")
    if key not in _INPUTS["test"]:
        return arrays.load(key), "train"
    log.info(f"Predicting the test set of {arrays.path}.")
    return arrays.load(key), "test"


def label_new_arrays(
    rows: NewDataset, arrays: NamedArrays, split: SourceSplit, options: ReadOptions, schema: Schema
) -> NewDataset:
    """Add whatever labels and groups lie beside the inputs."""
    if not arrays.find(*_LABELS[split]):
        return replace(
            rows, groups=_read_groups(arrays, options.named_group, split, len(rows), True)
        )
    labelled = read_arrays(arrays, split, options)
    places = naming.match_classes(labelled.classes, [str(k) for k in range(len(schema.classes))])
    named = naming.match_classes(labelled.classes, schema.classes)
    if schema.declared and not labelled.declared and named.min() < 0 <= places.min():
        # The file lacks the training file's `classes`, into which its numbers are indices.
        labelled = replace(labelled, classes=[schema.classes[place] for place in places])
    return replace(rows, y=labelled.match_labels(schema), groups=labelled.groups)


def _read_groups(
    arrays: NamedArrays, group: str | None, split: SourceSplit, rows: int, plain: bool
) -> NDArray[np.int64] | None:
    found = _read_per_row(arrays, group, split, rows, plain) if group else None
    return naming.hash_ids(found[1])[found[0]] if found else None


def _read_per_row(
    arrays: NamedArrays, name: str, split: SourceSplit, rows: int, plain: bool
) -> tuple[NDArray[np.int64], list[str]] | None:
    """Each row's index and the distinct values. With `plain`, the key need not name its split."""
    if not (key := arrays.find(f"{split}_{name}", f"{name}_{split}", *([name] if plain else []))):
        return None
    values = arrays.load(key)
    if values.shape not in ((rows,), (rows, 1)):
        raise malformed(arrays.path, f"has {rows} rows, but {key}s of shape {values.shape}.")
    distinct, index = np.unique_inverse(values.reshape(-1))
    return index, [naming.tidy(text) for text in _decode(distinct)]


def from_arrays(
    x: NDArray[Any], y: NDArray[Any], origin: str, classes: Sequence[str] | None = None
) -> Dataset:
    if not 2 <= x.ndim <= 4 or not 0 < math.prod(x.shape[1:]) <= MAX_VALUES_PER_ROW:
        raise malformed(
            origin,
            f"has inputs of shape {x.shape}. It needs (rows, features), (rows, height, width) or "
            f"that with a channel axis, and at most {MAX_VALUES_PER_ROW:,} values a row.",
        )
    if y.shape not in ((len(x),), (len(x), 1)):
        needs = "It needs one label a row (for one-hot labels, save y.argmax(1))."
        if y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all():
            # With argmax, a row would lose all but its first finding.
            needs = SEVERAL_FINDINGS if (y.sum(1) > 1).any() else needs
        raise malformed(origin, f"has {len(x)} inputs but labels of shape {y.shape}. {needs}")
    if not len(x):
        raise data_error("too-few-rows", f"{origin} has no rows.")
    labels, names = index_labels(y.reshape(-1), classes, origin)
    return Dataset(compact(x, origin), labels, names, origin, declared=classes is not None)


def index_labels(
    y: NDArray[Any], declared: Sequence[str] | None, origin: str
) -> tuple[NDArray[np.int64], list[str]]:
    """The index of each label among the classes, and the classes."""
    values, index = np.unique_inverse(y)
    if y.dtype.kind in "biuf" and (np.abs(values) < 2.0**53).all() and not (values % 1).any():
        values = values.astype(np.int64)
    elif y.dtype.kind not in "US":
        problem = f"{origin} has labels that are not whole numbers or text."
        is_measured = y.dtype.kind == "f" and np.isfinite(values).all()
        raise data_error("bad-labels", f"{problem} {_CUT_THEM}" if is_measured else problem)
    if len(values) > MAX_CLASSES and values.dtype.kind == "i":
        problem = f"has labels past the limit of {MAX_CLASSES:,} classes, as measurements would be."
        raise data_error("bad-labels", f"{origin} {problem} {_CUT_THEM}")
    if max(len(values), len(declared or ())) > MAX_CLASSES:
        raise too_large(origin, f"{MAX_CLASSES:,} classes")
    written = _decode(values)
    names = [naming.tidy(text) for text in written]
    if values.dtype.kind in "US" and (pair := naming.find_merged_codes(written)):
        problem = f"has the labels {written[pair[0]]} and {written[pair[1]]}."
        raise data_error("bad-labels", f"{origin} {problem} {naming.MERGED_CODES}")
    classes = naming.in_order(names) if declared is None else list(declared)
    if len(set(classes)) < len(classes):
        raise data_error("bad-labels", f"{origin} lists a class twice in `classes`.")
    by_place = declared is not None and values.dtype.kind == "i"
    places = naming.match_classes(
        names, [str(k) for k in range(len(classes))] if by_place else classes
    )
    if (places < 0).any():
        raise data_error(
            "bad-labels",
            f"{origin} has the labels {listing(np.array(names)[places < 0])}. A label is a name "
            f"in `classes`, or a place in it from 0 to {len(classes) - 1}.",
        )
    return places[index], classes


def _decode(values: NDArray[Any]) -> list[str]:
    items = values.reshape(-1).tolist()
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in items]


def require_memory(size: int) -> None:
    """Raise MemoryError unless this many bytes can be had. None is touched, so it costs nothing."""
    np.empty(size + 2**24, np.uint8)


def load_array(path: Path, key: str | None = None, size: int | None = None) -> NDArray[Any]:
    """One array of an .npz file, of `size` bytes, or without `key` the array of an .npy file."""
    if (size := path.stat().st_size if size is None else size) > MAX_ARRAY_BYTES:
        raise too_large(path, f"{MAX_ARRAY_BYTES // 2**30} GiB")
    # With room for all that the file holds, only a damaged header can ask for too much.
    require_memory(size)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return np.asarray(loaded if key is None else loaded[key])
    except (*BAD_ARCHIVE, struct.error, TokenError, MemoryError) as error:
        raise malformed(
            path,
            f"has an array{f' `{key}`' if key else ''} that is damaged or holds Python objects, "
            "which are never unpickled. Save numbers, or text with .astype(str).",
        ) from error


def read_idx(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if packed else path.open("rb") as stream:
            code, axes = struct.unpack(">xxBB", stream.read(4))
            shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
            size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
            if size <= MAX_ARRAY_BYTES:
                # Reading one byte too many makes a file that is too long fail to reshape.
                return np.frombuffer(stream.read(size + 1), _IDX_TYPES[code]).reshape(shape)
    except (*BAD_ARCHIVE, struct.error, KeyError) as error:
        raise malformed(path, "is not an idx file, or is cut short. Fetch it again.") from error
    raise too_large(path, f"{MAX_ARRAY_BYTES // 2**30} GiB, unpacked")
