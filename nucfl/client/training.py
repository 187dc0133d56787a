"""The one training loop, and the optimisers that it can take.

The optimisers are PyTorch's functional forms, as one step on the network's flat tensors. Its
classes would import the compiler, which takes an edge device many seconds.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from nucfl.calibration.objective import TaskObjective
from nucfl.calibration.penalties import PenaltyMethod
from nucfl.client.update import WeightedPenalty
from nucfl.config.sections import Training
from nucfl.data.schema.encoder import LazyTensor, augment
from nucfl.models.network import Network
from nucfl.runtime.devices import has_fused_sgd
from nucfl.strategies.algorithm import Algorithm

_VALUES_PER_CHUNK, _ROWS_PER_CHUNK = 1 << 22, 512


@dataclass(frozen=True)
class Batches:
    """A site's training rows, on its device or on its disk, shuffled anew for each epoch."""

    raw: Tensor | LazyTensor
    labels: Tensor
    encoder: nn.Module
    size: int
    augmented: bool
    generator: torch.Generator
    # A last batch of fewer rows joins the one before, since its step would be about those few.
    fewest: int = 1
    blanked: Tensor | None = None  # the rows whose scaled inputs are taken to be 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        count = self.raw.shape[0]
        order = torch.randperm(count, generator=self.generator).to(self.raw.device)
        # Many batches are encoded at once, but not so many that a large site runs out of memory.
        batches = max(1, _VALUES_PER_CHUNK // (self.size * self.raw.shape[1:].numel()))
        chunks = self._split(order, batches * self.size)
        for rows in chunks:
            if chunks[1:]:
                inputs = self._encode(self.raw.index_select(0, rows), rows)
            else:
                inputs = self._encoded.index_select(0, rows)
            if self.augmented:
                inputs = augment(inputs, self.generator)
            parts = (
                self._split(inputs, self.size),
                self._split(self.labels.index_select(0, rows), self.size),
            )
            yield from zip(*parts, strict=True)

    @cached_property
    def _encoded(self) -> Tensor:
        """Rows that fit one chunk are encoded once for all epochs."""
        (whole,) = self.raw.split(self.raw.shape[0])
        return self._encode(whole, slice(None))

    def _encode(self, raw: Tensor, rows: Tensor | slice) -> Tensor:
        inputs: Tensor = self.encoder(raw)
        if self.blanked is not None:
            inputs[self.blanked[rows]] = 0
        return inputs

    def prepared(self, prepare: Callable[[Tensor], Tensor]) -> "Batches":
        """The same batches after the model's fixed first part, which then runs once a round."""
        inputs = torch.cat([self.encoder(chunk) for chunk in self.raw.split(_ROWS_PER_CHUNK)])
        if self.blanked is not None:
            inputs[self.blanked] = 0
        raw = torch.cat([prepare(chunk) for chunk in inputs.split(_ROWS_PER_CHUNK)])
        return replace(self, raw=raw, encoder=nn.Identity(), blanked=None)

    def _split(self, rows: Tensor, size: int) -> tuple[Tensor, ...]:
        starts = list(range(size, rows.shape[0] - min(self.fewest, self.size) + 1, size))
        return rows.tensor_split(starts) if starts else (rows,)


@dataclass(frozen=True)
class Trainer:
    batches: Iterable[tuple[Tensor, Tensor]]  # iterated once an epoch
    epochs: int
    # From inputs, labels and the penalty's weight: fills the network's gradient, returns the loss.
    backward: Callable[[Tensor, Tensor, float], Tensor]
    step: Callable[[], None]  # the optimiser, which is new in each round
    objective: TaskObjective  # what `backward` minimises
    penalty: PenaltyMethod  # the one in the objective
    most_steps: int | None = None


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

    def list_batches() -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(trainer.epochs):
            penalty.beta.start_epoch()
            yield from trainer.batches

    for inputs, labels in islice(list_batches(), trainer.most_steps):
        if rows < 0 or (rows == 1) != (labels.shape[0] == 1):
            network.start_training(rows := len(labels))
        one_pass = partial(backward, inputs, labels, penalty.next_weight())
        algorithm.gradient(one_pass, network.weights, network.gradient)
        if correct:
            correct(network.gradient, network.weights)
        trainer.step()
        steps += 1
    return steps, float(loss) / steps


def make_sgd(network: Network, settings: Training, lr: float) -> Callable[[], None]:
    options: dict[str, Any] = {"lr": lr, "dampening": 0.0, "nesterov": False, "maximize": False}
    options |= {"weight_decay": settings.weight_decay, "momentum": settings.momentum}
    tensors = [network.weights], [network.gradient]
    if not (has_fused_sgd(network.device) and settings.momentum):
        return partial(sgd, *tensors, [None], foreach=False, **options)
    # `sgd` would choose this kernel, after sorting its tensors for as long as the kernel takes.
    velocity, steps = [torch.empty_like(network.weights)], count()
    return lambda: torch._fused_sgd_(*tensors, velocity, is_first_step=not next(steps), **options)


def make_adamw(network: Network, settings: Training, lr: float) -> Callable[[], None]:
    return partial(
        adamw,
        [network.weights],
        [network.gradient],
        [torch.zeros_like(network.weights)],
        [torch.zeros_like(network.weights)],
        [],
        [torch.zeros(())],
        foreach=False,
        amsgrad=False,
        beta1=settings.momentum,
        beta2=0.999,
        lr=lr,
        weight_decay=settings.weight_decay,
        eps=1e-8,
        maximize=False,
    )


OPTIMIZERS = {"sgd": make_sgd, "adamw": make_adamw}
