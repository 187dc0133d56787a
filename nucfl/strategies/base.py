"""The Flower Strategy that runs the server's half of any algorithm."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Strategy

from nucfl.errors import DivergedError, InputError, RunError
from nucfl.protocol import records
from nucfl.protocol.broadcast import Broadcast, Turn
from nucfl.protocol.faults import Failure, check_quorum
from nucfl.protocol.messages import Assignment
from nucfl.protocol.records import Arrays, from_record, to_record
from nucfl.runtime.seeds import derive_rng
from nucfl.strategies.algorithm import Algorithm, Round, State
from nucfl.strategies.updates import ParameterLayout, Participant, UpdateSum, has_overflowed

log = logging.getLogger("nucfl")
_WAIT_FOR_NODES = 3600.0


Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


@dataclass(frozen=True)
class Setup:
    """What nucfl's server lends to a strategy for a round. In a stock app, it keeps its own."""

    nodes: Mapping[str, int]  # every site that may be sampled, by name
    attempt: str  # the name under which the sites save their state
    examples: Mapping[str, int] = field(default_factory=dict)
    tokens: Mapping[str, str | None] = field(default_factory=dict)  # each site's saved state
    state: State = field(default_factory=dict)
    previous_update: Arrays = field(default_factory=dict)
    penalty_factor: float = 1.0
    layers: Sequence[int] | None = None  # by default, each array is one
    records: RecordDict = field(default_factory=RecordDict)  # more that every site is sent
    digests: Mapping[str, str] = field(default_factory=dict)  # of each site's data
    rounded: Collection[str] = ()  # the names of the arrays that travel in 8 bits


@dataclass(frozen=True)
class _SentRound:
    setup: Setup
    this: Round
    messages: Iterable[Message]  # in a stock app a list, to which a wrapping strategy may add
    grid: Grid


