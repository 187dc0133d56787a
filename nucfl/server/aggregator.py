"""How the sites' answers become totals. A run has one aggregator: plain, in blocks, or masked."""

from collections.abc import Mapping, Sequence
from contextlib import closing

from flwr.app import Message

from nucfl.protocol.answers import Sum
from nucfl.runs.checkpoint import Member
from nucfl.server.transport import Transport


class Aggregator:
    """This one reads each site's own answer, and adds it as it arrives."""

    min_cohort = 1  # the fewest sites that make the total of a statistic

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def add_up(self, messages: Mapping[str, Message], sums: Sequence[Sum], quorum: int) -> None:
        """Send each site its message, and fill in a sum for each request that the messages hold.

        The first sum is the one that matters. The others only share its messages.
        """
        with closing(self.transport.exchange(messages.values(), quorum)) as replies:
            for reply in replies:
                take_reply(self.transport.names[reply.metadata.src_node_id], reply, sums)

    def follow(self, members: Mapping[str, Member]) -> None:
        """Called before the first sum, with the mapping that the roster keeps up to date."""

    def end_round(self, experiment: str, number: int) -> None:
        """Called once the round is in the checkpoint."""


def take_reply(site: str, reply: Message, sums: Sequence[Sum]) -> None:
    """A site that fails the first sum counts in none."""
    first, *others = sums
    first.take(site, reply)
    for other in others if site not in first.failures else ():
        other.take(site, reply)
