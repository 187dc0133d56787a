"""Raw rows conformed to a schema's layout, for training, testing and prediction alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.data.findings import data_error, does_not_fit
from nucfl.data.schema.features import FLOAT32_MAX, Column, channel_axis
from nucfl.data.schema.schema import PixelRange, Schema
from nucfl.data.storage import Rows


def compact(x: NDArray[Any], origin: str) -> NDArray[Any]:
    """Numbers as uint8 or float32. NaN means missing, which only a feature can be."""
    if x.dtype.kind not in "biuf":
        raise data_error("bad-values", f"{origin} must hold numbers as inputs, not {x.dtype}.")
    if x.dtype == np.uint8:
        return x
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    bad = ~np.isfinite(x) if x.ndim > 2 else np.isinf(x)
    if bad.any():
        row = np.unravel_index(bad.argmax(), bad.shape)[0]
        problem = f"has a value that is not a finite number (under {FLOAT32_MAX:.0e}) in row {row}"
        raise data_error("bad-values", f"{origin} {problem}, counting from 0. Mend that row.")
    return x


def pixel_range(x: Rows) -> PixelRange | None:
    """The scale of images, where their values show it."""
    if x.ndim > 2 and x.dtype == np.uint8:
        return "0 to 255"
    if x.ndim < 3 or not x.nbytes:
        return None
    x = np.asarray(x)
    low, high = x.min(), x.max()
    if low >= 0 and high <= 1 and ((x > 0) & (x < 1)).any():
        return "0 to 1"
    return "0 to 255" if low >= 0 and 127 < high <= 255 else None


def conform_shape(x: NDArray[Any], schema: Schema, origin: str) -> NDArray[Any]:
    """Arrays in the schema's shape. They may be flat, or differ by an axis of length 1."""
    if schema.kind == "table":
        raise does_not_fit(origin, "holds arrays, but the model takes a table with named columns.")
    own, expected = ([side for side in s if side != 1] for s in (x.shape[1:], schema.shape))
    if x.shape[1:] != (math.prod(schema.shape),) and (x.ndim < 2 or own != expected):
        wanted = ", ".join(map(str, ("rows", *schema.shape)))
        raise does_not_fit(origin, f"has the shape {x.shape}, but the model takes ({wanted}).")
    x = compact(x.reshape(len(x), *schema.shape), origin)
    found = pixel_range(x)
    if len({found, schema.pixel_range} - {None}) > 1:
        problem = f"has pixels from {found}, but the model takes {schema.pixel_range}."
        raise does_not_fit(origin, f"{problem} Rescale them.")
    return x


def picture_layout(schema: Schema, origin: str) -> tuple[tuple[int, int], str]:
    """The (width, height) and Pillow mode in which this schema takes image files."""
    channels, *sides = schema.encoded_shape
    if schema.pixel_range != "0 to 255" or not schema.is_image or channels not in (1, 3):
        raise does_not_fit(origin, "holds images, but the model does not take 8-bit images.")
    return (sides[1], sides[0]), "L" if channels == 1 else "RGB"


def conform_pixels(x: NDArray[np.uint8], schema: Schema, origin: str) -> NDArray[np.uint8]:
    """Thumbnails (grey, or with channels last) in the schema's size and colours."""
    size, mode = picture_layout(schema, origin)
    shape = (size[1], size[0]) if mode == "L" else (size[1], size[0], 3)
    if x.shape[1:] != shape:
        conformed = np.empty((len(x), *shape), np.uint8)
        for row, image in enumerate(map(Image.fromarray, x)):
            conformed[row] = image.resize(size, Image.Resampling.BICUBIC).convert(mode)
        x = conformed
    if mode == "RGB" and channel_axis(schema.shape) == 0:
        return np.moveaxis(x, -1, 1)
    return x.reshape(len(x), *schema.shape)


def conform_columns(
    x: NDArray[np.float32], columns: Sequence[Column], schema: Schema, origin: str
) -> NDArray[np.float32]:
    """A table's values in the schema's column order and category codes.

    A column that the table lacks, and a category that the schema lacks, are missing.
    """
    if schema.kind != "table":
        raise does_not_fit(origin, "is a table, but the model was trained on arrays or images.")
    places = {column.name: place for place, column in enumerate(columns)}
    conformed = np.full((len(x), len(schema.columns)), np.nan, np.float32)
    for values, wanted in zip(conformed.T, schema.columns, strict=True):
        place = places.get(wanted.name)
        if place is None or wanted.kind == "empty" or np.isnan(x[:, place]).all():
            continue
        if (own := columns[place]).kind != wanted.kind:
            words = "numbers" if wanted.kind == "number" else "text"
            raise does_not_fit(origin, f"must hold {words} in column {own.name}, as the sites do.")
        is_alike = own.categories == wanted.categories
        values[:] = x[:, place] if is_alike else own.recode(x[:, place], wanted)
        if wanted.name in schema.missing_zeros:
            values[values == 0] = np.nan
    return conformed
