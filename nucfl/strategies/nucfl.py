"""NUCFL's server half (Chu et al. 2025): broadcast the previous aggregate update."""

import logging
from collections.abc import Collection, Iterable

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
from nucfl.strategies.base import AlgorithmStrategy, books_of, buffers_of
from nucfl.strategies.layout import Layout
from nucfl.strategies.replies import read_reply

log = logging.getLogger("nucfl")


def half_precision(update: Vector) -> Vector:
    """Every similarity ignores scale, so the largest entry moves to the top of float16's range."""
    import torch  # NumPy's conversion is many times slower

    largest = float(np.abs(update).max())
    return torch.from_numpy(update * (2**15 / largest) if largest else update).half().numpy()


class NUCFL(Strategy):
    """Wraps any strategy. Clients add the penalty with `nucfl.client.Penalty`."""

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
        self._buffers = buffers_of(inner) if buffers is None else buffers
        self._previous: Arrays = {}
        self._sent: Arrays = {}

    def summary(self) -> None:
        log.info("NUCFL: %s weighted by %s", self._penalty.loss, self._penalty.weight)
        self._inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = from_record(arrays)
        added = RecordDict({records.PENALTY: ConfigRecord(self._penalty.model_dump())})
        if self._previous and server_round > 1:
            added[records.PREVIOUS_UPDATE] = to_record(self._previous)
        messages = list(self._inner.configure_train(server_round, arrays, config, grid))
        for message in messages:
            message.content.update(added)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        layout = Layout(self._sent, self._buffers)
        if isinstance(self._inner, AlgorithmStrategy):  # it sums the updates as they pass anyway
            result = self._inner.aggregate_train(server_round, replies)
            change = books_of(self._inner).mean_change
        else:
            valid, sums = self._screen(server_round, replies, layout)
            change = sums.mean("change") if valid else None
            arrays, metrics = self._inner.aggregate_train(server_round, valid)
            if arrays is not None and valid and layout.buffers:
                # A server optimiser such as FedAdam would step BatchNorm's statistics too.
                weights = layout.flatten(from_record(arrays))
                arrays = to_record(layout.assemble(weights, layout.mean_buffers(sums)))
            result = arrays, metrics
        if isinstance(self._penalty.weight, str) and change is not None:
            self._previous.update(layout.unflatten(half_precision(change), np.float16))
        return result

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, replies)

    def _screen(
        self, server_round: int, replies: Iterable[Message], layout: Layout
    ) -> tuple[list[Message], Sums]:
        """The replies fit to aggregate, in a fixed order, and their sums."""
        sums, valid, start = Sums(), [], layout.flatten(self._sent)
        examples_key = getattr(self._inner, "weighted_by_key", records.EXAMPLES)
        for message in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            try:
                reply = read_reply(message, layout, examples_key)
            except ValueError as reason:
                node = message.metadata.src_node_id
                log.warning("Round %d went on without node %d: %s", server_round, node, reason)
                continue
            sums.add("change", start - layout.flatten(reply.arrays), reply.examples)
            layout.sum_buffers(sums, reply.arrays, reply.examples)
            valid.append(message)
        return valid, sums


def previous_update_of(strategy: NUCFL) -> Arrays:
    """The update to broadcast next, for a checkpoint to save or fill."""
    return strategy._previous
