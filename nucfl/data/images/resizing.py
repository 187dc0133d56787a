"""Image files as rows of one size: thumbnails, or framed as a backbone asks."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.findings import UnusableImageError
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.pictures import read_size
from nucfl.data.schema.conform import conform_pixels, picture_layout
from nucfl.data.schema.features import StrictModel
from nucfl.data.schema.schema import Schema
from nucfl.data.storage.cache import CacheError
from nucfl.data.storage.rows import Indices, LazyRows, Rows, is_small, load_if_small, transform

DEFAULT_SIDE = 64
# Lossy formats tint a grey picture by a few levels.
_GREY_TOLERANCE = 4

Resampling = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
ReadBytes = Callable[[Indices], Sequence[bytes]]

log = logging.getLogger("nucfl")


def decode_thumbnails(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Replace the paths in `x` with pixels, which are grey unless one image has colour."""
    files = dataset.image_files(options)
    side = options.image_size
    width, height = size = (side, side) if side else _usual_size(files.paths)
    resize = partial(_shrink, size, None)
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


def conform_files(files: ImageFiles, schema: Schema) -> Rows:
    """New images in a finished model's size and colours. They are not cached."""
    size, mode = picture_layout(schema, files.origin)
    shape = size[::-1] if mode == "L" else (*size[::-1], 3)
    pixels = files.rows(partial(_shrink, size, mode), shape)
    return load_if_small(
        transform(pixels, partial(conform_pixels, schema=schema, origin=files.origin))
    )


def _shrink(size: tuple[int, int], mode: str | None, picture: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=3).convert(mode))


def _usual_size(paths: NDArray[np.object_]) -> tuple[int, int]:
    """The median size of up to 1,000 images, shrunk to at most DEFAULT_SIDE a side."""
    sizes = []
    for path in paths[:: math.ceil(len(paths) / 1000)]:
        # Unusable files are passed over here, because decoding lists them all together.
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
        # Faintly tinted images are made grey only before the first colour one. The digests in
        # stored checkpoints cover these pixels, so greying the later ones would stop a resume.
        if len(value) > math.prod(size) and row < first_colour:
            value = Image.frombytes("RGB", size, value).convert("L").tobytes()
        # Assigning spreads a grey picture's one channel over all three.
        pixels[place] = np.frombuffer(value, np.uint8).reshape(*shape[:2], *[-1] * len(shape[2:]))
    return pixels


class Framing(StrictModel):
    """Resize to `resized`, then cut `size` from the centre. Both are (width, height)."""

    size: tuple[int, int]
    # One number is the length of the shorter side, and keeps the picture's proportions.
    resized: tuple[int, int] | int
    resampling: Resampling = "bicubic"
    # The share of the resized picture that the cut keeps, which holds at any other size too.
    kept: float = Field(default=1, gt=0)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], 3

    def at_side(self, side: int) -> Self:
        if self.size == (side, side):
            return self
        outer = int(side / self.kept)
        resized = outer if isinstance(self.resized, int) else (outer, outer)
        return self.model_copy(update={"size": (side, side), "resized": resized})

    def apply(self, picture: Image.Image) -> NDArray[np.uint8]:
        """The picture as RGB, with channels last."""
        resized = self.resized
        if isinstance(resized, int):
            width, height = (resized * side // min(picture.size) for side in picture.size)
            resized = width, height
        picture = picture.resize(resized, Image.Resampling[self.resampling.upper()])
        left, top = (round((o - i) / 2) for o, i in zip(resized, self.size, strict=True))
        cut = picture.crop((left, top, left + self.size[0], top + self.size[1]))
        return np.asarray(cut.convert("RGB"))
