"""The Flower Strategy that runs the server's half of any algorithm."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Strategy

from nucfl.errors import InputError, RunError, reasons
from nucfl.protocol import records
from nucfl.protocol.records import from_record, to_record
from nucfl.runtime.seeds import derive_rng
from nucfl.strategies.algorithm import Algorithm, Round, State, Sums, Update, Vector
from nucfl.strategies.layout import Layout
from nucfl.strategies.replies import Reply, read_reply

log = logging.getLogger("nucfl")
_WAIT_FOR_NODES = 3600.0


@dataclass
class Books:
    """What a ServerApp of ours sets before a round, and reads after it."""

    names: dict[int, str] = field(default_factory=dict)  # by node; if empty, the grid's nodes
    examples: dict[str, int] = field(default_factory=dict)
    layers: Sequence[int] | None = None
    quorum: int = 1
    state: State = field(default_factory=dict)
    accepted: dict[str, dict[str, float]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    mean_change: Vector | None = None


@dataclass(frozen=True)
class _Sent:
    this: Round
    layout: Layout
    weights: Vector
    starts: Sequence[Vector] | None
    slots: dict[int, int]  # by node


class AlgorithmStrategy(Strategy):
    def __init__(
        self,
        algorithm: Algorithm,
        *,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_available_nodes: int = 2,
        seed: int = 0,
        buffers: Collection[str] | None = None,
    ) -> None:
        if not 0 < fraction_train <= 1 or not 0 <= fraction_evaluate <= 1:
            raise InputError("fraction_train must be in (0, 1], and fraction_evaluate in [0, 1].")
        self._algorithm = algorithm
        self._fractions = {"train": fraction_train, "evaluate": fraction_evaluate}
        self._min_available_nodes = min_available_nodes
        self._seed = seed
        self._buffers = buffers
        self._books = Books()
        self._last_accepted: dict[str, int] = {}
        self._sent: _Sent | None = None

    def summary(self) -> None:
        log.info("%s, sampling %s of the sites", repr(self._algorithm), self._fractions["train"])

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round == 1:  # the strategy may have been started before
            self._books.state, self._last_accepted = {}, {}
        nodes = self._nodes(grid)
        sampled = self._sample(nodes, "train", server_round)
        known = self._books.examples.values()
        # Sites that have not yet answered are taken to be of the mean size.
        mean_examples = sum(known) / len(known) if known else 0.0
        named = from_record(arrays)
        layout = Layout(named, self._buffers)
        this = Round(
            server_round,
            len(nodes),
            mean_examples * len(nodes),
            len(sampled),
            self._books.layers or layout.sizes,
            derive_rng(self._seed, "algorithm", server_round),
        )
        weights, state = layout.flatten(named), self._books.state
        starts = self._algorithm.starts(state, weights, this)
        slots = {node: slot for slot, node in enumerate(sampled)}
        self._sent = _Sent(this, layout, weights, starts, slots)

        shared = RecordDict({records.ARRAYS: arrays})
        shared[records.CONFIG] = ConfigRecord({**config, "server-round": server_round})
        name, settings = type(self._algorithm).__name__.lower(), self._algorithm.model_dump_json()
        about = ConfigRecord({"name": name, "settings": settings, "mean-examples": mean_examples})
        for name, vector in self._algorithm.broadcast(state, weights, this).items():
            shared[records.EXTRA + name] = to_record(layout.unflatten(vector))
        messages = []
        for node, slot in slots.items():
            content = shared.copy()
            last = self._last_accepted.get(self._name(node), 0)
            content[records.ALGORITHM] = about = about.copy()
            about["last-accepted-round"] = last
            if starts is not None:
                content[records.ARRAYS] = to_record(layout.assemble(starts[slot], named))
            messages.append(Message(content, node, "train", group_id=str(server_round)))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Fold in the replies one at a time. If this raises, model and state are unchanged."""
        sent, books = self._sent, self._books
        if sent is None or sent.this.number != server_round:
            raise RunError(f"Call configure_train for round {server_round} before aggregate_train.")
        if isinstance(replies, Collection):  # a stream is already in the order of the messages
            replies = sorted(replies, key=lambda r: sent.slots.get(r.metadata.src_node_id, -1))
        sums, waiting = Sums(), dict(sent.slots)
        books.accepted, books.left_out = {}, {}
        for message in replies:
            name = self._name(message.metadata.src_node_id)
            try:
                if (slot := waiting.pop(message.metadata.src_node_id, None)) is None:
                    raise ValueError("its reply was not asked for")
                reply = read_reply(message, sent.layout)
                update = self._update(sent, slot, name, reply)
            except ValueError as reason:
                books.left_out[name] = str(reason)
                continue
            sums.add("change", update.change, update.examples)
            self._algorithm.fold(sums, update)
            sent.layout.sum_buffers(sums, reply.arrays, reply.examples)
            books.accepted[name] = reply.metrics
        books.left_out.update({self._name(node): "it did not reply" for node in waiting})
        return self._conclude(sent, sums), _mean_metrics(books.accepted.values())

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._fractions["evaluate"] == 0:
            return []
        config = ConfigRecord({**config, "server-round": server_round})
        return [
            Message(RecordDict({records.ARRAYS: arrays, records.CONFIG: config}), node, "evaluate")
            for node in self._sample(self._nodes(grid), "evaluate", server_round)
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return FlowerFedAvg().aggregate_evaluate(server_round, replies)

    def _update(self, sent: _Sent, slot: int, name: str, reply: Reply) -> Update:
        declared = self._books.examples.get(name) if self._books.names else None
        if declared not in (None, reply.examples):
            raise ValueError(f"it reports {reply.examples} rows, having joined with {declared}")
        steps = reply.metrics.get(records.EFFECTIVE_STEPS, math.nan)
        needs_client_half = type(self._algorithm).fold is not Algorithm.fold
        if needs_client_half and not (
            0 < steps < math.inf and set(reply.extras) == set(self._algorithm.extras)
        ):
            raise ValueError("its reply lacks the algorithm's part (nucfl.client.Correction)")
        weights = sent.layout.flatten(reply.arrays)
        start = sent.weights if sent.starts is None else sent.starts[slot]
        extras = {key: sent.layout.flatten(arrays) for key, arrays in reply.extras.items()}
        return Update(slot, reply.examples, steps, weights, start - weights, extras)

    def _conclude(self, sent: _Sent, sums: Sums) -> ArrayRecord:
        books, number = self._books, sent.this.number
        if len(books.accepted) < books.quorum:
            raise RunError(
                f"Round {number} got {len(books.accepted)} valid updates and needs "
                f"{books.quorum}. {reasons(books.left_out)}"
            )
        if books.left_out:
            log.warning("Round %d went on without: %s", number, reasons(books.left_out))
        weights, state = self._algorithm.finish(books.state, sent.weights, sums, sent.this)
        arrays = sent.layout.assemble(weights, sent.layout.mean_buffers(sums))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise RunError(f"Training diverged in round {number}: the model overflowed.")
        books.state, books.mean_change = state, sums.mean("change")
        books.examples.update({n: int(m[records.EXAMPLES]) for n, m in books.accepted.items()})
        self._last_accepted.update(dict.fromkeys(books.accepted, number))
        self._sent = None
        return to_record(arrays)

    def _name(self, node: int) -> str:
        return self._books.names.get(node) or f"node {node}"

    def _nodes(self, grid: Grid) -> list[int]:
        if self._books.names:
            return list(self._books.names)
        deadline = time.monotonic() + _WAIT_FOR_NODES
        while len(nodes := list(grid.get_node_ids())) < max(1, self._min_available_nodes):
            if time.monotonic() > deadline:
                raise RunError(f"Only {len(nodes)} of {self._min_available_nodes} nodes joined.")
            time.sleep(1)
        return nodes

    def _sample(self, nodes: list[int], purpose: str, server_round: int) -> list[int]:
        nodes = sorted(nodes, key=self._name)
        count = sample_size(len(nodes), self._fractions[purpose])
        chosen = derive_rng(self._seed, purpose, server_round).choice(len(nodes), count, False)
        # The largest go first, so that no worker is left with a long job at the end.
        return sorted(
            (nodes[index] for index in chosen),
            key=lambda node: (-self._books.examples.get(self._name(node), 0), self._name(node)),
        )


def sample_size(sites: int, fraction: float) -> int:
    return max(1, math.floor(sites * fraction + 0.5))


def books_of(strategy: AlgorithmStrategy) -> Books:
    """The strategy's inner workings, which are not part of the public interface."""
    return strategy._books


def buffers_of(strategy: Strategy) -> Collection[str] | None:
    return strategy._buffers if isinstance(strategy, AlgorithmStrategy) else None


def _mean_metrics(replies: Collection[dict[str, float]]) -> MetricRecord:
    sums = Sums()
    for metrics in replies:
        for key in metrics.keys() - {records.EXAMPLES, records.EFFECTIVE_STEPS}:
            sums.add(key, metrics[key], metrics[records.EXAMPLES])
    return MetricRecord({key: float(sums.mean(key)) for key in sorted(sums.totals)})
