"""The count, mean and spread of each feature or channel, a few rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.data.rows import LazyRows, Rows, chunks
from nucfl.data.schema.features import Moments, channel_axis

_VALUES_PER_CHUNK = 2**20


def measure(x: Rows) -> list[Moments]:
    """One for each channel of images, or else for each feature."""
    if isinstance(x, LazyRows) and x.ndim > 2 and len(x):
        return _measure_pictures(x)
    count = np.sum([(~np.isnan(values)).sum(0) for values in _by_input(x)], 0)
    mean = sum(np.nansum(values, 0, np.float64) for values in _by_input(x)) / np.maximum(count, 1)
    squares = np.sum([np.nansum(np.square(values - mean), 0) for values in _by_input(x)], 0)
    return [
        Moments(count=n, mean=m, squares=s) for n, m, s in zip(count, mean, squares, strict=True)
    ]


def _by_input(x: Rows) -> Iterator[NDArray[Any]]:
    """Chunks with a column for each feature or channel. In float64, all would not fit in memory."""
    shape = x.shape[1:]
    step = max(1, _VALUES_PER_CHUNK // math.prod(shape))
    for chunk in chunks(x, step) if len(x) else [np.asarray(x)]:
        if len(shape) == 2:
            chunk = chunk[..., None]
        elif channel_axis(shape) == 0:
            chunk = np.moveaxis(chunk, 1, -1)
        yield chunk.reshape(-1, chunk.shape[-1])


def _measure_pictures(x: LazyRows) -> list[Moments]:
    """Counting the 256 levels takes one quick pass over the disk, where the sums take three."""
    strips = (Image.fromarray(chunk.reshape(-1, *x.shape[2:])) for chunk in chunks(x))
    counts = sum(np.array(strip.histogram()) for strip in strips)
    levels, moments = np.arange(256.0), []
    for channel in np.reshape(counts, (-1, 256)):
        mean = channel @ levels / channel.sum()
        squares = channel @ np.square(levels - mean)
        moments.append(Moments(count=channel.sum(), mean=mean, squares=squares))
    return moments
