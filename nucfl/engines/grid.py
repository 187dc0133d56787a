"""What every engine's Flower Grid shares, and the Grids whose nodes are always online."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from nucfl.engines.blocks import run_job
from nucfl.engines.flower import FIRST_NODE, RUN_ID, Run, set_message_id, start_run
from nucfl.runtime.devices import threads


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


class InlineGrid(LocalGrid):
    """Every site in this process, one after another: for tests, debuggers and sweeps."""

    def __init__(self, app: ClientApp, nodes: Iterable[int], thread_count: int = 1) -> None:
        super().__init__(nodes)
        self._app = app
        self._threads = thread_count
        self._contexts = {node: node_context(node) for node in self.get_node_ids()}

    def wait(self, seconds: float) -> None:
        if self.queued:
            message_id = next(iter(self.queued))
            message = self.queued.pop(message_id)
            # Sums depend on the thread count, so the same count gives the same weights as on Ray.
            with threads(self._threads):
                reply = run_job(message, self._app, self._contexts)
            self.replies[message_id] = reply
