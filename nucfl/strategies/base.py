"""The Flower Strategy that runs the server's half of any algorithm."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Strategy

from nucfl.errors import InputError, RunError
from nucfl.protocol import records
from nucfl.protocol.faults import check_quorum
from nucfl.protocol.messages import ENVELOPE, Assignment
from nucfl.protocol.records import from_record, to_record
from nucfl.runtime.seeds import derive_rng
from nucfl.strategies.aggregation import Aggregation
from nucfl.strategies.algorithm import Algorithm, Round
from nucfl.strategies.interface import Aggregate, PartialSum, Setup
from nucfl.strategies.layout import Layout

log = logging.getLogger("nucfl")
_WAIT_FOR_NODES = 3600.0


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
        self.buffers = buffers
        self._algorithm = algorithm
        self._fractions = {"train": fraction_train, "evaluate": fraction_evaluate}
        self._min_available_nodes = min_available_nodes
        self._seed = seed
        self._own_setup = Setup({}, "0")
        self._sent: tuple[Aggregation, list[Message], Grid] | None = None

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
        algorithm, layout = self._algorithm, Layout(from_record(arrays), self.buffers)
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
        shared = RecordDict({records.ARRAYS: arrays})
        shared[records.CONFIG] = ConfigRecord({**config, "server-round": server_round})
        for name, vector in algorithm.broadcast(setup.state, layout.weights, this).items():
            shared[records.EXTRA + name] = to_record(layout.unflatten(vector))
        aggregation = Aggregation(algorithm, setup, this, layout, starts, cohort, is_given)
        messages = self._address(aggregation, shared)
        self._sent = aggregation, messages, grid
        return messages

    @property
    def aggregation(self) -> Aggregation:
        """How the round that was last configured is to be added up."""
        assert self._sent is not None
        return self._sent[0]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message | PartialSum]
    ) -> Aggregate:
        """If this raises, the model and the state are unchanged."""
        if self._sent is None or self._sent[0].this.number != server_round:
            raise RunError(f"Call configure_train for round {server_round} before aggregate_train.")
        aggregation, messages, grid = self._sent
        aggregate = aggregation.aggregate(replies)
        if not aggregation.sizes_are_fixed:
            aggregate = self._keep(aggregation, aggregate, messages[0].content, grid)
        self._sent = None
        return aggregate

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

    def _address(self, sent: Aggregation, shared: RecordDict) -> list[Message]:
        setup, layout, messages = sent.setup, sent.layout, []
        kind, settings = type(self._algorithm).__name__.lower(), self._algorithm.model_dump_json()
        mean_examples = _mean(setup.examples)
        for slot, name in enumerate(sent.cohort):
            content = shared.copy()
            content[records.ALGORITHM] = Assignment(
                algorithm=kind,
                settings=settings,
                slot=slot,
                mean_examples=mean_examples,
                attempt=setup.attempt,
                accepted=setup.accepted.get(name),
            ).to_record()
            if setup.envelope:
                content[ENVELOPE] = setup.envelope(name)
            if sent.starts is not None:
                content[records.ARRAYS] = to_record(
                    layout.assemble(sent.starts[slot], layout.arrays)
                )
            node, group = setup.nodes[name], str(sent.this.number)
            messages.append(Message(content, node, "train", group_id=group))
        return messages

    def _keep(
        self, sent: Aggregation, aggregate: Aggregate, content: RecordDict, grid: Grid
    ) -> Aggregate:
        """With no server of ours to do it, check the round and carry its outcome to the next."""
        setup, outcome = sent.setup, aggregate.outcome
        check_quorum(
            f"Round {sent.this.number}", "updates", len(outcome.accepted), 1, outcome.left_out
        )
        sizes = {name: int(own[records.EXAMPLES]) for name, own in outcome.accepted.items()}
        if self._algorithm.needs_sizes and not setup.examples and len(set(sizes.values())) > 1:
            # Nodes give their sizes only with an update, so this round took them to be equal.
            again = replace(sent, setup=replace(setup, examples=sizes))
            replies = grid.send_and_receive(self._address(again, content), timeout=_WAIT_FOR_NODES)
            return self._keep(again, again.aggregate(list(replies)), content, grid)
        self._own_setup = replace(
            setup,
            state=outcome.state,
            examples={**setup.examples, **sizes},
            accepted={**setup.accepted, **outcome.tokens(setup.attempt)},
        )
        return aggregate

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
