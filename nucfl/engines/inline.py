"""Every site in this process, one after another: for tests, debuggers and sweeps."""

from collections.abc import Iterable

from flwr.clientapp import ClientApp

from nucfl.engines.blocks import run_job
from nucfl.engines.grid import LocalGrid, node_context
from nucfl.runtime.devices import threads


class InlineGrid(LocalGrid):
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
