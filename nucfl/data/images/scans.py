"""Pictures with more than 8 bits a pixel, as scanners save them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from nucfl.data.findings import malformed

Window = Sequence[float] | None  # the values that become black and white


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def apply_window(image: Image.Image, path: Path, window: Window) -> Image.Image:
    """The scan in 8 bits. Pillow's own conversion would clip it at 255."""
    levels = np.asarray(image, dtype=np.float64)
    outside = image.mode == "F" or levels.min() < 0 or levels.max() > 65535
    if not np.isfinite(levels).all() or (outside and not window):
        raise malformed(
            path,
            "has signed or 32-bit pixels. Say which are black and white, as in data.bounds = "
            "{ pixels = [-1000, 1000] }, or save it with 8 or 16 bits.",
            "data.bounds",
        )
    black, white = window or (0, _full_scale(image))
    grey = np.rint((levels - black) * 255 / (white - black)).clip(0, 255).astype(np.uint8)
    # Pillow inverts a TIFF whose zero is white only if it has 8 bits or fewer.
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - grey if inverted else grey)


class Levels(NamedTuple):
    low: float
    high: float
    full_scale: int


def measure_levels(image: Image.Image) -> Levels | None:
    """The values in a picture whose file has over 8 bits a pixel."""
    # Of a colour picture's 16 bits, Pillow keeps only the high 8.
    truncated = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    if not (truncated or is_deep(image)):
        return None
    pixels = np.asarray(image if is_deep(image) else image.convert("RGB"))
    scale = _full_scale(image) if is_deep(image) else 255
    # Lettering and markers are drawn in full white, whatever range the scan itself uses.
    scanned = pixels[pixels < scale]
    if scanned.size > 0.9 * pixels.size and np.ptp(scanned):
        pixels = scanned
    return Levels(float(pixels.min()), float(pixels.max()), scale)


def note_narrow_scans(sample: Iterable[Levels | None]) -> list[str]:
    """A note if these use little of their range, and so would come out flat."""
    if not (ranges := [levels for levels in sample if levels]):
        return []
    lows, highs, scales = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    levels = round((high - low) * 255 / max(scales)) + 1
    if levels > 65:
        return []
    problem = f"The 16-bit images use little of their range, so only {levels} levels are left."
    if max(scales) == 255:
        return [f"{problem} Rescale them to 8 bits."]
    # Round numbers, because a note may be shown beyond the site.
    black = 0 if 2 * low < high else int(low // 256) * 256
    white = black + 2 ** int(high - black).bit_length() - 1
    example = f"data.bounds = {{ pixels = [{black}, {white}] }}"
    return [f"{problem} Say which values are black and white, as in {example}."]


def _full_scale(image: Image.Image) -> int:
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    return int(2 ** min(bits, 16) - 1)
