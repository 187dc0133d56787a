"""Adding up one round's replies, one at a time, into the next model."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord

from nucfl.errors import DivergedError
from nucfl.protocol import records
from nucfl.protocol.faults import Failure, failure_of
from nucfl.strategies.algorithm import Algorithm, Round, Sums, Update, Vector
from nucfl.strategies.contribution import expect_contribution, fold_update, is_additive, merge_sums
from nucfl.strategies.interface import Aggregate, Outcome, PartialSum, Setup
from nucfl.strategies.layout import Layout, has_overflowed
from nucfl.strategies.replies import read_arrays, read_extras, read_metrics, read_model


@dataclass(frozen=True)
class Aggregation:
    """A round that has been sent out."""

    algorithm: Algorithm
    setup: Setup
    this: Round
    layout: Layout
    starts: Sequence[Vector] | None
    cohort: Sequence[str]  # by slot
    sizes_are_fixed: bool  # sites have declared their rows, and are held to that

    def aggregate(self, replies: Iterable[Message | PartialSum]) -> Aggregate:
        """The arrays are None if no update counted. Nothing here changes the setup."""
        waiting = {self.setup.nodes[name]: slot for slot, name in enumerate(self.cohort)}
        if isinstance(replies, Collection):  # a stream is already in the order of the messages
            replies = sorted(replies, key=lambda reply: waiting.get(_sender(reply), -1))
        sums = Sums()
        accepted: dict[str, Mapping[str, float]] = {}
        left_out: dict[str, Failure] = {}
        for reply in replies:
            if isinstance(reply, PartialSum):
                merge_sums(sums, reply.sums)
                accepted |= reply.accepted
                left_out |= reply.left_out
                for name in (*reply.accepted, *reply.left_out):
                    del waiting[self.setup.nodes[name]]
                continue
            if (slot := waiting.pop(reply.metadata.src_node_id, None)) is None:
                left_out[f"node {reply.metadata.src_node_id}"] = Failure("it was not asked")
                continue
            try:
                accepted[self.cohort[slot]] = self.add_reply(sums, slot, reply)
            except ValueError as error:
                left_out[self.cohort[slot]] = failure_of(error)
        left_out |= {self.cohort[slot]: Failure("it did not reply") for slot in waiting.values()}
        if not accepted:
            return Aggregate.of(None, None, Outcome({}, left_out, self.setup.state))

        layout = self.layout
        weights, state = self.algorithm.finish(self.setup.state, layout.weights, sums, self.this)
        arrays = layout.assemble(weights, layout.mean_buffers(sums))
        if any(has_overflowed(array, layout.arrays[name]) for name, array in arrays.items()):
            raise DivergedError(
                f"Training diverged in round {self.this.number}: the model overflowed."
            )
        outcome = Outcome(accepted, left_out, state, sums.mean("change"))
        return Aggregate.of(records.to_record(arrays), _mean_metrics(accepted.values()), outcome)

    def add_reply(self, sums: Sums, slot: int, reply: Message) -> dict[str, float]:
        """Add a contribution, or fold a whole update, and return the site's metrics."""
        algorithm, layout, metrics = self.algorithm, self.layout, read_metrics(reply)
        examples = int(metrics[records.EXAMPLES])
        declared = self.setup.examples.get(self.cohort[slot])
        if self.sizes_are_fixed and examples != declared:
            raise ValueError(f"it reports {examples} rows, having joined with {declared}")
        steps = metrics.get(records.EFFECTIVE_STEPS, math.nan)
        has_site_half = type(algorithm).fold is not Algorithm.fold
        lacks_site_half = "its reply lacks the algorithm's part (nucfl.client.Correction)"
        if has_site_half and not 0 < steps < math.inf:
            raise ValueError(lacks_site_half)

        record = reply.content.get(records.CONTRIBUTION)
        if isinstance(record, ArrayRecord) and is_additive(algorithm):
            expected = expect_contribution(algorithm, layout, slot, examples, steps)
            expected.add_to(sums, arrays := read_arrays(record, expected.arrays))
            return metrics | _measure_update(arrays[expected.terms[0].vector])
        arrays, extras = read_model(reply, layout), read_extras(reply, layout)
        if has_site_half and set(extras) != set(algorithm.extras):
            raise ValueError(lacks_site_half)
        weights = layout.flatten(arrays)
        start = layout.weights if self.starts is None else self.starts[slot]
        update = Update(slot, examples, steps, weights, start - weights, extras)
        fold_update(sums, algorithm, update, layout, arrays)
        return metrics | _measure_update(update.change)


def _measure_update(change: Vector) -> dict[str, float]:
    # einsum needs no BLAS threads, which would compete with the sites for the cores.
    return {records.UPDATE_NORM: math.sqrt(np.einsum("i,i", change, change))}


def _sender(reply: Message | PartialSum) -> int:
    return reply.metadata.src_node_id if isinstance(reply, Message) else -1


def _mean_metrics(replies: Iterable[Mapping[str, float]]) -> MetricRecord:
    sums = Sums()
    for metrics in replies:
        for key in metrics.keys() - {
            records.EXAMPLES,
            records.EFFECTIVE_STEPS,
            records.KEEPS_STATE,
            records.UPDATE_NORM,
        }:
            sums.add(key, metrics[key], metrics[records.EXAMPLES])
    return MetricRecord({key: float(sums.mean(key)) for key in sorted(sums.totals)})
