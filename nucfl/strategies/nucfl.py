"""NUCFL's server half (Chu et al. 2025): broadcast the previous aggregate update."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from nucfl.config.sections import Calibration
from nucfl.config.settings import validate
from nucfl.errors import InputError
from nucfl.protocol import records
from nucfl.protocol.records import Arrays, from_record, to_record
from nucfl.strategies.algorithm import Sums, Vector
from nucfl.strategies.base import Aggregate, AlgorithmStrategy, Setup
from nucfl.strategies.updates import ParameterLayout, UpdateSum, read_metrics, read_model

log = logging.getLogger("nucfl")


def half_precision(update: Vector) -> Vector:
    """Every similarity ignores scale, so the largest entry moves to the top of float16's range."""
    import torch  # NumPy's conversion is many times slower

    largest = float(np.abs(update).max())
    return torch.from_numpy(update * (2**15 / largest) if largest else update).half().numpy()


class NUCFL(Strategy):
    """Wraps any strategy. Clients add the penalty with `nucfl.client.Penalty`.

    >>> from flwr.serverapp.strategy import FedAvg
    >>> from nucfl.strategies import NUCFL
    >>> strategy = NUCFL(FedAvg(fraction_evaluate=0), loss="mdca", weight="cosine")
    """

    def __init__(
        self,
        inner: Strategy,
        *,
        loss: str = "dca",
        weight: float | str = "linear-cka",
        scale: float = 1.0,
        buffers: Collection[str] | None = None,
    ) -> None:
        if loss not in ("dca", "mdca"):
            raise InputError(f"loss is 'dca' or 'mdca', not {loss!r}.")
        if buffers is not None and isinstance(inner, AlgorithmStrategy):
            raise InputError("Give buffers to the inner strategy; NUCFL follows it.")
        self._penalty = validate(Calibration, {"loss": loss, "weight": weight, "scale": scale})
        self._inner = inner
        self._buffers = inner.buffers if isinstance(inner, AlgorithmStrategy) else buffers
        self.previous_update: Arrays = {}
        self._sent: Arrays = {}

    @classmethod
    def from_config(cls, inner: Strategy, calibration: Calibration) -> Self:
        """The config also allows the penalties that need our own server to steer them."""
        strategy = cls(inner)
        strategy._penalty = calibration
        return strategy

    def summary(self) -> None:
        log.info("NUCFL: %s weighted by %s", self._penalty.loss, self._penalty.weight)
        self._inner.summary()

    def configure_train(
        self,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        setup: Setup | None = None,
    ) -> Iterable[Message]:
        self._sent = from_record(arrays)
        settings = self._penalty.model_dump() | {"factor": setup.penalty_factor if setup else 1.0}
        own = RecordDict({records.PENALTY: ConfigRecord(settings)})
        previous = setup.previous_update if setup else self.previous_update
        if previous and server_round > 1:
            own[records.PREVIOUS_UPDATE] = to_record(previous, setup.rounded if setup else ())
        if setup:
            assert isinstance(self._inner, AlgorithmStrategy)
            setup = replace(setup, records=RecordDict({**setup.records, **own}))
            return self._inner.configure_train(server_round, arrays, config, grid, setup)
        messages = list(self._inner.configure_train(server_round, arrays, config, grid))
        for message in messages:
            message.content.update(own)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message] | UpdateSum
    ) -> Aggregate:
        """It leaves the mean update, which the next round broadcasts, in `previous_update`."""
        inner, layout = self._inner, ParameterLayout(self._sent, self._buffers)
        if type(inner).aggregate_train is AlgorithmStrategy.aggregate_train:
            assert isinstance(inner, AlgorithmStrategy)  # ours check and sum the updates themselves
            aggregate, sums = inner.aggregate_train(server_round, replies), inner.updates.sums
        else:
            assert not isinstance(replies, UpdateSum)
            aggregate = self._aggregate_checked(server_round, replies, layout, sums := Sums())
        if isinstance(self._penalty.weight, str) and sums.totals:
            self.previous_update = layout.unflatten(half_precision(sums.mean("change")), np.float16)
        return aggregate

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, replies)

    def _aggregate_checked(
        self, server_round: int, replies: Iterable[Message], layout: ParameterLayout, sums: Sums
    ) -> Aggregate:
        """Give another's strategy the valid replies alone, in a fixed order."""
        valid = []
        examples_key = getattr(self._inner, "weighted_by_key", records.EXAMPLES)
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            try:
                examples = int(read_metrics(reply, examples_key)[examples_key])
                arrays = read_model(reply, layout)
            except ValueError as reason:
                node = reply.metadata.src_node_id
                log.warning("Round %d went on without node %d: %s", server_round, node, reason)
                continue
            sums.add("change", layout.weights - layout.flatten(arrays), examples)
            layout.add_buffers(sums, arrays, examples)
            valid.append(reply)
        record, metrics = self._inner.aggregate_train(server_round, valid)
        if record is not None and valid and layout.buffers:
            # A server optimiser such as FedAdam would step BatchNorm's statistics too.
            weights = layout.flatten(from_record(record))
            record = to_record(layout.assemble(weights, layout.mean_buffers(sums)))
        return record, metrics
