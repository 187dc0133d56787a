"""What the inline and the Ray engine share: a Flower Grid whose nodes are always online."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid(Grid):
    def __init__(self, nodes: Iterable[int]) -> None:
        self._nodes = list(nodes)
        self._ids = itertools.count(1)
        self._run = Run.create_empty(1)
        self.queued: dict[str, Message] = {}
        self.replies: dict[str, Message] = {}
        # Flower refuses to make a Message outside a task.
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID

    @abstractmethod
    def work(self, seconds: float) -> None:
        """Turn queued messages into replies, returning once there is a new one or time is up."""

    def cancel(self, message_id: str) -> None:
        self.queued.pop(message_id, None)
        self.replies.pop(message_id, None)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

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

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids, started = self.push_messages(messages), time.monotonic()
        while not all(i in self.replies for i in ids):
            if timeout is not None and time.monotonic() - started > timeout:
                break
            self.work(0.1)
        replies = self.pull_messages(ids)
        for message_id in ids:
            self.cancel(message_id)
        return replies
