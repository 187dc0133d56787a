"""Many small simulated sites: a worker trains a block of them, and returns one sum.

Blocks follow from the cohort alone, so the weights do not depend on the engine or its workers.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from nucfl.core import Answer
from nucfl.engines.simulated_sites import SimulatedApp
from nucfl.protocol.answers import Sum, size_of_answers
from nucfl.protocol.broadcast import Broadcast, Turn
from nucfl.protocol.faults import Failure
from nucfl.protocol.messages import TRAIN, Assignment, Instruction
from nucfl.protocol.records import size_of
from nucfl.protocol.requests import LocalTraining
from nucfl.runtime.devices import check_devices
from nucfl.server.aggregator import Aggregator
from nucfl.strategies.algorithm import Sums
from nucfl.strategies.updates import UpdateSum

_FEWEST_BLOCKS = 16  # so that many workers can share a round
_MOST_ROWS = 2048  # beyond this, training outweighs the cost of moving a model
_MOST_STATE_BYTES = 64 << 20
# A sum is float64, so those in flight take twice the server's memory that models would.
_MOST_MODEL_BYTES = 32 << 20


def block_size(updates: UpdateSum) -> int:
    algorithm, sites = updates.algorithm, len(updates.asked)
    model_bytes = updates.layout.weights.nbytes
    if not (algorithm.additive and algorithm.sends_one_model) or model_bytes > _MOST_MODEL_BYTES:
        return 1
    rows = sum(own.examples or 1 for own in updates.cohort.values())
    size = min(sites // _FEWEST_BLOCKS, _MOST_ROWS * sites // rows)
    if algorithm.keeps_site_state:  # each site's state travels too
        size = min(size, _MOST_STATE_BYTES // model_bytes)
    return max(1, size)


class BlockReply(Message):
    """What a block adds to a round. It holds no model, which would have to travel back."""

    sums: Sums
    metrics: dict[str, Mapping[str, float]]
    failures: dict[str, Failure]
    others: dict[str, dict[str, Answer]]  # each site's answers to the round's other requests
    bytes_sent = bytes_received = 0  # what its sites would have exchanged with a real server


class Block(Message):
    """The first site's training message, and the turns of all the sites that answer it."""

    def __init__(self, messages: Broadcast, updates: UpdateSum) -> None:
        self.turns, self._updates = messages.turns, updates
        first = next(iter(messages.values()))
        super().__init__(first.content, first.metadata.dst_node_id, first.metadata.message_type)

    def run(self, app: SimulatedApp, contexts: Mapping[int, Context]) -> Message:
        """Return the sum, or the first error that a site gives."""
        result, updates = BlockReply(RecordDict(), reply_to=self), self._updates
        updates, instruction = updates.among(updates.asked), Instruction.read(self)
        shared_bytes = size_of(self.content) - _size_of_turn(next(iter(self.turns.values())))
        result.others = {}
        for name, turn in self.turns.items():
            context, own = contexts[turn.node], replace(instruction, digest=turn.digest)
            site = app.site_of(context)
            try:
                answers = site.take_turn(self, own, turn.assignment, context)
            except Exception as error:  # noqa: BLE001 - a model may raise anything
                return site.gate.send_error(error, self)
            result.bytes_sent += shared_bytes + _size_of_turn(turn)
            result.bytes_received += size_of_answers(answers)
            updates.take(name, answers.pop(LocalTraining.name))
            if answers and name not in updates.failures:
                result.others[name] = answers
        result.sums, result.metrics = updates.sums, updates.metrics
        result.failures = updates.failures
        return result


def _size_of_turn(turn: Turn) -> int:
    return len(turn.assignment.model_dump_json()) + len(turn.digest)


class BlockAggregator(Aggregator):
    """It trains small sites in blocks, so its grid must be able to run a `Block`."""

    def add_up(self, messages: Mapping[str, Message], sums: Sequence[Sum], quorum: int) -> None:
        updates, *others = sums
        if not isinstance(updates, UpdateSum) or (size := block_size(updates)) == 1:
            super().add_up(messages, sums, quorum)
            return
        assert isinstance(messages, Broadcast)
        groups = [updates.asked[start : start + size] for start in range(0, len(messages), size)]
        blocks = [Block(messages.among(sites), updates.among(sites)) for sites in groups]
        with closing(self.transport.exchange(blocks)) as replies:
            for sites, block, reply in zip(groups, blocks, replies, strict=True):
                if not isinstance(reply, BlockReply):
                    # One by one, each site gets its own deadline, resends and verdict.
                    own = updates.among(sites)
                    super().add_up(messages.among(sites), [own, *others], 0)
                    _merge(updates, own)
                    continue
                self.transport.bytes_sent += reply.bytes_sent - size_of(block.content)
                self.transport.bytes_received += reply.bytes_received
                _merge(updates, reply)
                for other in others:
                    for site, answers in reply.others.items():
                        other.take(site, answers[other.request.name])


def _merge(updates: UpdateSum, part: UpdateSum | BlockReply) -> None:
    updates.sums.merge(part.sums)
    updates.failures |= part.failures
    for site, metrics in part.metrics.items():
        updates.count(site, metrics)


def list_nodes(job: Message) -> dict[int, Assignment | None]:
    """The nodes that answer a block or a single message, and their assignments if they train."""
    if isinstance(job, Block):
        return {turn.node: turn.assignment for turn in job.turns.values()}
    is_training = job.metadata.message_type == TRAIN
    return {job.metadata.dst_node_id: Assignment.read(job) if is_training else None}


def run_job(job: Message, app: ClientApp, contexts: Mapping[int, Context]) -> Message:
    """Answer a block or a single message. `contexts` holds those of its nodes."""
    if isinstance(job, Block):
        assert isinstance(app, SimulatedApp)
        reply = job.run(app, contexts)
    else:
        reply = app(job, contexts[job.metadata.dst_node_id])
    if reply.has_error():
        check_devices()
    return reply
