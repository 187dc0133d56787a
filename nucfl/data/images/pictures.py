"""One image file as a picture of 8 bits, upright, in mode L or RGB."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nucfl.data.findings import UnusableImageError, malformed
from nucfl.data.images import dicom
from nucfl.data.images.contrast import Contrast, measure_contrast, sample
from nucfl.data.images.dicom import Display, Window
from nucfl.data.storage import chunks
from nucfl.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".pgm", ".ppm", ".pbm"}
# Skipping these like any stray file would quietly drop part of a class.
UNSUPPORTED = {".heic", ".heif", ".avif", ".nii", ".svg", ".psd", ".jp2", ".dng"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
IMAGE_SUFFIXES = SUFFIXES | UNSUPPORTED | dicom.SUFFIXES
# These formats have 8 bits a pixel.
_SHALLOW = {".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp"}


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or dicom.is_dicom_file(path)


def holds_picture(path: Path) -> bool:
    """Whether a file is in a format that Pillow reads here, whatever its name."""
    try:
        with open_picture(path):
            return True
    except UnusableImageError as error:
        return isinstance(error.__cause__, Image.DecompressionBombError)


def readable_name(name: str) -> str:
    """A file's name as text. One that is not UTF-8, as from an old zip, is read as Windows-1252."""
    try:
        return name.encode().decode()
    except UnicodeEncodeError:
        return os.fsencode(name).decode("cp1252", "backslashreplace")


def decode_picture(content: bytes, path: Path, display: Display) -> Image.Image:
    """Decode one file's content. Transparency becomes white."""
    if (suffix := path.suffix.lower()) in UNSUPPORTED:
        raise UnusableImageError(f"is a {suffix} file: convert it to PNG or JPEG")
    if dicom.is_dicom(content) or suffix in dicom.SUFFIXES:
        return dicom.decode_dicom(content, display)
    with open_picture(io.BytesIO(content)) as image:
        # A phone's MPO file is a JPEG with a preview attached.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise UnusableImageError("has several frames: save each as an image of its own")
        ImageOps.exif_transpose(image, in_place=True)
        if _is_deep(image):
            return _apply_window(image, path, display.window)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        return image.convert("L" if image.mode in ("1", "L") else "RGB")


def read_size(path: Path) -> tuple[int, int]:
    """The upright (width, height), from the header alone."""
    if dicom.is_dicom_file(path):
        return dicom.read_size(path)
    with open_picture(path) as image:
        # Pillow gives a TIFF's size as it is when upright, and any other's as it is stored.
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size[::-1] if turned and image.format != "TIFF" else image.size


@contextmanager
def open_picture(file: Path | BinaryIO) -> Iterator[Image.Image]:
    quiet = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    try:
        with quiet, Image.open(file, formats=_FORMATS) as image:
            yield image
    except (InputError, UnusableImageError):
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UnusableImageError(f"has over {limit} million pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        if "out of memory" in str(error):  # as Pillow's decoders report it
            raise MemoryError from error
        raise UnusableImageError("is damaged or is not an image") from error


def _is_deep(image: Image.Image) -> bool:
    """Whether a pixel has more than 8 bits, as scanners save them."""
    return image.mode == "F" or image.mode.startswith("I")


def _apply_window(image: Image.Image, path: Path, window: Window) -> Image.Image:
    """The scan in 8 bits. Pillow's own conversion would clip it at 255."""
    levels = np.asarray(image)
    outside = image.mode == "F" or levels.min() < 0 or levels.max() > 65535
    if not np.isfinite(levels).all() or (outside and not window):
        raise malformed(
            path,
            "has signed or 32-bit pixels. Say which are black and white, as in data.bounds = "
            "{ pixels = [-1000, 1000] }, or save it with 8 or 16 bits.",
            "data.bounds",
        )
    black, white = window or (0, _full_scale(image))
    grey = np.concatenate(
        [
            np.rint((strip.astype(np.float64) - black) * 255 / (white - black))
            .clip(0, 255)
            .astype(np.uint8)
            for strip in chunks(levels)  # a large scan would not fit in memory as float64
        ]
    )
    # Pillow inverts a TIFF whose zero is white only if it has 8 bits or fewer.
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - grey if inverted else grey)


def measure_picture(path: Path, display: Display) -> Contrast | None:
    """None for a file of 8 bits a pixel, which is shown as it is."""
    if path.suffix.lower() in _SHALLOW:
        return None
    with path.open("rb") as file:
        is_dicom = dicom.is_dicom(file.read(256)) or path.suffix.lower() in dicom.SUFFIXES
    if is_dicom:
        return dicom.measure_dicom(path.read_bytes(), display)
    with open_picture(path) as image:
        if not (_is_deep(image) and display.window):
            return _measure_range(image)
        levels = np.asarray(_apply_window(image, path, display.window))
        return measure_contrast(sample(np.asarray(image)), sample(levels))


def _measure_range(image: Image.Image) -> Contrast | None:
    # Of a colour picture's 16 bits, Pillow keeps only the high 8.
    truncated = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    if not (truncated or _is_deep(image)):
        return None
    pixels = np.asarray(image if _is_deep(image) else image.convert("RGB"))
    if image.mode == "F" or pixels.min() < 0:  # decoding refuses it, and asks for a window
        return None
    scale = _full_scale(image) if _is_deep(image) else 255
    # Lettering and markers are drawn in full white, whatever range the scan itself uses.
    scanned = pixels[pixels < scale]
    if scanned.size > 0.9 * pixels.size and np.ptp(scanned):
        pixels = scanned
    return Contrast(
        float(pixels.min()), float(pixels.max()), full_scale=scale, is_colour=scale == 255
    )


def _full_scale(image: Image.Image) -> int:
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    return int(2 ** min(bits, 16) - 1)