class AlgorithmStrategy(Strategy):
    """`configure_train` makes a round's `messages`, and `updates`, the sum of their replies.

    `aggregate_train` takes the replies, or that sum if an aggregator has filled it already. It
    leaves the algorithm's new state in `state`.
    """

    messages: Broadcast
    updates: UpdateSum
    state: State
    _config: Mapping[str, float] = {}  # added to the ConfigRecord of each training message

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
        self.buffers = buffers
        self._algorithm = algorithm
        self._fractions = {"train": fraction_train, "evaluate": fraction_evaluate}
        self._min_available_nodes = min_available_nodes
        self._seed = seed
        self._own_setup = Setup({}, "0")
        self._sent: _SentRound | None = None

    def summary(self) -> None:
        log.info("%s, sampling %s of the sites", repr(self._algorithm), self._fractions["train"])

    def configure_train(
        self,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        setup: Setup | None = None,
    ) -> Iterable[Message]:
        is_given = setup is not None
        if setup is None:
            # The strategy may have been started before.
            last = Setup({}, "0") if server_round == 1 else self._own_setup
            setup = replace(last, nodes=self._await_nodes(grid), attempt=str(server_round))
        algorithm, layout = self._algorithm, ParameterLayout(from_record(arrays), self.buffers)
        cohort = self._sample(setup, "train", server_round)
        this = Round(
            server_round,
            len(setup.nodes),
            _mean(setup.examples) * len(setup.nodes),  # a site of unknown size counts as the mean
            len(cohort),
            setup.layers or layout.sizes,
            derive_rng(self._seed, "algorithm", server_round),
        )
        starts = algorithm.starts(setup.state, layout.weights, this)
        sent = to_record(layout.arrays, setup.rounded) if setup.rounded else arrays
        shared = RecordDict({records.ARRAYS: sent, **setup.records})
        shared[records.CONFIG] = ConfigRecord(
            {**config, **self._config, "server-round": server_round}
        )
        for name, vector in algorithm.broadcast(setup.state, layout.weights, this).items():
            shared[records.EXTRA + name] = to_record(layout.unflatten(vector), setup.rounded)
        participants = {
            name: Participant(
                slot,
                None if starts is None else starts[slot],
                setup.examples[name] if is_given else None,
                bool(setup.tokens.get(name)),
            )
            for slot, name in enumerate(cohort)
        }
        self.updates = UpdateSum(algorithm, layout, participants, setup.attempt)
        self.updates.states = setup.tokens
        self.messages = Broadcast(shared, self._list_turns(setup), server_round)
        messages = self.messages.values()
        self._sent = _SentRound(setup, this, messages if is_given else list(messages), grid)
        return self._sent.messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message] | UpdateSum
    ) -> Aggregate:
        """If this raises, the model and the state are unchanged."""
        if self._sent is None or self._sent.this.number != server_round:
            raise RunError(f"Call configure_train for round {server_round} before aggregate_train.")
        if not isinstance(replies, UpdateSum):
            self._add_replies(replies)
        setup, sums, layout = self._sent.setup, self.updates.sums, self.updates.layout
        weights, state = self._algorithm.finish(setup.state, layout.weights, sums, self._sent.this)
        arrays = layout.assemble(weights, layout.mean_buffers(sums))
        if any(has_overflowed(array, layout.arrays[name]) for name, array in arrays.items()):
            raise DivergedError(f"Training diverged in round {server_round}: the model overflowed.")
        self.state, self._sent = state, None
        if not isinstance(replies, UpdateSum):
            tokens = {**setup.tokens, **self.updates.tokens()}
            examples = {**setup.examples, **self._sizes()}
            self._own_setup = replace(setup, state=state, examples=examples, tokens=tokens)
        return to_record(arrays), _mean_metrics(self.updates.metrics.values())

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._fractions["evaluate"] == 0:
            return []
        setup = replace(self._own_setup, nodes=self._await_nodes(grid))
        config = ConfigRecord({**config, "server-round": server_round})
        content = {records.ARRAYS: arrays, records.CONFIG: config}
        return [
            Message(RecordDict(dict(content)), setup.nodes[name], "evaluate")  # type: ignore[arg-type]
            for name in self._sample(setup, "evaluate", server_round)
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return FlowerFedAvg().aggregate_evaluate(server_round, replies)

    def _list_turns(self, setup: Setup) -> dict[str, Turn]:
        layout, turns = self.updates.layout, {}
        kind, settings = type(self._algorithm).__name__.lower(), self._algorithm.model_dump_json()
        common = Assignment(
            algorithm=kind,
            settings=settings,
            slot=0,
            mean_examples=_mean(setup.examples),
            attempt=setup.attempt,
        )
        for name, own in self.updates.cohort.items():
            changes = {"slot": own.slot, "accepted": setup.tokens.get(name)}
            assignment = common.model_copy(update=changes)
            start = None
            if own.start is not None:
                start = to_record(layout.assemble(own.start, layout.arrays), setup.rounded)
            turns[name] = Turn(setup.nodes[name], assignment, setup.digests.get(name, ""), start)
        return turns

    def _add_replies(self, replies: Iterable[Message]) -> None:
        """A stock app has no aggregator. The order is the cohort's, so that the sums repeat."""
        assert self._sent is not None
        sent, by_node = self._sent, {reply.metadata.src_node_id: reply for reply in replies}
        self.updates = updates = self.updates.among(self.updates.asked)
        for name in updates.asked:
            if reply := by_node.pop(sent.setup.nodes[name], None):
                updates.take(name, reply)
            else:
                updates.failures[name] = Failure("it did not reply")
        unasked = {f"node {node}": Failure("it was not asked") for node in by_node}
        step = f"Round {sent.this.number}"
        check_quorum(step, "updates", len(updates.counted), 1, updates.failures | unasked)
        sizes = self._sizes()
        if self._algorithm.needs_sizes and not sent.setup.examples and len({*sizes.values()}) > 1:
            # Nodes give their sizes only with an update, so this round took them to be equal.
            self._sent = replace(sent, setup=replace(sent.setup, examples=sizes))
            again = replace(self.messages, turns=self._list_turns(self._sent.setup))
            pairs = zip(again, sent.messages, strict=True)
            messages = [replace(again, shared=first.content)[name] for name, first in pairs]
            self._add_replies(sent.grid.send_and_receive(messages, timeout=_WAIT_FOR_NODES))

    def _sizes(self) -> dict[str, int]:
        return {name: int(own[records.EXAMPLES]) for name, own in self.updates.metrics.items()}

    def _await_nodes(self, grid: Grid) -> dict[str, int]:
        deadline = time.monotonic() + _WAIT_FOR_NODES
        while len(nodes := list(grid.get_node_ids())) < max(1, self._min_available_nodes):
            if time.monotonic() > deadline:
                raise RunError(f"Only {len(nodes)} of {self._min_available_nodes} nodes joined.")
            time.sleep(1)
        return {f"node {node}": node for node in nodes}

    def _sample(self, setup: Setup, purpose: str, server_round: int) -> list[str]:
        names = sorted(setup.nodes)
        count = sample_size(len(names), self._fractions[purpose])
        chosen = derive_rng(self._seed, purpose, server_round).choice(len(names), count, False)
        # The largest go first, so that no worker is left with a long job at the end.
        return sorted((names[i] for i in chosen), key=lambda n: (-setup.examples.get(n, 0), n))


def sample_size(sites: int, fraction: float) -> int:
    return max(1, math.floor(sites * fraction + 0.5))


def _mean(examples: Mapping[str, int]) -> float:
    return sum(examples.values()) / len(examples) if examples else 0.0


def _mean_metrics(replies: Iterable[Mapping[str, float]]) -> MetricRecord:
    totals, rows = defaultdict[str, float](float), defaultdict[str, float](float)
    own = {records.EXAMPLES, records.EFFECTIVE_STEPS, records.KEEPS_STATE, records.UPDATE_NORM}
    for metrics in replies:
        for key in metrics.keys() - own:
            totals[key] += metrics[key] * metrics[records.EXAMPLES]
            rows[key] += metrics[records.EXAMPLES]
    return MetricRecord({key: totals[key] / rows[key] for key in sorted(totals)})
