"""One round at a site: from a training message to the content of the reply."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import Tensor

from nucfl.calibration.losses import PENALTIES
from nucfl.calibration.objective import Objective
from nucfl.calibration.similarity import Beta, Similarity
from nucfl.client.rows import Rows
from nucfl.client.state import StateStore
from nucfl.client.training import Batches, train
from nucfl.models.network import PARAMETERS, Network, as_tensor
from nucfl.protocol import records
from nucfl.protocol.messages import Orders, Plan
from nucfl.protocol.records import from_record, records_of, to_record
from nucfl.runtime.devices import seed_device
from nucfl.runtime.seeds import derive_seed
from nucfl.server.experiment import base_loss
from nucfl.strategies.algorithm import Local, effective_steps
from nucfl.strategies.algorithms import chosen_algorithm


class Workbench:
    """What the sites of one process share: the model, and the round's half of the similarity."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        schema = plan.agreed
        self.network = Network(plan.model, schema.encoded_shape, len(schema.classes), device)
        self.algorithm = chosen_algorithm(plan.strategy)
        self.base_loss = base_loss(plan.calibration)
        self._kind = str(plan.calibration.weight)
        self._similarity: tuple[str | None, Similarity] | None = None

    def similarity(self, message: Message, attempt: str | None) -> Similarity:
        if self._similarity is None or self._similarity[0] != attempt:
            previous = self.vector(message, records.PREVIOUS_UPDATE).float()
            self._similarity = attempt, Similarity(self._kind, self.network.split(previous))
        return self._similarity[1]

    def vector(self, message: Message, record: str) -> Tensor:
        array = from_record(records_of(message.content, ArrayRecord)[record])[PARAMETERS]
        return as_tensor(array).to(self.network.device)


@dataclass(frozen=True)
class _ByExperiment:
    plan: Plan

    def __hash__(self) -> int:
        return hash(self.plan.experiment)


def workbench(plan: Plan, device: torch.device) -> Workbench:
    return _cached_workbench(_ByExperiment(plan), device)


@lru_cache(maxsize=1)
def _cached_workbench(key: _ByExperiment, device: torch.device) -> Workbench:
    return Workbench(key.plan, device)


def local_round(
    message: Message, orders: Orders, name: str, rows: Rows, bench: Workbench, store: StateStore
) -> RecordDict:
    """Train the bench's network, which already holds the model that was sent."""
    plan, network, algorithm = rows.plan, bench.network, bench.algorithm
    raw, labels = rows.train
    state = store.load(plan.experiment, orders.state_in) if orders.state_in else {}
    mean_examples = records_of(message.content, ConfigRecord)[records.ALGORITHM]["mean-examples"]
    assert isinstance(mean_examples, float)
    local = Local(
        start=bench.vector(message, records.ARRAYS),
        received={
            record.removeprefix(records.EXTRA): bench.vector(message, record)
            for record in message.content
            if record.startswith(records.EXTRA)
        },
        state={key: as_tensor(array).to(network.device) for key, array in state.items()},
        relative_size=len(labels) / mean_examples,
        lr=plan.training.lr,
    )

    calibration = plan.calibration
    penalty = PENALTIES.get(calibration.loss)
    counts = labels.bincount(minlength=len(plan.agreed.classes)).float()
    objective = Objective(bench.base_loss, penalty, algorithm.logit_shift(counts))

    def measure() -> float:
        similarity = bench.similarity(message, orders.state_out)
        return similarity(network.split(local.start - network.weights))

    has_previous = records.PREVIOUS_UPDATE in message.content
    weight = calibration.weight if penalty else 0.0
    beta = Beta(weight, measure if has_previous else None, calibration.reverse)

    seed = derive_seed(plan.split.seed, "train", orders.round, name)
    seed_device(network.device, derive_seed(seed, "dropout"))
    generator = torch.Generator().manual_seed(seed)
    batches = Batches(raw, labels, rows.encoder, plan.training.batch_size, plan.augment, generator)
    scale = calibration.scale * orders.pressure
    loss = train(network, batches, plan.training, algorithm, local, objective, beta, scale)

    steps = effective_steps(beta.steps, plan.training.momentum)
    kept, extras = algorithm.conclude(local, network.weights, steps)
    if kept and orders.state_out:
        arrays = {key: tensor.cpu().numpy() for key, tensor in kept.items()}
        store.save(plan.experiment, orders.state_out, arrays, orders.state_in)
    content = RecordDict({records.ARRAYS: to_record(network.arrays(copy=False))})
    for key, tensor in extras.items():
        content[records.EXTRA + key] = to_record({PARAMETERS: tensor.cpu().numpy()})
    content[records.METRICS] = MetricRecord(
        {
            records.EXAMPLES: len(labels),
            records.EFFECTIVE_STEPS: steps,
            "beta": beta.mean,
            "loss": loss,
            "keeps-state": int(bool(kept)),
        }
    )
    return content
