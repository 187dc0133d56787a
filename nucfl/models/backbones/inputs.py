"""A site's texts, image files or arrays of pixels as the rows that a backbone takes."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.findings import data_error
from nucfl.data.schema.conform import pixel_range
from nucfl.data.schema.features import inputs_last
from nucfl.data.storage import Indices, LazyRows
from nucfl.models.backbones.folders import KEY
from nucfl.models.backbones.module import NO_TOKEN
from nucfl.models.backbones.recipe import Framing, Recipe, TextInput


def input_rows(dataset: Dataset, options: ReadOptions, recipe: Recipe) -> LazyRows:
    """Token ids, or pixels with channels last. Nothing is computed until they are read."""
    takes, x, origin = recipe.input, np.asarray(dataset.x), dataset.origin
    if isinstance(takes, TextInput):
        if dataset.kind == "images" or x.dtype != object:
            problem = f"{recipe.name} takes text. Name the column of {origin} in data.text."
            raise data_error("bad-setting", f"{KEY}: {problem}", "data.text")
        read = partial(_tokenize, x, takes)
        return LazyRows(read, np.arange(len(x)), (takes.max_tokens,), np.dtype(np.int32))
    framing = takes.framing
    if dataset.kind == "images":
        return dataset.image_files(options).rows(framing.apply, framing.shape)
    if x.ndim not in (3, 4) or inputs_last(x).shape[-1] not in (1, 3):
        problem = f"{recipe.name} takes grey or colour images, which {origin} does not hold."
        advice = "If a column names image files, give it in data.image."
        raise data_error("bad-setting", f"{KEY}: {problem} {advice}", "data.image")
    frame = partial(_frame, x, _find_white(x, origin), framing)
    return LazyRows(frame, np.arange(len(x)), framing.shape, np.dtype(np.uint8))


def _find_white(pixels: NDArray[Any], origin: str) -> int:
    if pixels.dtype == np.uint8 or not len(pixels):
        return 255
    if pixels.min() >= 0 and pixels.max() <= 1:
        return 1
    if pixel_range(pixels) != "0 to 255":
        problem = f"{origin} has pixels that run neither from 0 to 1 nor from 0 to 255."
        raise data_error("bad-values", f"{problem} A backbone scales them itself, so rescale them.")
    return 255


@lru_cache(maxsize=1)
def _tokenizer(definition: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(definition)


def _tokenize(texts: NDArray[np.object_], text: TextInput, rows: Indices) -> NDArray[np.int32]:
    ids = np.full((len(rows), text.max_tokens), NO_TOKEN, np.int32)
    for row, words in zip(ids, texts[rows], strict=True):
        tokens = _tokenizer(text.tokenizer).encode(words).ids
        row[: len(tokens)] = tokens
    return ids


def _frame(x: NDArray[Any], white: int, framing: Framing, rows: Indices) -> NDArray[np.uint8]:
    pixels = inputs_last(np.rint(x[rows] * (255 / white)).astype(np.uint8))
    if pixels.shape[3:] == (1,):
        pixels = pixels[..., 0]
    return np.stack([framing.apply(Image.fromarray(picture)) for picture in pixels])
