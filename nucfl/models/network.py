"""A model whose trainable parameters, and their gradients, each live in one flat tensor."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nucfl.config.plugins import is_custom, look_up
from nucfl.errors import InputError, shareable
from nucfl.models.architectures import ARCHITECTURES, Shape
from nucfl.runtime.devices import seed_device

PARAMETERS = "parameters"
_VALUES_PER_BATCH = 200_000


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A view, to be read only: arrays from a message share its bytes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def build_module(name: str, shape: Shape, classes: int, seed: int = 0) -> nn.Module:
    """The named model, tried once, so that a wrong one is refused before any training."""
    build = look_up("model.name", name, ARCHITECTURES)
    if not is_custom(name) and name != "mlp" and len(shape) != 3:
        raise shareable(f"model.name: {name} takes images, which these rows are not. Use mlp.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        seed_device(torch.device("cpu"), seed)
        try:
            module = build(shape, classes)
            dtypes = {p.dtype for p in module.parameters()}
            logits = module.eval()(torch.zeros(2, *shape)) if dtypes <= {torch.float32} else None
        except Exception as error:  # a user's model may raise anything
            raise InputError(
                f"model.name: {name}({shape}, {classes}) should return a torch.nn.Module for "
                f"rows of that shape, but: {type(error).__name__}: {error}"
            ) from error
    if dtypes - {torch.float32} or any(b.dtype == torch.bfloat16 for b in module.buffers()):
        raise shareable(
            f"model.name: {name} must hold float32 weights, not bfloat16 or another type. "
            "Call .float() on it; training.mixed_precision gives bfloat16 arithmetic."
        )
    if not any(p.requires_grad for p in module.parameters()):
        raise shareable(f"model.name: {name} has no trainable parameters.")
    if getattr(logits, "shape", None) != (2, classes):
        raise shareable(f"model.name: {name} must return one logit for each of {classes} classes.")
    assert isinstance(module, nn.Module)
    return module


def batches(inputs: Tensor) -> Iterator[Tensor]:
    """Slices for inference, sized so that activations stay small whatever a row holds."""
    yield from inputs.split(max(16, _VALUES_PER_BATCH // max(1, inputs.shape[1:].numel())))


class Network:
    def __init__(
        self, name: str, shape: Shape, classes: int, device: torch.device, seed: int = 0
    ) -> None:
        self.module = build_module(name, shape, classes, seed).to(device)
        self.device = device
        # A user's model may call .view() on a convolution's output, which channels-last breaks.
        self._channels_last = not is_custom(name)
        trainable = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self._shapes = {name: parameter.shape for name, parameter in trainable.items()}
        self.weights = torch.empty(sum(p.numel() for p in trainable.values()), device=device)
        self.gradient = torch.zeros_like(self.weights)
        views = zip(self.split(self.weights), self.split(self.gradient), strict=True)
        for parameter, (weights, gradient) in zip(trainable.values(), views, strict=True):
            if parameter.ndim == 4 and self._channels_last:
                weights, gradient = weights.permute(0, 3, 1, 2), gradient.permute(0, 3, 1, 2)
            parameter.data = weights.copy_(parameter.detach())
            parameter.grad = gradient

        owned = {id(parameter) for parameter in trainable.values()}
        self._buffer_names: dict[str, list[str]] = {}
        for key, value in self.module.state_dict(keep_vars=True).items():
            if id(value) not in owned:
                group = "buffers." + str(value.dtype).removeprefix("torch.")
                self._buffer_names.setdefault(group, []).append(key)

    def split(self, flat: Tensor) -> list[Tensor]:
        """One view a parameter, output units first, with its axes in memory order."""
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return [
            part.view(s[0], s[2], s[3], s[1])
            if len(s) == 4 and self._channels_last
            else part.view(s)
            for part, s in zip(parts, self._shapes.values(), strict=True)
        ]

    @property
    def layer_sizes(self) -> list[int]:
        sizes: dict[str, int] = {}
        for name, shape in self._shapes.items():
            layer = name.rpartition(".")[0]
            sizes[layer] = sizes.get(layer, 0) + shape.numel()
        return list(sizes.values())

    def arrays(self, copy: bool = True) -> dict[str, NDArray[Any]]:
        """The parameters as one array, and the buffers as one array a dtype."""
        arrays = {PARAMETERS: self.weights.to("cpu", copy=copy).numpy()}
        for group, buffers in self._buffers().items():
            arrays[group] = torch.cat([buffer.reshape(-1) for buffer in buffers]).cpu().numpy()
        return arrays

    def load(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.weights.copy_(as_tensor(arrays[PARAMETERS]))
        for group, buffers in self._buffers().items():
            parts = as_tensor(arrays[group]).split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.copy_(part.view(buffer.shape))

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.module.state_dict().items()
        }

    def _buffers(self) -> dict[str, list[Tensor]]:
        # Looked up each time, because a module may replace a buffer instead of updating it.
        state = self.module.state_dict() if self._buffer_names else {}
        return {group: [state[n] for n in names] for group, names in self._buffer_names.items()}


def infer(module: nn.Module, encoder: nn.Module, raw: Tensor) -> NDArray[np.float64]:
    """Logits of raw rows, in evaluation mode."""
    device = next(module.parameters()).device
    module.eval()
    with torch.no_grad():
        logits = [module(encoder(batch.to(device))) for batch in batches(raw)]
    return torch.cat(logits).cpu().numpy().astype(np.float64)


def last_linear(module: nn.Module, classes: int) -> nn.Linear:
    """The layer that makes the logits, which CCVR retrains."""
    linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    if not linears or linears[-1].out_features != classes:
        raise shareable("CCVR needs a model that ends in a torch.nn.Linear layer.")
    return linears[-1]
