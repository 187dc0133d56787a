"""One round at a site: from a training message to its contribution."""

import torch
from flwr.app import Message

from nucfl.calibration.objective import Objective
from nucfl.client.model import LocalModel
from nucfl.client.optimizers import OPTIMIZERS
from nucfl.client.reply import Reply
from nucfl.client.rows import SiteRows
from nucfl.client.state import StateStore
from nucfl.client.training import Batches, Trainer, make_backward, train
from nucfl.client.update import LocalUpdate, WeightedPenalty, read_vector
from nucfl.protocol import records
from nucfl.runtime.devices import deterministic, seed_device
from nucfl.runtime.seeds import derive_seed
from nucfl.strategies.algorithm import Update, effective_steps
from nucfl.strategies.contribution import Contribution, fold_update, is_additive
from nucfl.strategies.layout import Layout


def train_round(
    message: Message, number: int, name: str, rows: SiteRows, model: LocalModel, store: StateStore
) -> Reply:
    """Train the network, which already holds the model that was sent."""
    plan, network, algorithm = rows.plan, model.network, model.algorithm
    config, examples = plan.config, len(rows.data.train)
    lr = config.training.rate_in(number, config.rounds)
    start = read_vector(message, records.ARRAYS, network)
    local = LocalUpdate(message, algorithm, network, start, store, plan.experiment, examples, lr)
    penalty = WeightedPenalty(message, network, start, model.similarities)
    counts = rows.tensors("train")[1].bincount(minlength=len(plan.agreed.classes)).float()
    objective = Objective(model.base_loss, penalty.method, algorithm.logit_shift(counts))
    trainer = _make_trainer(
        rows, model, objective, lr, derive_seed(config.seed, "train", number, name)
    )

    def run(trainer: Trainer) -> tuple[int, dict[str, float]]:
        with deterministic(network.device):
            steps, loss = train(trainer, network, algorithm, local.correct, penalty)
        return steps, {"beta": penalty.beta.mean, "loss": loss}

    steps, measured = rows.protection.train(number, trainer, network, objective, run)

    weighted_steps = effective_steps(steps, config.training.momentum)
    extras, metrics = local.conclude(weighted_steps)
    metrics = {records.EXAMPLES: examples, **metrics, **measured}
    arrays = network.arrays(copy=False)
    if not is_additive(algorithm):
        sent = {records.EXTRA + key: network.to_arrays(vector) for key, vector in extras.items()}
        return Reply(update={records.ARRAYS: arrays, **sent}, metrics=metrics)
    layout, change = Layout(arrays, network.buffer_names), (start - network.weights).cpu().numpy()
    vectors = {key: vector.cpu().numpy() for key, vector in extras.items()}
    update = Update(
        local.assignment.slot, examples, weighted_steps, layout.weights, change, vectors
    )
    fold_update(contribution := Contribution(), algorithm, update, layout, arrays)
    return Reply(contribution=contribution, metrics=metrics)


def _make_trainer(
    rows: SiteRows, model: LocalModel, objective: Objective, lr: float, seed: int
) -> Trainer:
    config, network, (raw, labels) = rows.plan.config, model.network, rows.tensors("train")
    settings = config.training
    seed_device(network.device, derive_seed(seed, "dropout"))
    generator = torch.Generator().manual_seed(seed)
    return Trainer(
        Batches(raw, labels, rows.encoder, settings.batch_size, config.data.augment, generator),
        settings.epochs,
        make_backward(network, objective, settings.mixed_precision),
        OPTIMIZERS[settings.optimizer](network, settings, lr),
    )
