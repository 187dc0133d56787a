"""Checks for images that decode without error, but not to the picture that they hold."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from nucfl.config.data import PIXELS
from nucfl.data.checks import ParsedSource
from nucfl.data.findings import Finding, Note, UnusableImageError
from nucfl.data.images.pictures import measure_levels, open_picture


def check_scan_contrast(source: ParsedSource) -> Iterator[Finding]:
    """16-bit images that use little of their range come out flat in 8 bits."""
    paths, ranges = source.dataset.x, []
    if source.dataset.kind != "images" or PIXELS in source.options.bounds:
        return
    for path in np.asarray(paths[:: math.ceil(len(paths) / 50)]):
        # Unusable files are passed over here, because decoding lists them all together.
        with suppress(UnusableImageError), open_picture(Path(path)) as image:
            if found := measure_levels(image):
                ranges.append(found)
    if not ranges:
        return
    lows, highs, scales = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    if (levels := round((high - low) * 255 / max(scales)) + 1) > 65:
        return
    advice = "Rescale them to 8 bits."
    if max(scales) != 255:
        # The example has round numbers, because a note may be shown beyond the site.
        black = 0 if 2 * low < high else int(low // 256) * 256
        white = black + 2 ** int(high - black).bit_length() - 1
        example = f"data.bounds = {{ pixels = [{black}, {white}] }}"
        advice = f"Say which values are black and white, as in {example}."
    problem = f"The 16-bit images use little of their range, so only {levels} levels are left."
    yield Note(f"{problem} {advice}")
