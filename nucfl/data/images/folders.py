"""Image folders, one folder a class, as a Dataset of their files."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.arrays import index_labels
from nucfl.data.dataset import Dataset, SourceSplit
from nucfl.data.findings import UnusableImageError, data_error, malformed
from nucfl.data.groups import hash_ids
from nucfl.data.images.pictures import UNSUPPORTED, is_image_file, open_picture
from nucfl.data.images.scans import Levels, measure_levels, note_narrow_scans
from nucfl.errors import listing

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "dicomdir"}
_SPLITS = {"train": ("train", "training"), "test": ("test", "testing")}

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class ImageFolder:
    path: Path  # of one image, or of a folder of them


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _SYSTEM_FILES


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name)]


def _find_part(folder: Path, part: SourceSplit) -> Path | None:
    """Where a part's class folders are: under train/ and test/, or else in `folder` itself."""
    inside = {path.name.casefold(): path for path in _subfolders(folder)}
    splits = {p: next((inside[n] for n in _SPLITS[p] if n in inside), None) for p in _SPLITS}
    # A class may be called "train" too, but then it holds images and no folders.
    if splits["train"] and _subfolders(splits["train"]):
        return splits[part]
    if splits["train"] and splits["test"]:
        raise malformed(folder, "needs one folder a class inside its train and test folders.")
    return folder if part == "train" else None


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


def read_images(
    images: ImageFolder, part: SourceSplit, options: ReadOptions, at_site: bool
) -> Dataset | None:
    folder = _find_part(images.path, part) if images.path.is_dir() else images.path
    if folder is None:
        return None
    if folder.is_file() or not (files := image_files(folder)):
        raise malformed(
            folder,
            "holds no data set. A folder needs one subfolder of images for each class, or idx "
            "files, or train.npz. To read a table or another .npz, give the file's own path.",
        )
    if loose := [path for path in files if path.parent == folder]:
        raise malformed(loose[0], "lies outside the class folders. Move it into its class's.")
    names = np.array([path.relative_to(folder).parts[0] for path in files])
    labels, classes = index_labels(names, None, str(folder))
    # By class, so that the spelling of a folder's name does not change the order of the rows.
    order = np.argsort(labels, kind="stable")
    files = [files[row] for row in order]
    paths = np.array([str(path) for path in files], dtype=object)
    dataset = Dataset(paths, labels[order], classes, str(folder), kind="images")
    return _group_by_folder(dataset, [path.relative_to(folder) for path in files], options, at_site)


def _group_by_folder(
    dataset: Dataset, files: list[Path], options: ReadOptions, at_site: bool
) -> Dataset:
    """A folder's name is its id, so one patient may have a folder under several classes."""
    folders = [path.parts[1] for path in files if len(path.parts) > 2]
    if options.group is None:
        distinct = len(set(folders))
        if 2 * len(folders) > len(files) and 3 < distinct < len(folders):
            return dataset.note(
                f"The images lie in {distinct:,} subfolders of their classes. If each is a "
                "patient's, one can fall on both sides of a split, which flatters every figure "
                'and promise. Set data.group = "folder".'
            )
        return dataset
    if options.group != "folder":
        problem = 'For image folders data.group can only be "folder", the one under each class.'
        raise data_error("bad-setting", problem, "data.group")
    if len(folders) == len(files):
        return replace(dataset, groups=hash_ids(folders))
    if at_site or folders:
        loose = Path(dataset.origin, next(path for path in files if len(path.parts) == 2))
        problem = "lies in no subfolder of its class, so data.group cannot tell whose it is."
        raise malformed(loose, problem, "data.group")
    return dataset


def note_scans(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Of a Dataset that still holds paths."""
    if PIXELS in options.bounds:
        return dataset
    return dataset.note(*note_narrow_scans(_sample_scans(dataset)))


def _sample_scans(dataset: Dataset) -> Iterator[Levels | None]:
    for path in np.asarray(dataset.x[:: math.ceil(len(dataset) / 50)]):
        # Decoding lists the files that are at fault, all together.
        with suppress(UnusableImageError), open_picture(Path(path)) as image:
            yield measure_levels(image)
