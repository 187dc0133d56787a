"""What the inline and the Ray engine share: a Flower Grid whose nodes are always online."""

import itertools
from collections.abc import Iterable

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from nucfl.engines.grid import BaseGrid


class LocalGrid(BaseGrid):
    def __init__(self, nodes: Iterable[int]) -> None:
        self._nodes = list(nodes)
        self._ids = itertools.count(1)
        super().__init__(Run.create_empty(1))
        self.queued: dict[str, Message] = {}
        self.replies: dict[str, Message] = {}
        # Flower refuses to make a Message outside a task.
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID

    def cancel(self, message_id: str) -> None:
        self.queued.pop(message_id, None)
        self.replies.pop(message_id, None)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            self.queued[ids[-1]] = message
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self.replies.pop(i) for i in message_ids if i in self.replies]
