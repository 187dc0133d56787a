"""Many small simulated sites: a worker trains a block of them, and returns one sum.

Blocks follow from the cohort alone, so the weights do not depend on the engine or its workers.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from nucfl.protocol.faults import failure_of
from nucfl.protocol.messages import ENVELOPE
from nucfl.protocol.records import size_of
from nucfl.runtime.devices import check_devices
from nucfl.server.transport import Transport
from nucfl.strategies.aggregation import Aggregation
from nucfl.strategies.algorithm import Algorithm, Sums
from nucfl.strategies.contribution import is_additive
from nucfl.strategies.interface import PartialSum, Setup

_FEWEST_BLOCKS = 16  # so that many workers can share a round
_MOST_ROWS = 2048  # beyond this, training outweighs the cost of moving a model
_MOST_STATE_BYTES = 64 << 20
# A sum is float64, so those in flight take twice the server's memory that models would.
_MOST_MODEL_BYTES = 32 << 20


def block_size(aggregation: Aggregation) -> int:
    algorithm, cohort = aggregation.algorithm, aggregation.cohort
    model_bytes = aggregation.layout.weights.nbytes
    if not is_additive(algorithm) or model_bytes > _MOST_MODEL_BYTES:
        return 1
    rows = sum(aggregation.setup.examples[site] for site in cohort)
    size = min(len(cohort) // _FEWEST_BLOCKS, _MOST_ROWS * len(cohort) // rows)
    if type(algorithm).conclude is not Algorithm.conclude:  # each site's state travels too
        size = min(size, _MOST_STATE_BYTES // model_bytes)
    return max(1, size)


class Block(Message):
    """Several sites' training messages, which a transport treats as one."""

    def __init__(self, messages: Sequence[Message], aggregation: Aggregation, slots: range) -> None:
        self.messages = [messages[slot] for slot in slots]
        first, setup = self.messages[0], aggregation.setup
        super().__init__(first.content, first.metadata.dst_node_id, first.metadata.message_type)
        self._slots = {messages[slot].metadata.dst_node_id: slot for slot in slots}
        # A worker screens updates as the server would, but needs none of the server's state.
        examples = {name: setup.examples[name] for name in (aggregation.cohort[s] for s in slots)}
        self._aggregation = replace(aggregation, setup=Setup({}, setup.attempt, examples))

    def add(self, replies: Iterable[Message]) -> PartialSum:
        sums, accepted, left_out, answers = Sums(), {}, {}, []
        for reply in replies:
            slot = self._slots[reply.metadata.src_node_id]
            name = self._aggregation.cohort[slot]
            try:
                accepted[name] = self._aggregation.add_reply(sums, slot, reply)
            except ValueError as error:
                left_out[name] = failure_of(error)
            if reply.has_content() and ENVELOPE in reply.content:
                reply.content = RecordDict({ENVELOPE: reply.content[ENVELOPE]})
                answers.append(reply)
        return PartialSum(sums, accepted, left_out, answers)

    def run(self, handle: Callable[[Message], Message]) -> Message:
        """The sum, or the first error that a site gives."""
        result, errors = BlockReply(RecordDict(), reply_to=self), []

        def replies() -> Iterator[Message]:
            for message in self.messages:
                if (reply := handle(message)).has_error():
                    errors.append(reply.error)
                    return
                result.bytes_sent += size_of(message.content)
                result.bytes_received += size_of(reply.content)
                yield reply

        result.partial = self.add(replies())
        return Message(errors[0], reply_to=self) if errors else result


class BlockReply(Message):
    partial: PartialSum
    bytes_sent = bytes_received = 0  # what its sites would have exchanged with a real server


class BlockTransport(Transport):
    """For a grid that can run a `Block`."""

    def exchange_updates(
        self, messages: Sequence[Message], quorum: int, aggregation: Aggregation
    ) -> Generator[Message | PartialSum, None, None]:
        if (size := block_size(aggregation)) == 1:
            yield from self.exchange(messages, quorum)
            return
        slots = range(len(messages))
        blocks = [Block(messages, aggregation, slots[i : i + size]) for i in slots[::size]]
        with closing(self.exchange(blocks)) as replies:
            for block, reply in zip(blocks, replies, strict=True):
                if isinstance(reply, BlockReply):
                    self.bytes_sent += reply.bytes_sent - size_of(block.content)
                    self.bytes_received += reply.bytes_received
                    yield reply.partial
                else:  # One by one, each site gets its own deadline, resends and verdict.
                    yield block.add(self.exchange(block.messages))


def split_job(message: Message) -> Sequence[Message]:
    return message.messages if isinstance(message, Block) else [message]


def run_job(message: Message, app: ClientApp, contexts: Mapping[int, Context]) -> Message:
    """Answer a block or a single message. `contexts` holds those of its nodes."""

    def handle(own: Message) -> Message:
        reply = app(own, contexts[own.metadata.dst_node_id])
        if reply.has_error():
            check_devices()
        return reply

    return message.run(handle) if isinstance(message, Block) else handle(message)
