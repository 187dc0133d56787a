"""A backbone inside a model's file: its recipe and its weights, as more entries of the state dict.

So whatever copies a model's tensors copies all that it needs to predict without a hub.
"""

import torch
from torch import Tensor

from nucfl.models.backbones.module import Backbone
from nucfl.models.backbones.recipe import Recipe

_RECIPE = "backbone_recipe"
_FROZEN = "frozen_backbone."


def store_backbone(backbone: Backbone, with_weights: bool) -> dict[str, Tensor]:
    """The weights of one that trains are in the model's own state dict."""
    recipe = bytearray(backbone.recipe.model_dump_json().encode())
    weights = backbone.state_dict(prefix=_FROZEN) if with_weights else {}
    # Copies, because safetensors refuses tensors that share their memory.
    copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
    return {**copies, _RECIPE: torch.frombuffer(recipe, dtype=torch.uint8)}


def restore_backbone(state: dict[str, Tensor]) -> Backbone:
    """Take its entries out of `state`. Unless it is frozen, it has yet to get its weights."""
    backbone = Backbone(Recipe.model_validate_json(state.pop(_RECIPE).numpy().tobytes()))
    frozen = {k.removeprefix(_FROZEN): state.pop(k) for k in list(state) if k.startswith(_FROZEN)}
    if frozen:
        backbone.load_state_dict(frozen)
    return backbone.requires_grad_(not frozen)
