"""Data that is already arrays: .npz files and MNIST's idx format."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.checks.screening import names_person
from nucfl.data.dataset import Dataset, SourceSplit
from nucfl.data.findings import data_error, malformed, too_large
from nucfl.data.groups import hash_ids
from nucfl.data.schema.conform import compact
from nucfl.data.schema.names import (
    MERGED_CODES,
    column_key,
    find_merged_codes,
    in_order,
    match_classes,
    tidy,
)
from nucfl.data.schema.schema import MAX_CLASSES, MAX_VALUES_PER_ROW
from nucfl.errors import InputError, listing, suggestion

MAX_ARRAY_BYTES = 16 * 2**30
# zipfile raises RuntimeError for a password or an unknown compression.
BAD_ARCHIVE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, gzip.BadGzipFile)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
# Each part's keys: ours, then MedMNIST's, then Keras's.
_INPUTS = {"train": ("x", "X", "train_images", "x_train"), "test": ("test_images", "x_test")}
_LABELS = {"train": ("y", "Y", "train_labels", "y_train"), "test": ("test_labels", "y_test")}


@dataclass(frozen=True)
class NamedArrays:
    """Named arrays, each read when it is asked for."""

    path: Path | str
    loaders: dict[str, Callable[[], NDArray[Any]]]

    def find(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self.loaders), None)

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
    return NamedArrays(path, {key: partial(load_array, path, key) for key in keys})


def open_folder(folder: Path) -> NamedArrays | None:
    """A folder's idx files, or its train.npz and test.npz, under MedMNIST's keys."""
    loaders: dict[str, Callable[[], NDArray[Any]]] = {}
    for prefix, part in (("train", "train"), ("t10k", "test"), ("test", "test")):
        for content in ("images", "labels"):
            files = sorted(folder.glob(f"*{prefix}-{content}[-.]idx*"))
            files = [file for file in files if file.is_file() and not file.name.startswith(".")]
            if len({file.name.removesuffix(".gz") for file in files}) > 1:
                raise malformed(folder, f"has several idx files of {part} {content}. Keep one.")
            if files:
                loaders[f"{part}_{content}"] = partial(read_idx, files[0])
    for name in ("writers.npz", "train.npz"):
        if (folder / name).exists():
            loaders |= open_npz(folder / name).loaders
    if (folder / "test.npz").exists():
        test = open_npz(folder / "test.npz")
        roles = dict.fromkeys(_INPUTS["train"], "images") | dict.fromkeys(
            _LABELS["train"], "labels"
        )
        loaders |= {f"test_{roles.get(key, key)}": load for key, load in test.loaders.items()}
    return NamedArrays(folder, loaders) if loaders else None


def read_arrays(
    arrays: NamedArrays, part: SourceSplit, group: str | None, at_site: bool
) -> Dataset | None:
    """The training or the test rows. A plain x and y count as training rows."""
    held = {p: (arrays.find(*_INPUTS[p]), arrays.find(*_LABELS[p])) for p in _INPUTS}
    x, y = held[part]
    if x is None or y is None:
        if x is None and y is None and any(all(keys) for keys in held.values()):
            return None
        needs = "the arrays x and y (or MedMNIST's train_images and train_labels)"
        raise malformed(arrays.path, f"holds {listing(arrays.loaders)}, but needs {needs}.")
    listed = arrays.find(f"{part}_classes", "classes")
    classes = _texts(arrays.load(listed)) if listed else None
    dataset = from_arrays(arrays.load(x), arrays.load(y), str(arrays.path), classes)

    def find_beside(name: str) -> str | None:
        plain = [name] if part == "train" and (name == group or x in ("x", "X")) else []
        return arrays.find(f"{part}_{name}", f"{name}_{part}", *plain)

    if key := find_beside("writer"):
        site_ids, names = _read_per_row(arrays, key, len(dataset))
        dataset = replace(dataset, site_ids=site_ids, site_names=names)
    if group and (key := find_beside(group)):
        index, names = _read_per_row(arrays, key, len(dataset))
        dataset = replace(dataset, groups=hash_ids(names)[index])
    elif group and at_site:
        problem = f"{arrays.path} has no array {group}, which data.group names."
        hint = suggestion(group, arrays.loaders)
        raise data_error("missing-column", f"{problem} {hint}", "data.group")
    elif key := find_repeated_array(arrays, len(dataset)):
        dataset = dataset.note(f'The array {key} repeats. Set data.group = "{key}".')
    return dataset.note(*_note_unlike_scales(np.asarray(dataset.x)))


def find_repeated_array(arrays: NamedArrays, rows: int, also: str | None = None) -> str | None:
    """An array that is named like a patient, or `also`, and that has one value in several rows."""
    for key in arrays.loaders:
        if key == also or names_person(column_key(key)):
            # It is no input, so one that cannot be read, such as pandas' text, harms nothing.
            with suppress(InputError):
                ids = arrays.load(key)
                if len(np.unique(ids)) < ids.size == rows:
                    return key
    return None


def _read_per_row(arrays: NamedArrays, key: str, rows: int) -> tuple[NDArray[np.int64], list[str]]:
    values = arrays.load(key)
    if values.shape not in ((rows,), (rows, 1)):
        raise malformed(arrays.path, f"has {rows} rows, but {key}s of shape {values.shape}.")
    distinct, index = np.unique_inverse(values.reshape(-1))
    return index, _texts(distinct)


def _note_unlike_scales(x: NDArray[Any]) -> list[str]:
    """Rows with two axes are scaled as one grey image, which drowns a sensor with small values."""
    sides = [side for side in x.shape[1:] if side > 1]
    is_grey = x.ndim == 3 or (x.ndim == 4 and 1 in (x.shape[1], x.shape[3]))
    if len(sides) != 2 or not is_grey or x.dtype == np.uint8:
        return []
    sample = np.asarray(x[:: math.ceil(x.size / 10**6)], dtype=np.float64).reshape(-1, *sides)
    lines = [line for axis in (1, 2) for line in np.moveaxis(sample, axis, 0)]
    # The edge of a picture hardly varies either, but that is because it is mostly one value.
    spreads = [line.std() for line in lines if 2 * (line == np.median(line)).sum() < line.size]
    if not spreads or sample.std() < 10 * min(spreads):
        return []
    return [
        f"Each row of shape {x.shape[1:]} is scaled as one grey image, but its lines are on very "
        "different scales, so the small ones are lost. If they are sensors, save "
        "x.reshape(len(x), -1) instead, in which each value is scaled by itself."
    ]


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
        raise malformed(origin, f"has {len(x)} inputs but labels of shape {y.shape}. {needs}")
    if not len(x):
        raise data_error("too-few-rows", f"{origin} has no rows.")
    labels, names = index_labels(y.reshape(-1), classes, origin)
    return Dataset(compact(x, origin), labels, names, origin, declared=classes is not None)


def index_labels(
    y: NDArray[Any], declared: Sequence[str] | None, origin: str
) -> tuple[NDArray[np.int64], list[str]]:
    """Each label's place among the classes, and the classes."""
    values, index = np.unique_inverse(y)
    if y.dtype.kind in "biuf" and (np.abs(values) < 2.0**53).all() and not (values % 1).any():
        values = values.astype(np.int64)
    elif y.dtype.kind not in "US":
        raise data_error("bad-labels", f"{origin} has labels that are not whole numbers or text.")
    if max(len(values), len(declared or ())) > MAX_CLASSES:
        raise too_large(origin, f"{MAX_CLASSES:,} classes")
    names = _texts(values)
    if values.dtype.kind in "US":
        written = [
            v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()
        ]
        if pair := find_merged_codes(written):
            problem = f"has the labels {written[pair[0]]} and {written[pair[1]]}."
            raise data_error("bad-labels", f"{origin} {problem} {MERGED_CODES}")
    classes = in_order(names) if declared is None else list(declared)
    if len(set(classes)) < len(classes):
        raise data_error("bad-labels", f"{origin} lists a class twice in `classes`.")
    by_place = declared is not None and values.dtype.kind == "i"
    places = match_classes(names, [str(k) for k in range(len(classes))] if by_place else classes)
    if (places < 0).any():
        raise data_error(
            "bad-labels",
            f"{origin} has the labels {listing(np.array(names)[places < 0])}. A label is a name "
            f"in `classes`, or a place in it from 0 to {len(classes) - 1}.",
        )
    return places[index], classes


def _texts(values: NDArray[Any]) -> list[str]:
    items = values.reshape(-1).tolist()
    return [tidy(v.decode(errors="replace") if isinstance(v, bytes) else str(v)) for v in items]


def load_array(path: Path, key: str | None = None) -> NDArray[Any]:
    """One array of an .npz file, or without `key` the array of an .npy file."""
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
                # One byte more than is due, so that a file that is too long fails to reshape.
                return np.frombuffer(stream.read(size + 1), _IDX_TYPES[code]).reshape(shape)
    except (*BAD_ARCHIVE, struct.error, KeyError) as error:
        raise malformed(path, "is not an idx file, or is cut short. Fetch it again.") from error
    raise too_large(path, f"{MAX_ARRAY_BYTES // 2**30} GiB, unpacked")
