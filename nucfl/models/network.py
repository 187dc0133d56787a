"""A model whose trainable parameters, and their gradients, each live in one flat tensor."""

import hashlib
import warnings
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from nucfl.config.plugins import is_custom
from nucfl.config.sections import Config
from nucfl.data.schema.encoder import LazyTensor
from nucfl.models.architectures import Shape
from nucfl.models.building import build_module, model_error
from nucfl.models.given import Given, as_given
from nucfl.runtime.devices import convolve_channels_first, has_channels_last

if TYPE_CHECKING:
    from nucfl.models.backbones.chosen import ChosenBackbone

PARAMETERS, BUFFERS, FROZEN = "parameters", "buffers", "frozen"
_VALUES_PER_BATCH = 200_000


# PyTorch warns of a read-only array once in a process. A filter around every call is slow.
with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(np.frombuffer(bytes(8)))


def list_rounded(config: Config) -> tuple[str, ...]:
    """The arrays that travel in 8 bits. Buffers are few, and a rounded variance could be 0."""
    return (PARAMETERS,) if config.training.update_bits == 8 else ()


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Return a view that must not be written to, since a message's arrays share its bytes."""
    return torch.from_numpy(array)


class Network:
    """Each tensor of the module is trainable, a buffer, or frozen.

    Without `freezes`, frozen tensors count as buffers, as runs of format 1 have them.
    """

    def __init__(
        self,
        name: str,
        shape: Shape,
        classes: int,
        device: torch.device,
        seed: int = 0,
        freezes: bool = True,
        backbone: "ChosenBackbone | None" = None,
        given: Given | None = None,
    ) -> None:
        self._backbone, trained = backbone, backbone.trainable_part() if backbone else None
        self.module = as_given(build_module(name, shape, classes, seed, trained), given).to(device)
        # Batch normalisation absorbs large steps. They undo any other pretrained backbone.
        self.is_delicate = trained is not None and not any(
            isinstance(layer, _BatchNorm) for layer in trained.modules()
        )
        self.device, self._shape, self._classes = device, shape, classes
        # A user's model may call .view() on a convolution's output, which channels-last breaks.
        self._channels_last = self.is_built_in = not is_custom(name) and trained is None
        self._is_as_started = False  # no layer's mode has changed, unless the whole module's has
        if self._channels_last and not has_channels_last(device):
            convolve_channels_first(self.module)  # the flat order is the wire format, so it stays
        trainable = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self._shapes = {name: parameter.shape for name, parameter in trainable.items()}
        self.weights = torch.empty(sum(p.numel() for p in trainable.values()), device=device)
        self.gradient = torch.zeros_like(self.weights)
        self._views = []
        views = zip(self.split(self.weights), self.split(self.gradient), strict=True)
        for parameter, (weights, gradient) in zip(trainable.values(), views, strict=True):
            if parameter.ndim == 4 and self._channels_last:
                weights, gradient = weights.permute(0, 3, 1, 2), gradient.permute(0, 3, 1, 2)
            self._views.append((parameter, weights, gradient))
        self.reattach()

        self._frozen_norms = _frozen_norms(self.module) if freezes else []
        frozen = {id(buffer) for norm in self._frozen_norms for buffer in norm.buffers()}
        frozen |= {id(p) for p in self.module.parameters() if freezes and not p.requires_grad}
        owned = {id(parameter) for parameter in trainable.values()}
        self._groups: dict[str, list[str]] = {}
        for key, value in self.module.state_dict(keep_vars=True).items():
            if id(value) not in owned:
                kind = FROZEN if id(value) in frozen else BUFFERS
                dtype = str(value.dtype).removeprefix("torch.")
                self._groups.setdefault(f"{kind}.{dtype}", []).append(key)

    def reattach(self) -> None:
        """Restore the views into the flat tensors, which calls such as `zero_grad()` break."""
        for parameter, weights, gradient in self._views:
            if parameter.data_ptr() != weights.data_ptr():
                parameter.data = weights.copy_(parameter.detach())
            if parameter.grad is not gradient:
                if parameter.grad is not None:
                    gradient.copy_(parameter.grad)
                parameter.grad = gradient

    def start_training(self, batch_rows: int) -> None:
        # Visiting every layer is a good part of a small site's round, and most rounds need none.
        if self.module.training and self._is_as_started and batch_rows > 1:
            return
        self._is_as_started = self.is_built_in and batch_rows > 1
        self.module.train()
        for norm in self._frozen_norms:
            norm.eval()
        for layer in self.module.modules() if batch_rows == 1 else ():
            if isinstance(layer, _BatchNorm):  # one row has no variance, so it uses the running one
                layer.eval()

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return a view for each parameter, output units first, with its axes in memory order."""
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return [
            part.view(s[0], s[2], s[3], s[1])
            if len(s) == 4 and self._channels_last
            else part.view(s)
            for part, s in zip(parts, self._shapes.values(), strict=True)
        ]

    def to_vector(self, arrays: Mapping[str, NDArray[Any]]) -> Tensor:
        return as_tensor(arrays[PARAMETERS]).to(self.device)

    def to_arrays(self, vector: Tensor) -> dict[str, NDArray[Any]]:
        return {PARAMETERS: vector.cpu().numpy()}

    @property
    def layer_sizes(self) -> list[int]:
        sizes: dict[str, int] = {}
        for name, shape in self._shapes.items():
            layer = name.rpartition(".")[0]
            sizes[layer] = sizes.get(layer, 0) + shape.numel()
        return list(sizes.values())

    @property
    def buffer_names(self) -> list[str]:
        return [group for group in self._groups if group.startswith(BUFFERS)]

    def arrays(self, copy: bool = True) -> dict[str, NDArray[Any]]:
        """Return what each round sends: one array of parameters, and one of buffers a dtype."""
        return {PARAMETERS: self.weights.to("cpu", copy=copy).numpy(), **self._flatten(BUFFERS)}

    def frozen_arrays(self) -> dict[str, NDArray[Any]]:
        return self._flatten(FROZEN)

    def load(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Load what `arrays` or `frozen_arrays` returned."""
        self.reattach()
        if PARAMETERS in arrays:
            self.weights.copy_(as_tensor(arrays[PARAMETERS]))
        for group, tensors in self._tensors(arrays.keys() - {PARAMETERS}).items():
            parts = as_tensor(arrays[group]).split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.module.state_dict().items()
        } | (self._backbone.stored() if self._backbone else {})

    def overflows(self) -> bool:
        """Weights can be finite and yet so large that every output is not."""
        probe = torch.ones(2, *self._shape, device=self.device)
        return not np.isfinite(infer(self.module, nn.Identity(), probe)).all()

    def last_linear(self) -> nn.Linear:
        """Return the layer that makes the logits."""
        linears = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        if not linears or linears[-1].out_features != self._classes:
            raise model_error("this algorithm needs a model that ends in a torch.nn.Linear layer.")
        return linears[-1]

    def _flatten(self, kind: str) -> dict[str, NDArray[Any]]:
        groups = self._tensors([group for group in self._groups if group.startswith(kind)])
        flat = {group: torch.cat([t.reshape(-1) for t in own]) for group, own in groups.items()}
        return {group: tensor.cpu().numpy() for group, tensor in flat.items()}

    def _tensors(self, groups: Collection[str]) -> dict[str, list[Tensor]]:
        # They are looked up each time, because a module may replace a buffer, not update it.
        state = self.module.state_dict() if groups else {}
        return {group: [state[name] for name in self._groups[group]] for group in groups}


