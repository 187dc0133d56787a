"""Image folders, one folder a class, as a Dataset of their files."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.arrays import index_labels
from nucfl.data.dataset import Dataset, NewDataset, SourceSplit
from nucfl.data.findings import (
    Stop,
    is_confirmed,
    malformed,
    raise_stops,
    unconfirmed,
)
from nucfl.data.images.dicom import is_dicom_file
from nucfl.data.images.pictures import (
    IMAGE_SUFFIXES,
    UNSUPPORTED,
    holds_picture,
    is_image_file,
    readable_name,
)
from nucfl.data.schema.naming import map_labels, match_classes
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "dicomdir"}
_SPLITS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "val": ("val", "valid", "validation"),
}

# In data.confirm, this name leaves out the images that only their content shows to be images.
_UNNAMED = "unnamed_images"
_MAY_HOLD_IMAGES = re.compile(
    r"\.(nrrd|nhdr|mh[ad]|mgz|img|svs|ndpi|mrxs|scn|czi|lif|nd2|jxl|j2[ck]|jpx|jls|tga|pcx|exr|hdr|"
    r"raw|cr[23]|nef|arw|fits|e2e|npy|npz|mat|h5|mp4|avi|mov|zip|7z|rar|tar|tgz)$|"
    r"(?<!\.csv)(?<!\.tsv)(?<!\.txt)(?<!\.log)(?<!\.json)\.(gz|bz2|xz)$",
    re.IGNORECASE,
)

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class ImageFolder:
    path: Path  # of one image, or of a folder of them

    def has(self, split: SourceSplit) -> bool:
        return self.path.is_dir() and _find_split(self.path, split) is not None


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _SYSTEM_FILES


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name)]


def _find_split(folder: Path, split: SourceSplit) -> Path | None:
    """Where a split's class folders are: under train/ and test/, or else in `folder` itself."""
    inside = {path.name.casefold(): path for path in _subfolders(folder)}
    splits = {p: next((inside[n] for n in _SPLITS[p] if n in inside), None) for p in _SPLITS}
    # A class may be called "train" too, but then it holds images and no folders.
    if splits["train"] and _subfolders(splits["train"]):
        return splits[split]
    if splits["train"] and splits["test"]:
        raise malformed(folder, "needs one folder a class inside its train and test folders.")
    return folder if split == "train" else None


def image_files(folder: Path, options: ReadOptions) -> list[Path]:
    """Every image under a folder, in an order that is the same on any system."""
    found: list[Path] = []
    skipped: list[Path] = []
    seen: set[Path] = set()
    is_image = _is_named_as_image if is_confirmed(_UNNAMED, options) else _is_image

    def refuse(error: OSError) -> None:
        raise error

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A link may lead back to a folder that has been read.
        if (real := Path(root).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        for path in (Path(root, name) for name in sorted(names) if not _is_clutter(name)):
            (found if is_image(path) else skipped).append(path)
    raise_stops(unconfirmed(_check_skipped(folder, found, skipped), options), str(folder), options)
    if skipped:
        names = [str(path.relative_to(folder)) for path in skipped]
        log.warning(f"{folder}: skipped files that are not images: {listing(names, most=3)}.")
    return found


def _is_image(path: Path) -> bool:
    is_named = path.suffix.lower() in UNSUPPORTED or is_image_file(path)
    return is_named or (path.is_file() and holds_picture(path))


def _is_named_as_image(path: Path) -> bool:
    """By its suffix, or by the mark after a DICOM file's preamble."""
    return path.suffix.lower() in IMAGE_SUFFIXES or is_dicom_file(path, is_marked=True)


def _check_skipped(folder: Path, found: list[Path], skipped: list[Path]) -> Iterator[Stop]:
    """Files at the top are in no class, so they are lost only where images lie there too."""
    read = {_folder_at(path.relative_to(folder), 0) for path in found}
    lost = [
        path.relative_to(folder)
        for path in skipped
        if _MAY_HOLD_IMAGES.search(path.name) and (path.parent != folder or "" in read)
    ]
    if found and lost:
        yield Stop(
            f"may hold images in formats that are not read: {listing(lost, most=3)}."
            " Unpack them or convert them to PNG. If they are not needed, move them out.",
            "unreadable",
            "data.confirm",
            prefix=f"{folder} ",
            subject=PIXELS,
        )


def read_images(images: ImageFolder, split: SourceSplit, options: ReadOptions) -> Dataset:
    """A Dataset of paths, labelled by the folder that each lies in."""
    folder = _find_split(images.path, split) if images.path.is_dir() else None
    if folder is None or not (files := image_files(folder, options)):
        raise malformed(
            folder or images.path,
            "holds no data set. A folder needs one subfolder of images for each class, or idx "
            "files, or train.npz. To read a table or another .npz, give the file's own path.",
        )
    if loose := [path for path in files if path.parent == folder]:
        raise malformed(loose[0], "lies outside the class folders. Move it into its class's.")
    names = np.array([_folder_at(path.relative_to(folder), 0) for path in files])
    labels, classes = index_labels(names, None, str(folder))
    # The rows go by class, so that the spelling of a folder's name does not change their order.
    order = np.argsort(labels, kind="stable")
    paths = np.array([str(files[row]) for row in order], dtype=object)
    dataset = Dataset(paths, labels[order], classes, str(folder), kind="images")
    return dataset.relabel(options.label_map)


def read_new_images(
    images: ImageFolder, options: ReadOptions, schema: Schema, labelled: bool
) -> NewDataset:
    """Every image under the path. Their first folders are labels if any of them names a class."""
    path = images.path
    folder, files = (path, image_files(path, options)) if path.is_dir() else (path.parent, [path])
    if not files:
        raise InputError(f"{path} holds no images. For a table or an array, name the file.")
    inside = [file.relative_to(folder) for file in files]
    rows = NewDataset.of(np.array(list(map(str, files)), object), schema, str(path), "images")
    rows = replace(rows, files=[file.as_posix() for file in inside])
    if not labelled:
        return rows
    distinct, index = np.unique_inverse(np.array([_folder_at(file, 0) for file in inside]))
    names = distinct.tolist()
    has_labels = (match_classes(map_labels(names, options.label_map), schema.classes) >= 0).any()
    if has_labels:
        rows = rows.with_labels(names, index, options.label_map)
    return rows


def _folder_at(file: Path, depth: int) -> str:
    return readable_name(file.parts[depth]) if len(file.parts) > depth + 1 else ""
