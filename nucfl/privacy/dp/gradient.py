"""DP-SGD, as parts for the one training loop: draw rows, clip each gradient, and add noise.

Opacus measures each row's gradient norm in a first backward pass. A second pass, with each row's
loss scaled by its clipping factor, leaves the sum in the parameters' own gradients.
"""

import copy
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from nucfl.client.training import Batches, Trainer
from nucfl.data.schema.encoder import augment
from nucfl.models.network import Network
from nucfl.privacy.dp.accounting import Schedule, SiteBudget
from nucfl.privacy.dp.noise import SecretStream
from nucfl.privacy.dp.opacus_parts import GradSampleHooksFastGradientClipping
from nucfl.runtime.devices import seed_device

MeanLoss = Callable[[Tensor, Tensor], Tensor]
# Of rows' own gradients for one layer. A batch that would hold more is taken in pieces.
_VALUES_PER_PIECE = 1 << 25


class Clipper:
    """Adds clipped gradients to a module's own. Made by `clipping`."""

    def __init__(self, module: nn.Module, clip: float) -> None:
        self._module = module
        self.hooks = GradSampleHooksFastGradientClipping(
            module, loss_reduction="sum", max_grad_norm=clip
        )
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

    def accumulate(self, inputs: Tensor, labels: Tensor, loss: MeanLoss) -> None:
        """`loss` must be a mean of terms that each depend on one row."""
        for start in range(0, len(labels), self._rows_per_piece):
            rows = slice(start, start + self._rows_per_piece)
            self._accumulate_piece(inputs[rows], labels[rows], loss)

    def _accumulate_piece(self, inputs: Tensor, labels: Tensor, loss: MeanLoss) -> None:
        self.hooks.enable_hooks()
        logits = self._module(inputs)
        (slopes,) = torch.autograd.grad(loss(logits, labels) * len(labels), logits)
        torch.autograd.grad(logits, self._smallest, slopes, retain_graph=True)
        self.hooks.disable_hooks()
        factors = self.hooks.get_clipping_coef()
        usable = self.hooks.per_sample_gradient_norms.isfinite()
        if usable.all():
            logits.backward(slopes * factors[:, None])
        else:
            # A row that overflows counts as nothing. NaN in the update would give it away.
            self.accumulate(inputs[usable], labels[usable], loss)


def _contiguous_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # Opacus reads a convolution's input by its strides, and gets wrong norms from channels-last.
    return inputs[0].clone(memory_format=torch.contiguous_format)


@contextmanager
def clipping(module: nn.Module, clip: float) -> Iterator[Clipper]:
    for layer in module.modules():
        if getattr(layer, "inplace", False):  # the same function, in a form that hooks allow
            layer.inplace = False  # type: ignore[assignment]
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


def why_dp_unsupported(module: nn.Module, shape: tuple[int, ...]) -> str | None:
    """Why this model's rows cannot be clipped one by one, if so.

    It is tried on made-up rows, in the mode that it trains in.
    """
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
    except (RuntimeError, NotImplementedError, AttributeError, ValueError) as error:
        return f"Opacus cannot find its gradient for each row ({str(error).splitlines()[0][:200]})"
    if not all(map(torch.equal, buffers, module.buffers())):
        return "it keeps statistics of its inputs in buffers"
    found = torch.cat([p.grad.reshape(-1) for p in trainable if p.grad is not None])
    if (found - expected).norm() > 1e-3 * clip:
        return "a row's gradient is not the same alone as in a batch"
    return None


@dataclass(frozen=True)
class PoissonBatches:
    """An epoch's worth of batches, each drawn anew from all the rows. One may be empty."""

    rows: Batches
    schedule: Schedule
    stream: SecretStream

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows = self.rows
        for _ in range(self.schedule.steps_per_epoch):
            drawn = self.stream.sample(len(rows.labels), self.schedule.rate).to(rows.labels.device)
            inputs = rows.encoder(rows.raw.index_select(0, drawn))
            if rows.augmented and len(drawn):
                inputs = augment(inputs, rows.generator)
            yield inputs, rows.labels[drawn]


@contextmanager
def private_trainer(plain: Trainer, network: Network, budget: SiteBudget) -> Iterator[Trainer]:
    """The same epochs and optimiser, with private batches and a private gradient."""

    assert isinstance(plain.batches, Batches)
    stream, schedule, objective = SecretStream(), budget.schedule, plain.objective
    # Dropout and augmentation go by a row's place in its batch, which depends on the other rows.
    seed_device(network.device, secrets.randbits(63))
    plain.batches.generator.manual_seed(secrets.randbits(63))
    deviation = budget.multiplier * budget.clip
    scale = 1 / schedule.expected_rows  # a batch's true size is private
    no_loss = torch.zeros(())

    with clipping(network.module, budget.clip) as clipper:

        def backward(inputs: Tensor, labels: Tensor, weight: float) -> Tensor:
            # The penalty comes with each message, so it may not be the one in the plan.
            weight = weight if plain.penalty.per_row else 0.0
            network.gradient.zero_()
            clipper.accumulate(inputs, labels, lambda logits, own: objective(logits, own, weight))
            network.reattach()
            stream.add_noise(network.gradient, deviation, then_scale=scale)
            return no_loss

        batches = PoissonBatches(plain.batches, schedule, stream)
        yield replace(plain, batches=batches, backward=backward)
