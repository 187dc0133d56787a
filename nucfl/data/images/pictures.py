"""One image file as a picture of 8 bits, upright, in mode L or RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageOps

from nucfl.data.findings import UnusableImageError
from nucfl.data.images import dicom
from nucfl.data.images.scans import Window, apply_window, is_deep
from nucfl.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".pgm", ".ppm", ".pbm"}
# Skipping these like any stray file would quietly drop part of a class.
UNSUPPORTED = {".heic", ".heif", ".avif", ".nii", ".svg", ".psd", ".jp2", ".dng"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or dicom.is_dicom_file(path)


def decode_picture(content: bytes, path: Path, window: Window) -> Image.Image:
    """Transparency becomes white."""
    if (suffix := path.suffix.lower()) in UNSUPPORTED:
        raise UnusableImageError(f"is a {suffix} file: convert it to PNG or JPEG")
    if dicom.is_dicom(content) or suffix in dicom.SUFFIXES:
        return dicom.decode_dicom(content, window)
    with open_picture(io.BytesIO(content)) as image:
        # A phone's MPO file is a JPEG with a preview attached.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise UnusableImageError("has several frames: save each as an image of its own")
        ImageOps.exif_transpose(image, in_place=True)
        if is_deep(image):
            return apply_window(image, path, window)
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
        raise UnusableImageError("is damaged or is not an image") from error
