"""One round at a site: from a training message to its update."""

import torch
from torch import Tensor

from nucfl.calibration.penalties import PenaltyMethod
from nucfl.client.backward import make_backward
from nucfl.client.gate import Job, Trained
from nucfl.client.model import LocalModel
from nucfl.client.rows import SiteRows
from nucfl.client.training import OPTIMIZERS, Batches, Trainer, train
from nucfl.client.update import LocalUpdate, StateStore, WeightedPenalty, read_vector
from nucfl.core import Answer, Arrays
from nucfl.models.network import Network, list_rounded
from nucfl.models.regression import RegressionAndNetwork
from nucfl.protocol import records, requests
from nucfl.protocol.rounding import round_values
from nucfl.runtime.devices import deterministic, seed_device
from nucfl.runtime.seeds import derive_seed
from nucfl.strategies.algorithm import effective_steps

_Concluded = tuple[dict[str, Arrays], dict[str, float]]  # the records to send, and the details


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
    conclude = _conclude_rounded if list_rounded(config) else _conclude
    vectors, details = conclude(local, network, effective_steps(steps, config.training.momentum))
    details = {records.EXAMPLES: examples, **details, **measured}
    return Answer(records=vectors, rounded=list_rounded(config), details=details)


def _conclude(local: LocalUpdate, network: Network, steps: float) -> _Concluded:
    extras, details = local.conclude(steps)
    return {records.ARRAYS: network.arrays(copy=False), **_name_extras(network, extras)}, details


def _conclude_rounded(local: LocalUpdate, network: Network, steps: float) -> _Concluded:
    """The change is far smaller than the weights, so 8 bits hold it more finely."""
    change = _round_off(local.local.start - network.weights)
    # The algorithm's state must follow from the update that the server gets.
    network.weights.copy_(local.local.start - change)
    extras, details = local.conclude(steps, _round_off)
    arrays = network.arrays(copy=False) | network.to_arrays(change)
    return {records.CHANGE: arrays, **_name_extras(network, extras)}, details


def _round_off(vector: Tensor) -> Tensor:
    return torch.from_numpy(round_values(vector.cpu().numpy())).to(vector)


def _name_extras(network: Network, extras: dict[str, Tensor]) -> dict[str, Arrays]:
    return {records.EXTRA + name: network.to_arrays(vector) for name, vector in extras.items()}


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
    if isinstance(network.module, RegressionAndNetwork):
        batches = batches.prepared(network.module.prepare)
    return Trainer(
        batches,
        settings.epochs,
        make_backward(model.forward, objective),
        OPTIMIZERS[settings.optimizer](network, settings, lr),
        objective,
        penalty,
        rows.most_steps,
    )
