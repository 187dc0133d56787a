"""A backbone as a module: the rows that it takes, their features, and its entries in a file.

Its recipe and weights are stored in the state dict, so a copy of a model's tensors can predict
without a hub.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.findings import data_error
from nucfl.data.schema.conform import pixel_range
from nucfl.data.schema.features import inputs_last
from nucfl.data.storage import Indices, LazyRows, chunks
from nucfl.errors import InputError
from nucfl.models.backbones.folders import KEY, WEIGHTS, bad_backbone, matching, require_extra
from nucfl.models.backbones.framing import Framing
from nucfl.models.backbones.recipe import (
    ImageInput,
    Recipe,
    build_timm,
    build_transformers,
    read_recipe,
)
from nucfl.models.backbones.texts import NO_TOKEN, TextInput, average_windows, pool, token_rows

BATCH_SIZE = 16
_RECIPE = "backbone_recipe"
_UNLOADABLE = "cannot be loaded as an image or text backbone"
_FROZEN = "frozen_backbone."


class Backbone(nn.Module):
    """Takes pixels from 0 to 255 with channels first, or token ids padded with NO_TOKEN."""

    model: Any
    mean: Tensor
    deviation: Tensor
    width: int  # the number of features
    one_pass_a_row = False  # private training sets this, as in `average_windows`

    def __init__(self, recipe: Recipe, weights: dict[str, Tensor] | None = None) -> None:
        """Without `weights`, the caller must load a state dict."""
        super().__init__()
        require_extra(recipe.name, recipe.library)
        with _blaming(recipe.name), torch.random.fork_rng(devices=[]):
            if recipe.library == "timm":
                assert isinstance(recipe.input, ImageInput)
                self.model = build_timm(recipe.config, recipe.input.framing.size, weights)
            else:
                self.model, pooling = build_transformers(recipe.config, recipe.pooling, weights)
                recipe = recipe.model_copy(update={"pooling": pooling})
        self.recipe = recipe
        # This lets a vision transformer take another size than the one that it was trained on.
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options: dict[str, Any] = {"interpolate_pos_encoding": True} if resizable else {}
        if isinstance(recipe.input, ImageInput):
            for name in ("mean", "deviation"):
                values = torch.tensor(getattr(recipe.input, name)).view(-1, 1, 1)
                self.register_buffer(name, values, persistent=False)
        problem = f"gives no features for a row of shape {self.input_shape}"
        hint = " Try without data.image_size." if isinstance(recipe.input, ImageInput) else ""
        with _blaming(recipe.name, problem, hint), torch.no_grad():
            _, self.width = self.eval()(torch.ones(1, *self.input_shape)).shape

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    @property
    def input_shape(self) -> tuple[int, ...]:
        if isinstance(self.recipe.input, TextInput):
            return (self.recipe.input.max_tokens,)
        width, height = self.recipe.input.framing.size
        return 3, height, width

    def forward(self, rows: Tensor) -> Tensor:
        if isinstance(self.recipe.input, TextInput):
            encode = partial(self._text_features, padding_id=self.recipe.input.padding_id)
            return average_windows(encode, rows.long(), self.recipe.input, self.one_pass_a_row)
        pixels = rows.float()
        key = "in_chans" if self.recipe.library == "timm" else "num_channels"
        if self.recipe.config.get("model_args", self.recipe.config).get(key) == 1:
            pixels = pixels.mean(1, keepdim=True)
        pixels = (pixels - self.mean) / self.deviation
        if self.recipe.library == "timm":
            features: Tensor = self.model(pixels)
            return features
        options = self._options
        if self.recipe.config.get("model_type") == "vit_mae":
            # It sorts the patches by this noise, and would draw its own.
            height, width = (side // self.model.config.patch_size for side in pixels.shape[2:])
            order = torch.arange(height * width, dtype=pixels.dtype, device=pixels.device)
            options = {**options, "noise": order.expand(pixels.shape[0], -1)}
        outputs = self.model(pixel_values=pixels, **options)
        pooled: Tensor | None = getattr(outputs, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        states: Tensor = outputs.last_hidden_state
        return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]

    def _text_features(self, ids: Tensor, padding_id: int) -> Tensor:
        present = ids > NO_TOKEN
        if not torch.compiler.is_exporting():
            longest = max(1, int(present.sum(1).max()))
            ids, present = ids[:, :longest], present[:, :longest]
        ids = torch.where(present, ids, padding_id)
        states: Tensor = self.model(input_ids=ids, attention_mask=present.long()).last_hidden_state
        modes = self.recipe.pooling
        pooled = [pool(states, present, m) for m in ([modes] if isinstance(modes, str) else modes)]
        return torch.cat(pooled, 1)


def extract(backbone: Backbone, rows: NDArray[Any]) -> NDArray[np.float32]:
    """The features of token ids, or of pixels with channels last."""
    device = next(backbone.parameters()).device
    features = [np.zeros((0, backbone.width), np.float32)]
    with torch.no_grad():
        for batch in chunks(rows, BATCH_SIZE):
            inputs = torch.tensor(batch, device=device)
            inputs = inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs
            features.append(backbone(inputs).cpu().numpy())
    return np.concatenate(features)


def load_backbone(name: str, folder: Path, side: int | None, as_released: bool = False) -> Backbone:
    """`side` replaces the size of image that the model was trained on."""
    with _blaming(name):
        recipe = read_recipe(name, folder, side, as_released)
        weights = {k: v for path in matching(folder, WEIGHTS) for k, v in load_file(path).items()}
    backbone = Backbone(recipe, weights)
    # Levels from 0 to 4 are token ids too.
    row = (torch.arange(math.prod(backbone.input_shape)) % 5).view(1, *backbone.input_shape)
    with _blaming(name), torch.random.fork_rng(devices=[]), torch.no_grad():
        if not torch.allclose(backbone(row), backbone(row), rtol=1e-3, atol=1e-4):
            raise bad_backbone(name, "gives the same row other features each time. Choose another.")
    return backbone


@contextmanager
def _blaming(name: str, problem: str = _UNLOADABLE, hint: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own for each kind of bad file
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        if isinstance(error, KeyError):
            cause = f"its settings lack {error}"
        raise bad_backbone(name, f"{problem}: {cause}.{hint}") from error


def store_backbone(backbone: Backbone, with_weights: bool) -> dict[str, Tensor]:
    """Return the entries to store. A fine-tuned backbone's weights are already the model's."""
    recipe = bytearray(backbone.recipe.model_dump_json().encode())
    weights = backbone.state_dict(prefix=_FROZEN) if with_weights else {}
    # They are copied, because safetensors refuses tensors that share their memory.
    copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in weights.items()}
    return {**copies, _RECIPE: torch.frombuffer(recipe, dtype=torch.uint8)}


def restore_backbone(state: dict[str, Tensor]) -> Backbone:
    """Take the backbone's entries out of `state`. A fine-tuned one gets its weights later."""
    backbone = Backbone(Recipe.model_validate_json(state.pop(_RECIPE).numpy().tobytes()))
    frozen = {k.removeprefix(_FROZEN): state.pop(k) for k in list(state) if k.startswith(_FROZEN)}
    if frozen:
        backbone.load_state_dict(frozen)
    return backbone.requires_grad_(not frozen)


