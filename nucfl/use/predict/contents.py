"""New image files and texts as raw rows, read a few at a time however many there are."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.faults import does_not_fit
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.thumbnails import shrink
from nucfl.data.rows import Rows, chunks, load_if_small, spool, transform
from nucfl.data.schema.conform import fit_pixels, picture_layout
from nucfl.data.schema.schema import Schema
from nucfl.models.backbones.features import extract
from nucfl.models.backbones.inputs import Contents, input_rows
from nucfl.models.backbones.module import Backbone
from nucfl.runtime.progress import progress_bar


def read_contents(
    contents: Contents, schema: Schema, backbone: Backbone | None, origin: str
) -> tuple[Rows, NDArray[np.bool_]]:
    """Raw rows, and which are blank where the raw rows themselves no longer show it."""
    if backbone is None:
        if not isinstance(contents, ImageFiles):
            raise does_not_fit(origin, "holds text, but the model does not take text.")
        size, mode = picture_layout(schema, origin)
        shape = size[::-1] if mode == "L" else (*size[::-1], 3)
        pixels = contents.rows(partial(shrink, size, mode), shape)
        fitted = transform(pixels, partial(fit_pixels, schema=schema, origin=origin))
        return load_if_small(fitted), np.zeros(len(fitted), bool)
    rows = input_rows(contents, backbone.recipe, origin)
    blank = np.zeros(len(rows), bool)
    if rows.ndim == 2:
        assert isinstance(contents, np.ndarray)
        blank[:] = [not text.strip() for text in contents]
    if not backbone.frozen:
        return load_if_small(rows), blank

    def compute() -> Iterator[NDArray[Any]]:
        done, bounds = 0, feature_bounds(schema)
        with progress_bar("Computing features", len(rows)) as advance:
            for chunk in chunks(rows, 64):
                if chunk.ndim > 2:
                    blank[done : done + len(chunk)] = np.ptp(chunk, axis=(1, 2)).max(1) == 0
                yield extract(backbone, chunk).clip(*bounds)
                done += len(chunk)
                advance(len(chunk))

    return spool(compute(), (len(rows), backbone.width), np.float32), blank


def feature_bounds(schema: Schema) -> NDArray[np.float32]:
    """The low and high that data.bounds kept each of a frozen backbone's features between."""
    largest = np.finfo(np.float32).max
    bounds = [schema.bounds.get(name, (-largest, largest)) for name in schema.input_names]
    return np.array(bounds, np.float32).T
