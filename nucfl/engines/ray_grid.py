"""A Grid on Flower's Ray simulation actors, which stay warm and take any site in turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from nucfl.client.state import StateLostError, StateStore
from nucfl.engines.local_grid import LocalGrid
from nucfl.engines.ray_start import start_ray
from nucfl.engines.simulated_sites import FIRST_NODE, ContextStore, SimulatedSite, simulated_app
from nucfl.protocol.messages import SITE_FAILED, TRAIN, read_orders, read_plan
from nucfl.protocol.records import from_record, to_record
from nucfl.runtime.devices import Workers, plan_workers

# A second message waits at each worker, so that it never idles while the server folds a reply.
_DEPTH = 2
_worker_apps: dict[str, ClientApp] = {}


def _worker_app(shared: list[Any], threads: int) -> ClientApp:
    """Runs in a worker, which fetches the sites' data once."""
    import ray

    if (key := shared[0].hex()) not in _worker_apps:
        torch.set_num_threads(threads)
        _worker_apps[key] = simulated_app(ray.get(shared[0]), ContextStore)
    return _worker_apps[key]


@dataclass(frozen=True)
class _Job:
    message: Message
    worker: int


class RayGrid(LocalGrid):
    def __init__(
        self,
        sites: list[SimulatedSite],
        store_of: Callable[[str], StateStore],
        new_actor: Callable[[], Any],
        workers: Workers,
    ) -> None:
        import ray

        super().__init__(range(FIRST_NODE, FIRST_NODE + len(sites)))
        self._ray = ray
        self._stores = [store_of(site.name) for site in sites]
        self._new_actor = new_actor
        self._actors = [new_actor() for _ in range(workers.count)]
        self._app = partial(_worker_app, [ray.put(sites)], workers.threads)
        self._running: dict[Any, _Job] = {}
        self.workers = workers.count

    def push_messages(self, messages: Any) -> list[str]:
        ids = super().push_messages(messages)
        self._dispatch()
        return ids

    def wait(self, seconds: float) -> None:
        done, _ = self._ray.wait(list(self._running), timeout=seconds)
        for future in done:
            self._finish(future)
        self._dispatch()

    def cancel(self, message_id: str) -> None:
        super().cancel(message_id)
        for future, job in list(self._running.items()):
            if job.message.metadata.message_id == message_id:
                del self._running[future]
                self._replace(job.worker)

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)

    def _dispatch(self) -> None:
        while self.queued:
            loads = [0] * len(self._actors)
            for job in self._running.values():
                loads[job.worker] += 1
            worker = loads.index(min(loads))
            # The last few wait for a free worker, lest one be left with two while another idles.
            if loads[worker] >= (_DEPTH if len(self.queued) > len(loads) else 1):
                return
            message = self.queued.pop(next(iter(self.queued)))
            future = self._actors[worker].run.remote(self._app, message, "", self._context(message))
            self._running[future] = _Job(message, worker)

    def _context(self, message: Message) -> Context:
        node, state = message.metadata.dst_node_id, RecordDict()
        if message.metadata.message_type == TRAIN and (token := read_orders(message).state_in):
            store = self._stores[node - FIRST_NODE]
            with suppress(StateLostError):  # the site finds it missing, and tells the server
                state[token] = to_record(store.load(read_plan(message).experiment, token))
        return Context(1, node, {"partition-id": node - FIRST_NODE}, state, {})

    def _finish(self, future: Any) -> None:
        job = self._running.pop(future)
        message = job.message
        try:
            _, reply, context = self._ray.get(future)
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()
            reason = f"its Ray worker failed ({type(error).__name__}: {cause[-1] if cause else ''})"
            reply = Message(Error(SITE_FAILED, reason), reply_to=message)
            self._replace(job.worker)
        else:
            if context.state and (token := read_orders(message).state_out or "") in context.state:
                self._stores[message.metadata.dst_node_id - FIRST_NODE].save(
                    read_plan(message).experiment,
                    token,
                    from_record(context.state[token]),
                    read_orders(message).state_in,
                )
        self.replies[message.metadata.message_id] = reply

    def _replace(self, worker: int) -> None:
        """Give up on a dead or stuck worker, and queue its other message again, at the front."""
        self._ray.kill(self._actors[worker])
        self._actors[worker] = self._new_actor()
        for future, job in list(self._running.items()):
            if job.worker == worker:
                del self._running[future]
                self.queued = {job.message.metadata.message_id: job.message, **self.queued}


@contextmanager
def ray_grid(
    sites: list[SimulatedSite],
    store_of: Callable[[str], StateStore],
    device: str,
    sampled: int,
    address: str | None,
) -> Iterator[RayGrid]:
    with start_ray(address) as ray:
        from flwr.simulation.ray_transport.ray_actor import ClientAppActor

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus, gpus = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
        workers = plan_workers(device, sampled, max(1, cpus), gpus)
        smallest = min((int(node["CPU"]) for node in nodes if node.get("CPU")), default=1)
        workers = Workers(workers.count, min(workers.threads, smallest), workers.gpu_share)
        actor = cast(Any, ClientAppActor).options(num_cpus=1, num_gpus=workers.gpu_share)
        grid = RayGrid(sites, store_of, actor.remote, workers)
        try:
            yield grid
        finally:
            grid.close()
