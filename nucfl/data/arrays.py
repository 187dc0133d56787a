"""Data that is already arrays: .npz files and MNIST's idx format."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dataset import Dataset
from nucfl.data.fitting import compact, misfit
from nucfl.data.names import in_order, tidy
from nucfl.data.schema import MAX_CLASSES, MAX_VALUES_PER_ROW
from nucfl.errors import InputError, listing

MAX_ARRAY_BYTES = 16 * 2**30

Part = Literal["train", "test"]
# zipfile raises RuntimeError for a password or an unknown compression.
BAD_ARCHIVE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_DAMAGE = (*BAD_ARCHIVE, gzip.BadGzipFile, struct.error, TokenError)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_PREFIXES = {"train": ("train",), "test": ("t10k", "test")}


def from_arrays(
    x: NDArray[Any],
    y: NDArray[Any],
    origin: str,
    classes: Sequence[str] | None = None,
    writers: NDArray[Any] | None = None,
) -> Dataset:
    if not 2 <= x.ndim <= 4 or not 0 < math.prod(x.shape[1:]) <= MAX_VALUES_PER_ROW:
        raise misfit(
            origin,
            f"has inputs of shape {x.shape}. It needs (rows, features), (rows, height, width) or "
            f"that with a channel axis, and at most {MAX_VALUES_PER_ROW:,} values a row.",
        )
    if y.shape not in ((len(x),), (len(x), 1)):
        raise misfit(
            origin,
            f"has {len(x)} inputs but labels of shape {y.shape}. It needs one label a row "
            "(for one-hot labels, save y.argmax(1)).",
        )
    if not len(x):
        raise misfit(origin, "has no rows.")
    if writers is not None and writers.shape != (len(x),):
        raise misfit(origin, f"has {len(x)} rows but writers of shape {writers.shape}.")
    labels, names = _labels(y.reshape(-1), classes, origin)
    owner_names, owners = (None, None) if writers is None else np.unique_inverse(writers)
    return Dataset(
        compact(x, origin),
        labels,
        names,
        origin,
        declared=classes is not None,
        owners=owners,
        owner_names=() if owner_names is None else _texts(owner_names),
    )


def _texts(values: NDArray[Any]) -> list[str]:
    items = values.reshape(-1).tolist()
    return [tidy(v.decode(errors="replace") if isinstance(v, bytes) else str(v)) for v in items]


def _labels(
    y: NDArray[Any], declared: Sequence[str] | None, origin: str
) -> tuple[NDArray[np.int64], list[str]]:
    values, index = np.unique_inverse(y)
    if y.dtype.kind in "biuf":
        if not (np.isfinite(values) & (np.abs(values) < 2.0**53)).all() or (values % 1).any():
            raise misfit(origin, "has labels that are not whole numbers. Labels name classes.")
        values = values.astype(np.int64)
    elif y.dtype.kind not in "US":
        raise misfit(origin, f"has labels of type {y.dtype}; they must be whole numbers or text.")
    if max(len(values), len(declared or ())) > MAX_CLASSES:
        raise misfit(origin, f"has more than {MAX_CLASSES:,} classes, which is the limit.")
    names = _texts(values)
    classes = in_order(names) if declared is None else list(declared)
    if len(set(classes)) < len(classes):
        raise misfit(origin, "lists a class twice in `classes`.")
    if declared is not None and values.dtype.kind == "i":
        places = {str(place): place for place in range(len(classes))}
    else:
        places = {name: place for place, name in enumerate(classes)}
    if unknown := [name for name in names if name not in places]:
        mend = f"A label is a name in `classes`, or a place in it from 0 to {len(classes) - 1}."
        raise InputError(
            f"{origin} has the labels {listing(unknown)}. {mend}",
            public=f"The data has labels outside its classes. {mend}",
        )
    return np.array([places[name] for name in names], dtype=np.int64)[index], classes


def npz_keys(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except _DAMAGE as error:
        raise misfit(str(path), "is not an .npz file, or is cut short. Use numpy.savez.") from error
    _check_size(sum(member.file_size for member in members), path)
    return [member.filename.removesuffix(".npy") for member in members]


def load_array(path: Path, key: str | None = None) -> NDArray[Any]:
    """One array of an .npz file, or without `key` the array of an .npy file."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return np.asarray(loaded if key is None else loaded[key])
    except (*_DAMAGE, MemoryError) as error:
        raise misfit(
            str(path),
            f"has an array{f' `{key}`' if key else ''} that is damaged or holds Python objects, "
            "which are never unpickled. Save numbers, or text with .astype(str).",
        ) from error


