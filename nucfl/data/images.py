"""Image folders, one folder a class, as 8-bit thumbnails of one size."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from nucfl.config.data import PIXELS, Reading
from nucfl.data.arrays import index_labels
from nucfl.data.dataset import Dataset, Part
from nucfl.data.faults import data_error, malformed, too_large
from nucfl.data.groups import hash_ids
from nucfl.data.scans import Window, apply_window, is_deep, measure_levels, note_narrow_scans
from nucfl.errors import InputError, listing

DEFAULT_SIDE = 64
MAX_THUMBNAIL_BYTES = 16 * 2**30
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".pgm", ".ppm", ".pbm"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Skipping these like any stray file would quietly drop part of a class.
_UNSUPPORTED = {".heic", ".heif", ".avif", ".dcm", ".dicom", ".nii", ".svg", ".psd", ".jp2", ".dng"}
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}
_SPLITS = {"train": ("train", "training"), "test": ("test", "testing")}
# Lossy formats tint a grey picture by a few levels.
_GREY_TOLERANCE = 4

T = TypeVar("T")
log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class Images:
    path: Path  # of one image, or of a folder of them


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _SYSTEM_FILES


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name)]


def _find_part(folder: Path, part: Part) -> Path | None:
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
            if (suffix := path.suffix.lower()) in _UNSUPPORTED:
                raise malformed(path, f"is a {suffix} file. Convert it to PNG or JPEG.")
            (found if suffix in SUFFIXES else skipped).append(path)
    if skipped:
        names = [str(path.relative_to(folder)) for path in skipped]
        log.warning(f"{folder}: skipped files that are not images: {listing(names, most=3)}.")
    return found


def read_images(images: Images, part: Part, reading: Reading, at_site: bool) -> Dataset | None:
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
    side, window = reading.image_size, reading.bounds.get(PIXELS)
    pixels = thumbnails(files, (side, side) if side else _usual_size(files), window)
    dataset = Dataset(pixels, labels[order], classes, str(folder), kind="images")
    if not window:
        dataset = dataset.note(*note_narrow_scans(_measure_sample(files, 50, measure_levels)))
    return _group_by_folder(dataset, [path.relative_to(folder) for path in files], reading, at_site)


def _group_by_folder(
    dataset: Dataset, files: list[Path], reading: Reading, at_site: bool
) -> Dataset:
    """A folder's name is its id, so one patient may have a folder under several classes."""
    folders = [path.parts[1] for path in files if len(path.parts) > 2]
    if reading.group is None:
        distinct = len(set(folders))
        if 2 * len(folders) > len(files) and 3 < distinct < len(folders):
            return dataset.note(
                f"The images lie in {distinct:,} subfolders of their classes. If each is a "
                "patient's, one can fall on both sides of a split, which flatters every figure "
                'and promise. Set data.group = "folder".'
            )
        return dataset
    if reading.group != "folder":
        problem = 'For image folders data.group can only be "folder", the one under each class.'
        raise data_error("bad-setting", problem, "data.group")
    if len(folders) == len(files):
        return replace(dataset, groups=hash_ids(folders))
    if at_site or folders:
        loose = Path(dataset.origin, next(path for path in files if len(path.parts) == 2))
        problem = "lies in no subfolder of its class, so data.group cannot tell whose it is."
        raise malformed(loose, problem, "data.group")
    return dataset


def thumbnails(files: Sequence[Path], size: tuple[int, int], window: Window) -> NDArray[np.uint8]:
    """The images at (width, height): grey, unless one of them has colour."""
    if len(files) * size[0] * size[1] * 3 > MAX_THUMBNAIL_BYTES:
        limit = f"{MAX_THUMBNAIL_BYTES // 2**30} GiB at {size[0]} x {size[1]} (data.image_size)"
        raise too_large(files[0].parent, limit, "data.image_size")
    pixels = np.zeros((len(files), size[1], size[0]), np.uint8)
    for row, path in enumerate(files):
        with _open_image(path) as image:
            small = _to_eight_bits(image, path, window).resize(
                size, Image.Resampling.BICUBIC, reducing_gap=3
            )
        if pixels.ndim == 3 and small.mode == "RGB" and _has_colour(np.asarray(small)):
            pixels = np.repeat(pixels[..., None], 3, axis=3)
        pixels[row] = np.asarray(small.convert("L" if pixels.ndim == 3 else "RGB"))
    return pixels


def _has_colour(pixels: NDArray[np.uint8]) -> bool:
    return bool(np.abs(np.diff(pixels.astype(np.int16), axis=2)).max() > _GREY_TOLERANCE)


def _usual_size(files: Sequence[Path]) -> tuple[int, int]:
    """The median size of up to 1,000 images, shrunk to at most DEFAULT_SIDE a side."""
    sizes = _measure_sample(files, 1000, _upright_size)
    median = np.sort(sizes, axis=0)[len(sizes) // 2]
    width, height = np.maximum(1, np.rint(median * min(1, DEFAULT_SIDE / median.max())))
    return int(width), int(height)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow gives a TIFF's size as it is when upright, and any other's as it is stored.
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size[::-1] if turned and image.format != "TIFF" else image.size


def _measure_sample(
    files: Sequence[Path], most: int, measure: Callable[[Image.Image], T]
) -> list[T]:
    results = []
    for path in files[:: math.ceil(len(files) / most)]:
        with _open_image(path) as image:
            results.append(measure(image))
    return results


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with path.open("rb") as file, quiet:
        try:
            with Image.open(file, formats=_FORMATS) as image:
                yield image
        except InputError:
            raise
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
            raise malformed(path, f"has over {limit} million pixels. Shrink it.") from error
        except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
            raise malformed(path, "is damaged or is not an image. Replace or remove it.") from error


def _to_eight_bits(image: Image.Image, path: Path, window: Window) -> Image.Image:
    """The picture upright, in mode L or RGB, on white where it was transparent."""
    # A phone's MPO file is a JPEG with a preview attached.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise malformed(path, "has several frames. Save each as an image of its own.")
    ImageOps.exif_transpose(image, in_place=True)
    if is_deep(image):
        return apply_window(image, path, window)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image.convert("L" if image.mode in ("1", "L") else "RGB")
