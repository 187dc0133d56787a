"""Many small simulated sites: a worker trains a block of them, and returns one sum.

Blocks follow from the cohort alone, so the weights do not depend on the engine or its workers.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from nucfl.protocol.answers import Sum
from nucfl.protocol.faults import Failure
from nucfl.protocol.messages import ENVELOPE
from nucfl.protocol.records import size_of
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
    others: dict[str, Message]  # each site's reply to the round's other requests
    bytes_sent = bytes_received = 0  # what its sites would have exchanged with a real server


class Block(Message):
    """Several sites' training messages, which a transport treats as one."""

    def __init__(self, messages: Mapping[str, Message], updates: UpdateSum) -> None:
        self.messages, self._updates = messages, updates
        first = next(iter(messages.values()))
        super().__init__(first.content, first.metadata.dst_node_id, first.metadata.message_type)

    def run(self, handle: Callable[[Message], Message]) -> Message:
        """Return the sum, or the first error that a site gives."""
        result = BlockReply(RecordDict(), reply_to=self)
        updates = self._updates.among([*self.messages])
        result.others = {}
        for site, message in self.messages.items():
            if (reply := handle(message)).has_error():
                return Message(reply.error, reply_to=self)
            result.bytes_sent += size_of(message.content)
            result.bytes_received += size_of(reply.content)
            updates.take(site, reply)
            if ENVELOPE in reply.content and site not in updates.failures:
                reply.content = RecordDict({ENVELOPE: reply.content[ENVELOPE]})
                result.others[site] = reply
        result.sums, result.metrics = updates.sums, updates.metrics
        result.failures = updates.failures
        return result


class BlockAggregator(Aggregator):
    """It trains small sites in blocks, so its grid must be able to run a `Block`."""

    def add_up(self, messages: Mapping[str, Message], sums: Sequence[Sum], quorum: int) -> None:
        updates, *others = sums
        if not isinstance(updates, UpdateSum) or (size := block_size(updates)) == 1:
            super().add_up(messages, sums, quorum)
            return
        groups = (updates.asked[start : start + size] for start in range(0, len(messages), size))
        blocks = [Block({s: messages[s] for s in sites}, updates.among(sites)) for sites in groups]
        with closing(self.transport.exchange(blocks)) as replies:
            for block, reply in zip(blocks, replies, strict=True):
                if not isinstance(reply, BlockReply):
                    # One by one, each site gets its own deadline, resends and verdict.
                    own = updates.among([*block.messages])
                    super().add_up(block.messages, [own, *others], 0)
                    _merge(updates, own)
                    continue
                self.transport.bytes_sent += reply.bytes_sent - size_of(block.content)
                self.transport.bytes_received += reply.bytes_received
                _merge(updates, reply)
                for other in others:
                    for site, answer in reply.others.items():
                        other.take(site, answer)


def _merge(updates: UpdateSum, part: UpdateSum | BlockReply) -> None:
    updates.sums.merge(part.sums)
    updates.failures |= part.failures
    for site, metrics in part.metrics.items():
        updates.count(site, metrics)


def split_job(message: Message) -> Sequence[Message]:
    return [*message.messages.values()] if isinstance(message, Block) else [message]


def run_job(message: Message, app: ClientApp, contexts: Mapping[int, Context]) -> Message:
    """Answer a block or a single message. `contexts` holds those of its nodes."""

    def handle(own: Message) -> Message:
        reply = app(own, contexts[own.metadata.dst_node_id])
        if reply.has_error():
            check_devices()
        return reply

    return message.run(handle) if isinstance(message, Block) else handle(message)
