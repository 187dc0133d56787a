"""Image folders, one folder a class, as a Dataset of their files."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.data.arrays import index_labels
from nucfl.data.dataset import Dataset, NewDataset, SourceSplit
from nucfl.data.findings import malformed
from nucfl.data.images.pictures import UNSUPPORTED, is_image_file
from nucfl.data.schema.naming import map_labels, match_classes
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "dicomdir"}
_SPLITS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "val": ("val", "valid", "validation"),
}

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


def image_files(folder: Path) -> list[Path]:
    """Every image under a folder, in an order that is the same on any system."""
    found: list[Path] = []
    skipped: list[Path] = []
    seen: set[Path] = set()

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
            is_image = path.suffix.lower() in UNSUPPORTED or is_image_file(path)
            (found if is_image else skipped).append(path)
    if skipped:
        names = [str(path.relative_to(folder)) for path in skipped]
        log.warning(f"{folder}: skipped files that are not images: {listing(names, most=3)}.")
    return found


def read_images(images: ImageFolder, split: SourceSplit, options: ReadOptions) -> Dataset:
    """A Dataset of paths, labelled by the folder that each lies in."""
    folder = _find_split(images.path, split) if images.path.is_dir() else None
    if folder is None or not (files := image_files(folder)):
        raise malformed(
            folder or images.path,
            "holds no data set. A folder needs one subfolder of images for each class, or idx "
            "files, or train.npz. To read a table or another .npz, give the file's own path.",
        )
    if loose := [path for path in files if path.parent == folder]:
        raise malformed(loose[0], "lies outside the class folders. Move it into its class's.")
    names = np.array([path.relative_to(folder).parts[0] for path in files])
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
    folder, files = (path, image_files(path)) if path.is_dir() else (path.parent, [path])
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
    return file.parts[depth] if len(file.parts) > depth + 1 else ""
