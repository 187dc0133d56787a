"""One round at a site: from a training message to its update."""

from collections.abc import Callable

import torch
from torch import Tensor

from nucfl.calibration.penalties import PenaltyMethod
from nucfl.client.gate import Job, Trained
from nucfl.client.model import LocalModel
from nucfl.client.rows import SiteRows
from nucfl.client.training import OPTIMIZERS, Batches, Trainer, make_backward, train
from nucfl.client.update import LocalUpdate, StateStore, WeightedPenalty, read_vector
from nucfl.core import Answer
from nucfl.models.regression import RegressionAndNetwork
from nucfl.protocol import records, requests
from nucfl.runtime.devices import deterministic, seed_device
from nucfl.runtime.seeds import derive_seed
from nucfl.strategies.algorithm import effective_steps


def train_round(job: Job, store: StateStore) -> Answer:
    """Train the network, which already holds the model that was sent."""
    message, number, rows, model = job.message, job.instruction.round, job.rows(), job.model()
    plan, network, algorithm = rows.plan, model.network, model.algorithm
    config, examples = plan.config, rows.sizes["train"]
    lr = config.training.rate_in(number, config.rounds, network.is_delicate)
    start = read_vector(message, records.ARRAYS, network)
    local = LocalUpdate(
        message, job.assignment(), algorithm, network, start, store, plan.experiment, examples, lr
    )
    penalty = WeightedPenalty(message, network, start, model.similarities)
    trainer = _make_trainer(rows, model, penalty.method, lr, rows.training_seed(number))

    def loop(trainer: Trainer) -> Trained:
        with deterministic(network.device):
            steps, loss = train(trainer, network, algorithm, local.correct, penalty)
        return steps, {requests.BETA: penalty.beta.mean, requests.LOSS: loss}

    steps, measured = job.train(loop, trainer)
    extras, details = local.conclude(effective_steps(steps, config.training.momentum))
    sent = {records.EXTRA + key: network.to_arrays(vector) for key, vector in extras.items()}
    return Answer(
        records={records.ARRAYS: network.arrays(copy=False), **sent},
        details={records.EXAMPLES: examples, **details, **measured},
    )


def _make_trainer(
    rows: SiteRows, model: LocalModel, penalty: PenaltyMethod, lr: float, seed: int
) -> Trainer:
    config, network, (raw, labels) = rows.plan.config, model.network, rows.tensors("train")
    settings, people = config.training, rows.splits["train"].people
    targets = model.task.encode(labels, rows.outcomes("train"), people, rows.fewest_cases)
    objective = model.task.objective(model.base_loss, penalty, targets, model.algorithm.logit_shift)
    seed_device(network.device, derive_seed(seed, "dropout"))
    generator = torch.Generator().manual_seed(seed)
    size, augmented = settings.batch_size, config.data.augment
    batches = Batches(
        raw, targets, model.encoder, size, augmented, generator, rows.floor, rows.blanked
    )
    forward: Callable[[Tensor], Tensor] = network.module
    if isinstance(network.module, RegressionAndNetwork):
        batches, forward = batches.prepared(network.module.prepare), network.module.finish
    return Trainer(
        batches,
        settings.epochs,
        make_backward(network, forward, objective, settings.mixed_precision),
        OPTIMIZERS[settings.optimizer](network, settings, lr),
        objective,
        penalty,
    )
