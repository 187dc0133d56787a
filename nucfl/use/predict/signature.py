"""What an ONNX file takes, and how that becomes the raw rows that the model was trained on."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nucfl.data.schema.schema import Schema
from nucfl.models.backbones.module import NO_TOKEN, Backbone
from nucfl.models.backbones.recipe import ImageInput
from nucfl.use.predict.contents import feature_bounds


@dataclass(frozen=True)
class Signature:
    probe: dict[str, NDArray[np.float32] | NDArray[np.int64]]  # some rows of each input, by name
    free_axes: dict[int, str]
    to_raw: nn.Module
    wording: str
    metadata: dict[str, object]


class _BackboneInputs(nn.Module):
    bounds: Tensor

    def __init__(self, backbone: Backbone, schema: Schema) -> None:
        super().__init__()
        self.frozen = backbone if backbone.frozen else None
        self._tokens = backbone.input_shape[0]
        self.register_buffer("bounds", torch.tensor(feature_bounds(schema)))

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            values = torch.where(mask > 0, values, NO_TOKEN)
        if self.frozen:
            features = self.frozen(values.permute(0, 3, 1, 2) if mask is None else values)
            return torch.clamp(features, self.bounds[0], self.bounds[1])
        if mask is None:
            return values
        # The Encoder takes rows of one length.
        return nn.functional.pad(values, (0, self._tokens - values.shape[1]), value=NO_TOKEN)


def backbone_signature(backbone: Backbone, schema: Schema, rows: int) -> Signature:
    takes, rng = backbone.recipe.input, np.random.default_rng(0)
    to_raw = _BackboneInputs(backbone, schema)
    if isinstance(takes, ImageInput):
        pixels = rng.uniform(0, 255, (rows, *takes.framing.shape)).astype(np.float32)
        shape = ", ".join(map(str, ("batch", *takes.framing.shape)))
        wording = f"float32 ({shape}), resized and cut as its `image` metadata says"
        image = takes.framing.model_dump(exclude={"kept"})
        return Signature({"input": pixels}, {0: "batch"}, to_raw, wording, _metadata(image=image))
    length = min(takes.max_tokens - 1, 16)
    ids = rng.integers(backbone.model.get_input_embeddings().num_embeddings, size=(rows, length))
    mask = (np.arange(length) < rng.integers(2, length + 1, (rows, 1))).astype(np.int64)
    return Signature(
        {"input_ids": ids, "attention_mask": mask},
        {0: "batch", 1: "tokens"},
        to_raw,
        "int64 input_ids and attention_mask (batch, tokens), from its `tokenizer` metadata",
        _metadata(tokenizer=takes.tokenizer),
    )


def _metadata(**facts: object) -> dict[str, object]:
    # The schema's ranges are those of the features, which the file's user never sees.
    return {**facts, "ranges": None, "fewest_inputs": None}
