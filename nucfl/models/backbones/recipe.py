"""All that a backbone needs beside its weights. A finished model stores it, and so needs no hub."""

from typing import Any, Literal

from nucfl.data.images.resizing import Framing
from nucfl.data.schema.features import StrictModel

Pooling = Literal["own", "first", "mean", "last"]


class ImageInput(StrictModel):
    framing: Framing
    # For each channel, in levels from 0 to 255.
    mean: list[float]
    deviation: list[float]


class TextInput(StrictModel):
    tokenizer: str  # the JSON of a tokenizers.Tokenizer, set to cut a text at max_tokens
    max_tokens: int
    padding_id: int


class Recipe(StrictModel):
    name: str
    digest: str  # of the files that it was loaded from
    library: Literal["timm", "transformers"]
    config: dict[str, Any]
    input: ImageInput | TextInput
    # How positions become one vector: by the model's own pooling, or from its last layer.
    pooling: Pooling = "own"
