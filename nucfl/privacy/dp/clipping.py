"""Clipping each row's gradient, or each person's mean gradient.

Opacus measures the norms in a first backward pass. A second pass, with each row's loss scaled by
its clipping factor, leaves the sum in the parameters' own gradients.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from nucfl.privacy.dp.opacus_parts import GradSampleHooksFastGradientClipping as _Hooks
from nucfl.privacy.dp.opacus_parts import ft_compute_per_sample_gradient

MeanLoss = Callable[[Tensor, Tensor], Tensor]
Norms = dict[nn.Parameter, Tensor]
# Of rows' own gradients for one layer. A batch that would hold more is taken in pieces.
_VALUES_PER_PIECE = 1 << 25
# A person's rows may cancel. What rounding leaves of them is far under this share of their norms.
_ROUNDING = 1e-4


class Clipper:
    """Adds clipped gradients to a module's own. Made by `clipping`."""

    def __init__(self, module: nn.Module, clip: float) -> None:
        self._module = module
        self.hooks = _Hooks(module, loss_reduction="sum", max_grad_norm=clip)
        layers = {
            layer: own
            for layer in module.modules()
            if (own := [p for p in layer.parameters(recurse=False) if p.requires_grad])
        }
        # Asking for one small gradient of each layer runs every hook, and skips the large products.
        self._smallest = [min(own, key=Tensor.numel) for own in layers.values()]
        held = [
            p.numel() for layer, own in layers.items() if type(layer) is not nn.Linear for p in own
        ]
        self._rows_per_piece = max(1, _VALUES_PER_PIECE // max(held, default=1))
        self._layer_types = {type(layer) for layer in layers}

    def accumulate(
        self, inputs: Tensor, labels: Tensor, loss: MeanLoss, people: Tensor | None = None
    ) -> None:
        """`loss` must be a mean of terms that each depend on one row.

        `people` says whose each row is, in rising order. It is then each person's mean gradient
        that is clipped.
        """
        start = 0
        while start < len(labels):
            end = min(len(labels), start + self._rows_per_piece)
            if people is not None:  # a piece ends with a person's last row
                end = int((people <= people[end - 1]).sum())
            own = None if people is None else people[start:end]
            self._accumulate_piece(inputs[start:end], labels[start:end], loss, own)
            start = end

    def _accumulate_piece(
        self, inputs: Tensor, labels: Tensor, loss: MeanLoss, people: Tensor | None
    ) -> None:
        self.hooks.enable_hooks()
        logits = self._module(inputs)
        (slopes,) = torch.autograd.grad(loss(logits, labels) * len(labels), logits)
        if people is None:
            self._measure_rows()
        else:
            _, people, sizes = people.unique(return_inverse=True, return_counts=True)
            slopes = slopes / sizes[people, None]
            self._measure_people(people, sizes)
        torch.autograd.grad(logits, self._smallest, slopes, retain_graph=True)
        self.hooks.disable_hooks()
        factors = self.hooks.get_clipping_coef()
        usable = self.hooks.per_sample_gradient_norms.isfinite()
        if usable.all():
            logits.backward(slopes * factors[:, None])
        else:
            # What overflows counts as nothing. NaN in the update would give it away.
            rest = None if people is None else people[usable]
            self.accumulate(inputs[usable], labels[usable], loss, rest)

    def _measure_rows(self) -> None:
        self.hooks.GRAD_SAMPLERS = _Hooks.GRAD_SAMPLERS
        self.hooks.NORM_SAMPLERS = _Hooks.NORM_SAMPLERS | {nn.Linear: _linear_norms}

    def _measure_people(self, people: Tensor, sizes: Tensor) -> None:
        """Opacus is given a person's norm for each of their rows, so these get one factor."""
        self.hooks.GRAD_SAMPLERS = dict.fromkeys(
            self._layer_types, partial(_norms_by_person, people)
        )
        self.hooks.NORM_SAMPLERS = {nn.Linear: partial(_linear_norms_by_person, people, sizes)}


def _linear_norms(layer: nn.Module, inputs: list[Tensor], slopes: Tensor) -> Norms:
    """Opacus multiplies squares. In float32 a tiny slope's is 0, and would hide a huge input."""
    device = "cpu" if slopes.device.type == "mps" else slopes.device  # MPS has no float64
    wide = [part.to(device).double() for part in (inputs[0], slopes)]
    norms = _Hooks.NORM_SAMPLERS[nn.Linear](layer, wide[:1], wide[1])
    return {parameter: own.float().to(slopes.device) for parameter, own in norms.items()}


def _linear_norms_by_person(
    people: Tensor, sizes: Tensor, layer: nn.Module, inputs: list[Tensor], slopes: Tensor
) -> Norms:
    """Opacus sums over a sequence before it takes the norm, so a person's rows are made one."""
    by_row = _linear_norms(layer, inputs, slopes)
    by_person = {parameter: own.new_empty(len(sizes)) for parameter, own in by_row.items()}
    for size in sizes.unique().tolist():
        rows = sizes[people] == size
        joined = [
            part[rows].unflatten(0, (-1, size)).flatten(1, -2) for part in (inputs[0], slopes)
        ]
        for parameter, own in _linear_norms(layer, joined[:1], joined[1]).items():
            by_person[parameter][sizes == size] = own
    return {key: _spread(by_person[key], own, people) for key, own in by_row.items()}


def _norms_by_person(
    people: Tensor, layer: nn.Module, inputs: list[Tensor], slopes: Tensor
) -> Norms:
    """For a layer whose rows' gradients Opacus holds. Each gives way to a vector of one norm."""
    sampler = _Hooks.GRAD_SAMPLERS.get(type(layer), ft_compute_per_sample_gradient)
    norms = {}
    for parameter, gradients in sampler(layer, inputs, slopes).items():
        rows = gradients.reshape(len(people), -1)
        summed = _sum_by_person(rows, people).norm(dim=1)
        norms[parameter] = _spread(summed, rows.norm(dim=1), people)[:, None]
    return norms


def _spread(by_person: Tensor, by_row: Tensor, people: Tensor) -> Tensor:
    return (by_person + _ROUNDING * _sum_by_person(by_row, people))[people]


def _sum_by_person(rows: Tensor, people: Tensor) -> Tensor:
    return rows.new_zeros(int(people[-1]) + 1, *rows.shape[1:]).index_add_(0, people, rows)


def _contiguous_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # Opacus reads a convolution's input by its strides, and gets wrong norms from channels-last.
    return inputs[0].clone(memory_format=torch.contiguous_format)


@contextmanager
def clipping(module: nn.Module, clip: float) -> Iterator[Clipper]:
    for layer in module.modules():
        if getattr(layer, "inplace", False):  # the same function, in a form that hooks allow
            layer.inplace = False  # type: ignore[assignment]
        if hasattr(layer, "one_pass_a_row"):  # or each window of a long text would count as a row
            layer.one_pass_a_row = True  # type: ignore[assignment]
    convolutions = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    contiguous = [layer.register_forward_pre_hook(_contiguous_input) for layer in convolutions]
    clipper = Clipper(module, clip)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield clipper
    finally:
        clipper.hooks.remove_hooks()
        for hook in contiguous:
            hook.remove()


def has_fused_recurrence(module: nn.Module) -> bool:
    layers = (layer for layer in module.modules() if isinstance(layer, nn.RNNBase))
    return any(p.requires_grad for layer in layers for p in layer.parameters())


def why_dp_unsupported(module: nn.Module, shape: tuple[int, ...]) -> str | None:
    """Why this model's rows cannot be clipped one by one, if so.

    It is tried on made-up rows, in the mode that it trains in.
    """
    if has_fused_recurrence(module):
        return "PyTorch's own LSTM, GRU and RNN layers give no gradient for each row"
    module = copy.deepcopy(module).cpu()
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            return "its BatchNorm layers mix the rows of a batch"
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.eval()
    inputs = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    labels, clip = torch.tensor([0, 1, 0]), 1e-2
    trainable = [p for p in module.parameters() if p.requires_grad]
    buffers = [buffer.clone() for buffer in module.buffers()]

    expected = torch.zeros(sum(p.numel() for p in trainable))
    try:
        for row, label in zip(inputs.split(1), labels.split(1), strict=True):
            own = torch.autograd.grad(nn.functional.cross_entropy(module(row), label), trainable)
            flat = torch.cat([part.reshape(-1) for part in own])
            expected += flat * (clip / flat.norm()).clamp(max=1)
        module.zero_grad()
        with clipping(module, clip) as clipper:
            clipper.accumulate(inputs, labels, nn.functional.cross_entropy)
    except (RuntimeError, AttributeError, ValueError, TypeError, IndexError) as error:
        return f"Opacus cannot find its gradient for each row ({str(error).splitlines()[0][:200]})"
    if not all(map(torch.equal, buffers, module.buffers())):
        return "it keeps statistics of its inputs in buffers"
    found = torch.cat([p.grad.reshape(-1) for p in trainable if p.grad is not None])
    if (found - expected).norm() > 1e-3 * clip:
        return "a row's gradient is not the same alone as in a batch"
    return None
