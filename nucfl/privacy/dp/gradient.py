"""DP-SGD, as parts for the one training loop: draw rows or people, clip, and add noise."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nucfl.calibration.metrics import Labels
from nucfl.client.training import Batches, Trainer
from nucfl.data.partitions import by_group
from nucfl.data.schema.encoder import augment
from nucfl.models.network import Network
from nucfl.privacy.dp.accounting import Schedule, SiteBudget
from nucfl.privacy.dp.clipping import clipping
from nucfl.privacy.dp.noise import SecretStream
from nucfl.runtime.devices import seed_device

# A step takes at most so many of a person's rows, at random, which bounds its time and memory.
_ROWS_PER_PERSON = 32


@dataclass
class PoissonBatches:
    """An epoch's worth of batches, each drawn anew from all rows or people. One may be empty."""

    rows: Batches
    schedule: Schedule
    stream: SecretStream
    by_person: list[Tensor] | None  # each one's rows
    people: Tensor | None = field(default=None, init=False)  # of the rows in the latest batch

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows = self.rows
        for _ in range(self.schedule.steps_per_epoch):
            drawn = self._draw().to(rows.labels.device)
            inputs = rows.encoder(rows.raw.index_select(0, drawn))
            if rows.augmented and len(drawn):
                inputs = augment(inputs, rows.generator)
            yield inputs, rows.labels[drawn]

    def _draw(self) -> Tensor:
        if self.by_person is None:
            return self.stream.sample(len(self.rows.labels), self.schedule.rate)
        drawn = self.stream.sample(len(self.by_person), self.schedule.rate)
        taken = [self._take(self.by_person[person]) for person in drawn.tolist()]
        sizes = torch.tensor([len(own) for own in taken], dtype=torch.int64)
        self.people = drawn.repeat_interleave(sizes).to(self.rows.labels.device)
        return torch.cat(taken) if taken else drawn

    def _take(self, own: Tensor) -> Tensor:
        if len(own) <= _ROWS_PER_PERSON:
            return own
        return own[torch.randperm(len(own), generator=self.rows.generator)[:_ROWS_PER_PERSON]]


@contextmanager
def private_trainer(
    plain: Trainer, network: Network, budget: SiteBudget, groups: Labels | None = None
) -> Iterator[Trainer]:
    """The same epochs and optimiser, with private batches and a private gradient."""
    assert isinstance(plain.batches, Batches)
    stream, schedule, objective = SecretStream(), budget.schedule, plain.objective
    # Dropout and augmentation go by a row's place in its batch, which depends on the other rows.
    seed_device(network.device, secrets.randbits(63))
    plain.batches.generator.manual_seed(secrets.randbits(63))
    deviation = budget.multiplier * budget.clip
    scale = 1 / schedule.expected_rows  # a batch's true size is private
    no_loss = torch.zeros(())
    by_person = None if groups is None else [torch.from_numpy(own) for own in by_group(groups)]
    batches = PoissonBatches(plain.batches, schedule, stream, by_person)

    with clipping(network.module, budget.clip) as clipper:

        def backward(inputs: Tensor, labels: Tensor, weight: float) -> Tensor:
            assert plain.penalty.per_row or not weight  # or one row would move the others' terms
            network.gradient.zero_()
            clipper.accumulate(
                inputs, labels, lambda logits, own: objective(logits, own, weight), batches.people
            )
            network.reattach()
            stream.add_noise(network.gradient, deviation, then_scale=scale)
            return no_loss

        yield replace(plain, batches=batches, backward=backward)
