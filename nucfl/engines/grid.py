"""The part of Flower's Grid that is the same in every engine."""

import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from nucfl.engines.flower import Run, start_run


class BaseGrid(Grid):
    def __init__(self) -> None:
        self._run = start_run()

    @abstractmethod
    def wait(self, seconds: float) -> None:
        """Return once there may be a new reply, or when the time is up."""

    @abstractmethod
    def cancel(self, message_id: str) -> None:
        """Withdraw a message whose reply is no longer wanted."""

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

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        waiting = set(self.push_messages(messages))
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        replies: list[Message] = []
        while waiting and (left := deadline - time.monotonic()) > 0:
            self.wait(min(left, 1))
            replies += self.pull_messages(waiting)
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        for message_id in waiting:
            self.cancel(message_id)
        return replies