def split_backbone(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The model's own entries of `state`, and the keys of [model] that name its backbone."""
    recipe = Recipe.model_validate_json(state[_RECIPE].numpy().tobytes())
    own = {k: v for k, v in state.items() if k != _RECIPE and not k.startswith(_FROZEN)}
    return own, {"backbone": recipe.name, "finetune": len(own) + 1 == len(state)}


def input_rows(dataset: Dataset, options: ReadOptions, recipe: Recipe) -> LazyRows:
    """Token ids, or pixels with channels last. Nothing is computed until they are read."""
    takes, x, origin = recipe.input, np.asarray(dataset.x), dataset.origin
    if isinstance(takes, TextInput):
        if dataset.kind == "images" or x.dtype != object:
            problem = f"{recipe.name} takes text. Name the column of {origin} in data.text."
            raise data_error("bad-setting", f"{KEY}: {problem}", "data.text")
        return token_rows(x, takes)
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


def _frame(x: NDArray[Any], white: int, framing: Framing, rows: Indices) -> NDArray[np.uint8]:
    pixels = inputs_last(np.rint(x[rows] * (255 / white)).astype(np.uint8))
    if pixels.shape[3:] == (1,):
        pixels = pixels[..., 0]
    return np.stack([framing.apply(Image.fromarray(picture)) for picture in pixels])
