"""The one training loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from nucfl.calibration.objective import Objective
from nucfl.client.update import WeightedPenalty
from nucfl.data.schema.encoder import augment
from nucfl.data.storage.tensors import LazyTensor
from nucfl.models.network import Network
from nucfl.runtime.devices import precision
from nucfl.strategies.algorithm import Algorithm

_VALUES_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class Batches:
    """A site's training rows, on its device or on its disk, shuffled anew for each epoch."""

    raw: Tensor | LazyTensor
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


@dataclass(frozen=True)
class Trainer:
    batches: Iterable[tuple[Tensor, Tensor]]  # iterated once an epoch
    epochs: int
    # From inputs, labels and the penalty's weight: fills the network's gradient, returns the loss.
    backward: Callable[[Tensor, Tensor, float], Tensor]
    step: Callable[[], None]  # the optimiser


def train(
    trainer: Trainer,
    network: Network,
    algorithm: Algorithm,
    correct: Callable[[Tensor, Tensor], object] | None,
    penalty: WeightedPenalty,
) -> tuple[int, float]:
    """Train the network in place, and return the number of steps and the mean loss."""
    module, steps, rows, counted = network.module, 0, -1, 0
    loss = torch.zeros((), device=network.device)  # a list of them would fragment the heap

    def backward(inputs: Tensor, labels: Tensor, weight: float) -> None:
        nonlocal counted
        if counted == steps:
            loss.add_(trainer.backward(inputs, labels, weight))
            counted += 1
            return
        # An algorithm's second pass over a batch must leave no trace in the buffers.
        saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
        trainer.backward(inputs, labels, weight)
        for buffer, before in saved:
            buffer.copy_(before)

    for _ in range(trainer.epochs):
        penalty.beta.start_epoch()
        for inputs, labels in trainer.batches:
            if rows < 0 or (rows == 1) != (len(labels) == 1):
                network.start_training(rows := len(labels))
            one_pass = partial(backward, inputs, labels, penalty.next_weight())
            algorithm.gradient(one_pass, network.weights, network.gradient)
            if correct:
                correct(network.gradient, network.weights)
            trainer.step()
            steps += 1
    return steps, float(loss) / steps


def make_backward(
    network: Network, objective: Objective, mixed_precision: bool
) -> Callable[[Tensor, Tensor, float], Tensor]:
    def backward(inputs: Tensor, labels: Tensor, weight: float) -> Tensor:
        network.gradient.zero_()
        with precision(network.device, mixed_precision):
            logits = network.module(inputs)
        loss = objective(logits.float(), labels, weight)
        loss.backward()
        network.reattach()
        return loss.detach()

    return backward