def npz_pair(keys: Collection[str], part: Part | None) -> tuple[str, str] | None:
    """The keys of inputs and labels: ours for a whole file, MedMNIST's or Keras's for a part."""
    parts = [(f"{part}_images", f"{part}_labels"), (f"x_{part}", f"y_{part}")]
    pairs = [("x", "y"), ("X", "y"), ("X", "Y")] if part is None else parts
    return next((pair for pair in pairs if pair[0] in keys and pair[1] in keys), None)


def read_npz(path: Path, part: Part, classes_from: Path | None = None) -> Dataset | None:
    """The file's training or test rows. A plain x and y count as training rows."""
    keys = npz_keys(path)
    whole = npz_pair(keys, None)
    pair = (whole if part == "train" else None) or npz_pair(keys, part)
    if pair is None:
        if whole or npz_pair(keys, "train") or npz_pair(keys, "test"):
            return None
        raise InputError(
            f"{path} holds {listing(keys) or 'nothing'}, but needs the arrays x and y "
            "(or MedMNIST's train_images and train_labels).",
            public="The data file lacks the arrays x and y.",
        )
    lists = [file for file in (path, classes_from) if file and "classes" in npz_keys(file)]
    classes = _texts(load_array(lists[0], "classes")) if lists else None
    writers = load_array(path, "writer") if "writer" in keys and pair == whole else None
    x, y = (load_array(path, key) for key in pair)
    return from_arrays(x, y, str(path), classes, writers)


def idx_files(folder: Path, part: Part, content: str) -> list[Path]:
    """A part's images or labels. Where a file is there both packed and unpacked, one is kept."""
    found = {
        path.name.removesuffix(".gz"): path
        for prefix in _IDX_PREFIXES[part]
        for path in sorted(folder.glob(f"*{prefix}-{content}[-.]idx*"), reverse=True)
        if path.is_file() and not path.name.startswith(".")
    }
    return list(found.values())


def read_idx_folder(folder: Path, part: Part) -> Dataset | None:
    images, labels = (idx_files(folder, part, content) for content in ("images", "labels"))
    if not images and not labels:
        return None
    if len(images) != 1 or len(labels) != 1:
        raise misfit(
            str(folder),
            f"has {len(images)} idx files of {part} images and {len(labels)} of labels. "
            "It needs one of each.",
        )
    writers, key = folder / "writers.npz", f"{part}_writer"
    known = writers.exists() and key in npz_keys(writers)
    owners = load_array(writers, key) if known else None
    return from_arrays(read_idx(images[0]), read_idx(labels[0]), str(images[0]), writers=owners)


def read_idx(path: Path) -> NDArray[Any]:
    damaged = misfit(str(path), "is not an idx file, or is cut short. Fetch it again.")
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if packed else path.open("rb") as stream:
            zeros, code, axes = struct.unpack(">HBB", stream.read(4))
            shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
            size = math.prod(shape) * np.dtype(_IDX_TYPES.get(code, "u1")).itemsize
            known = not zeros and code in _IDX_TYPES
            content = stream.read(size + 1) if known and size <= MAX_ARRAY_BYTES else b""
    except _DAMAGE as error:
        raise damaged from error
    if known:
        _check_size(size, path)
    if not known or len(content) != size:
        raise damaged
    return np.frombuffer(content, _IDX_TYPES[code]).reshape(shape)


def _check_size(size: int, path: Path) -> None:
    if size > MAX_ARRAY_BYTES:
        limit = MAX_ARRAY_BYTES // 2**30
        raise misfit(str(path), f"unpacks to {size / 2**30:.0f} GiB; the limit is {limit} GiB.")
