"""Image files as rows of one size, for a model with no backbone: grey, unless one has colour."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.cache import CacheError
from nucfl.data.dataset import Dataset
from nucfl.data.faults import UnusableImageError
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.pictures import read_size
from nucfl.data.rows import Indices, LazyRows, is_small, load_if_small

DEFAULT_SIDE = 64
# Lossy formats tint a grey picture by a few levels.
_GREY_TOLERANCE = 4

ReadBytes = Callable[[Indices], Sequence[bytes]]

log = logging.getLogger("nucfl")


def decode_thumbnails(dataset: Dataset, reading: ReadOptions) -> Dataset:
    """Replace the paths in `x` with pixels."""
    files = ImageFiles(np.asarray(dataset.x), dataset.origin, reading.bounds.get(PIXELS))
    side = reading.image_size
    width, height = size = (side, side) if side else _usual_size(files.paths)
    resize = partial(shrink, size, None)
    read: ReadBytes
    try:
        read = files.identify().cache(resize, f"thumbnail {size}").read
    except CacheError as error:
        if not is_small(len(dataset) * width * height * 3):
            raise
        log.warning(f"{error} These images fit in memory, so they are read without it.")
        read = partial(files.read_bytes, resize)
    first_colour = _find_colour(read, len(dataset), size)
    shape = (height, width, 3) if first_colour < len(dataset) else (height, width)
    unpack = partial(_unpack, read, shape, first_colour)
    rows = LazyRows(unpack, np.arange(len(dataset)), shape, np.dtype(np.uint8))
    return replace(dataset, x=load_if_small(rows))


def shrink(size: tuple[int, int], mode: str | None, picture: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=3).convert(mode))


def _usual_size(paths: NDArray[np.object_]) -> tuple[int, int]:
    """The median size of up to 1,000 images, shrunk to at most DEFAULT_SIDE a side."""
    sizes = []
    for path in paths[:: math.ceil(len(paths) / 1000)]:
        # Decoding lists the files that are at fault, all together.
        with suppress(UnusableImageError, OSError):
            sizes.append(read_size(Path(path)))
    median = np.sort(sizes or [(1, 1)], axis=0)[len(sizes) // 2]
    width, height = np.maximum(1, np.rint(median * min(1, DEFAULT_SIDE / median.max())))
    return int(width), int(height)


def _find_colour(read: ReadBytes, count: int, size: tuple[int, int]) -> int:
    """The first row that has colour, or `count` if none has."""
    for start in range(0, count, 64):
        for row, value in enumerate(read(np.arange(start, min(start + 64, count))), start):
            channels = np.frombuffer(value, np.uint8).reshape(math.prod(size), -1)
            if np.abs(np.diff(channels.astype(np.int16))).max(initial=0) > _GREY_TOLERANCE:
                return row
    return count


def _unpack(
    read: ReadBytes, shape: tuple[int, ...], first_colour: int, rows: Indices
) -> NDArray[np.uint8]:
    pixels, size = np.empty((len(rows), *shape), np.uint8), (shape[1], shape[0])
    for place, (row, value) in enumerate(zip(rows, read(rows), strict=True)):
        if len(value) > math.prod(size) and row < first_colour:
            value = Image.frombytes("RGB", size, value).convert("L").tobytes()
        # Assigning spreads a grey picture's one channel over all three.
        pixels[place] = np.frombuffer(value, np.uint8).reshape(*shape[:2], *[-1] * len(shape[2:]))
    return pixels
