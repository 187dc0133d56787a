"""How much of a scan's detail is left once it has 8 bits."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLAT_LEVELS = 16  # of 255: what 12 bits get in a range of 16
_SAMPLED_SIDE = 256


class Contrast(NamedTuple):
    # The range of its values, in the units of data.bounds. Lettering and padding are left out.
    low: float
    high: float
    # It is shown in a sixteenth of the levels, although it holds more.
    is_flat: bool = False
    is_white: bool = False  # nine tenths of it, although its values there vary
    full_scale: int = (
        0  # the value that is white, where that is only the highest that can be stored
    )
    is_colour: bool = False  # data.bounds does not apply to it
    has_short_table: bool = False  # its VOI table holds other bits than it declares


def sample(pixels: NDArray[Any]) -> NDArray[Any]:
    rows, columns = (math.ceil(side / _SAMPLED_SIDE) for side in pixels.shape[:2])
    return pixels[::rows, ::columns]


def measure_contrast(values: NDArray[Any], levels: NDArray[np.uint8]) -> Contrast:
    """`levels` are how `values` are shown."""
    distinct, counts = np.unique_counts(values)
    # A background is one value, and lettering is drawn in the highest.
    is_detail = (values != distinct[counts.argmax()]) & (values != distinct[-1])
    if not is_detail.any():
        return Contrast(float(distinct[0]), float(distinct[-1]))
    values, levels = values[is_detail], levels[is_detail]
    low, high = np.percentile(values, [1, 99], method="nearest")
    is_central = (values >= low) & (values <= high)
    shown = int(np.ptp(levels[is_central]))
    is_flat = shown <= FLAT_LEVELS and len(np.unique(values[is_central])) > shown + 1
    whitened = values[levels == 255]
    is_white = len(whitened) >= 0.9 * len(values) and bool(np.ptp(whitened))
    return Contrast(float(values.min()), float(values.max()), is_flat, is_white)
