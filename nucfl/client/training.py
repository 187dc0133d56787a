"""The one training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.sgd import sgd

from nucfl.calibration.objective import Objective
from nucfl.calibration.similarity import Beta
from nucfl.config.sections import Training
from nucfl.data.encoder import augment
from nucfl.models.network import Network
from nucfl.runtime.devices import has_fused_sgd, precision
from nucfl.strategies.algorithm import Algorithm, Local

_VALUES_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class Batches:
    """A site's training rows, resident on its device and shuffled anew for each epoch."""

    raw: Tensor
    labels: Tensor
    encoder: nn.Module
    size: int
    augmented: bool
    generator: torch.Generator

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.raw), generator=self.generator).to(self.raw.device)
        # Many batches are encoded at once, but not so many that a large site runs out of memory.
        batches = max(1, _VALUES_PER_CHUNK // (self.size * self.raw.shape[1:].numel()))
        for rows in order.split(batches * self.size):
            inputs = self.encoder(self.raw.index_select(0, rows))
            if self.augmented:
                inputs = augment(inputs, self.generator)
            yield from zip(inputs.split(self.size), self.labels[rows].split(self.size), strict=True)


def train(
    network: Network,
    batches: Batches,
    settings: Training,
    algorithm: Algorithm,
    local: Local,
    objective: Objective,
    beta: Beta,
    scale: float,
) -> float:
    """Train the network in place, and return the mean loss."""
    weights, gradient, module = network.weights, network.gradient, network.module.train()
    correct = algorithm.correction(local)
    step = _optimiser(network, settings)
    norms = [
        layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training
    ]
    losses: list[Tensor] = []

    def backward(inputs: Tensor, labels: Tensor, weight: float) -> None:
        again = len(losses) == beta.steps  # a second pass must leave no trace in the buffers
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()] if again else []
        gradient.zero_()
        with precision(network.device, settings.mixed_precision):
            logits = module(inputs)
        loss = objective(logits.float(), labels, weight)
        loss.backward()
        for buffer, before in buffers:
            buffer.copy_(before)
        if not again:
            losses.append(loss.detach())

    for _ in range(settings.epochs):
        beta.start_epoch()
        for inputs, labels in batches:
            for norm in norms:  # one row has no spread of its own, so it uses the running one
                norm.training = len(labels) > 1
            weight = scale * beta.next_step()
            algorithm.gradient(partial(backward, inputs, labels, weight), weights, gradient)
            if correct:
                correct(gradient, weights)
            step()
    return float(torch.stack(losses).mean())


def _optimiser(network: Network, settings: Training) -> Callable[[], None]:
    # The SGD class would import the compiler, which takes an edge device many seconds.
    return partial(
        sgd,
        [network.weights],
        [network.gradient],
        [torch.zeros_like(network.weights)] if settings.momentum else [None],
        fused=has_fused_sgd(network.device) and settings.momentum > 0,
        foreach=False,
        weight_decay=settings.weight_decay,
        momentum=settings.momentum,
        lr=settings.lr,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )
