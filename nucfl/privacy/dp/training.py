"""DP-SGD's batches and gradient, as parts for the one training loop."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nucfl.client.training import Batches, Trainer
from nucfl.data.schema.encoder import augment
from nucfl.models.network import Network
from nucfl.privacy.dp.accounting import Schedule, SiteBudget
from nucfl.privacy.dp.noise import SecretStream
from nucfl.runtime.devices import seed_device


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
    from nucfl.privacy.dp.gradient import clipping  # Opacus is optional, and slow to import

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