def _frozen_norms(module: nn.Module) -> list[nn.Module]:
    """Return the normalisation layers of wholly frozen submodules, which keep their statistics."""
    parameters = list(module.parameters())
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        return [layer for layer in module.modules() if isinstance(layer, _NormBase)]
    return [norm for child in module.children() for norm in _frozen_norms(child)]


def hash_arrays(arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()[:32]


def infer(
    module: nn.Module, encoder: Callable[[Tensor], Tensor], raw: Tensor | LazyTensor
) -> NDArray[np.float64]:
    """Return the logits of raw rows, in evaluation mode."""
    device = next(chain(module.parameters(), module.buffers())).device
    module.eval()
    # One array takes all the results. Small ones kept between large batches would fragment the
    # heap, and the process would grow with the rows.
    logits, start = np.empty((raw.shape[0], 0)), 0
    # Batches are sized so that activations stay small, whatever a row holds.
    size = max(16, _VALUES_PER_BATCH // max(1, raw.shape[1:].numel()))
    with torch.no_grad():
        for batch in raw.split(size):
            part = module(encoder(batch.to(device))).detach().cpu().numpy()
            if not start:
                logits = np.empty((raw.shape[0], *part.shape[1:]))
            logits[start : start + len(batch)] = part
            start += len(batch)
    return logits
