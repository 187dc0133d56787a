"""What the inline and the Ray engine share: a Flower Grid whose nodes are always online."""

import itertools
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict

from nucfl.engines.flower import FIRST_NODE, RUN_ID, set_message_id
from nucfl.engines.grid import BaseGrid


def node_context(node: int, state: RecordDict | None = None) -> Context:
    return Context(RUN_ID, node, {"partition-id": node - FIRST_NODE}, state or RecordDict(), {})


class LocalGrid(BaseGrid):
    def __init__(self, nodes: Iterable[int]) -> None:
        super().__init__()
        self._nodes = list(nodes)
        self._ids = itertools.count(1)
        self.queued: dict[str, Message] = {}
        self.replies: dict[str, Message] = {}

    def cancel(self, message_id: str) -> None:
        self.queued.pop(message_id, None)
        self.replies.pop(message_id, None)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            set_message_id(message, ids[-1])
            self.queued[ids[-1]] = message
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self.replies.pop(i) for i in message_ids if i in self.replies]
