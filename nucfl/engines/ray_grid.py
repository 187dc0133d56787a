"""A Grid on Ray workers, which stay warm and take any site in turn."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from flwr.app import ConfigRecord, Error, Message, RecordDict

from nucfl.client.update import STATE_PREFIX, ContextStore, StateStore
from nucfl.config.plugins import Function, import_functions
from nucfl.engines.blocks import list_nodes, run_job
from nucfl.engines.flower import FIRST_NODE
from nucfl.engines.grid import LocalGrid, node_context
from nucfl.engines.ray_start import SHOW_GPUS
from nucfl.engines.simulated_sites import SimulatedApp, SimulatedSite
from nucfl.errors import InputError, listing
from nucfl.protocol.faults import SITE_FAILED, read_error
from nucfl.protocol.messages import Assignment, Instruction
from nucfl.protocol.records import records_of
from nucfl.runtime.devices import Workers, local_gpus, plan_workers

log = logging.getLogger("nucfl")

# A second message waits at each worker, so that it never idles while the server adds a reply.
_DEPTH = 2
# A site whose work ends so many workers in a row is taken for the cause, and left out.
_ATTEMPTS = 3

States = dict[int, RecordDict]  # by node; most are empty, and those do not travel


class _Actor:
    """This runs in a worker's process."""

    def __init__(
        self, sites: list[SimulatedSite], threads: int, functions: dict[str, Function]
    ) -> None:
        import_functions(functions)
        torch.set_num_threads(threads)
        self._app = SimulatedApp(sites, partial(ContextStore, keeps_accepted=False))

    def start(self) -> None:
        """Return once Ray has found room for the worker."""

    def run(self, job: Message, states: States) -> tuple[Message, States]:
        contexts = {node: node_context(node, states.get(node)) for node in list_nodes(job)}
        reply = run_job(job, self._app, contexts)
        return reply, {node: own.state for node, own in contexts.items() if own.state}


@dataclass
class _Worker:
    actor: Any
    starting: Any  # a future, and None once the worker takes messages
    jobs: list[tuple[Any, Message]] = field(default_factory=list)  # in the order that they run


class RayGrid(LocalGrid):
    def __init__(
        self,
        sites: list[SimulatedSite],
        store_of: Callable[[int], StateStore],
        plan: Workers,
        functions: dict[str, Function],
    ) -> None:
        import ray

        super().__init__(range(FIRST_NODE, FIRST_NODE + len(sites)))
        self._ray = ray
        self._store_of = store_of
        options = {"runtime_env": {"env_vars": SHOW_GPUS}} if plan.names_gpu else {}
        self._actor_class = ray.remote(num_cpus=1, num_gpus=plan.gpu_share, **options)(_Actor)
        self._actor_arguments = ray.put(sites), plan.threads, _put_functions(ray, functions)
        self._pool = [self._start_worker() for _ in range(plan.count)]
        self._config_records: dict[int, dict[str, ConfigRecord]] = {}  # of each node's context
        self._failures: Counter[str] = Counter()
        self.workers = plan.count

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = super().push_messages(messages)
        self._dispatch()
        return ids

    def wait(self, seconds: float) -> None:
        awaited = {w.starting or w.jobs[0][0]: w for w in self._pool if w.starting or w.jobs}
        for future in self._ray.wait(list(awaited), timeout=seconds)[0]:
            worker = awaited[future]
            if worker.starting:
                worker.starting = None  # if it failed to start, its first job says why
            else:
                self._finish(worker)
        self._dispatch()

    def cancel(self, message_id: str) -> None:
        for worker in list(self._pool):
            if any(message.metadata.message_id == message_id for _, message in worker.jobs):
                self._replace(worker)
        super().cancel(message_id)

    def close(self) -> None:
        for worker in self._pool:
            self._ray.kill(worker.actor)

    def _start_worker(self) -> _Worker:
        actor = self._actor_class.remote(*self._actor_arguments)
        return _Worker(actor, actor.start.remote())

    def _dispatch(self) -> None:
        ready = [worker for worker in self._pool if not worker.starting]
        while ready and self.queued:
            worker = min(ready, key=lambda each: len(each.jobs))
            # The last few wait for a free worker, so that none has two while another idles.
            if len(worker.jobs) >= (_DEPTH if len(self.queued) > len(ready) else 1):
                return
            message = self.queued.pop(next(iter(self.queued)))
            loaded = {
                n: self._load_state(message, n, own) for n, own in list_nodes(message).items()
            }
            states = {node: state for node, state in loaded.items() if state}
            worker.jobs.append((worker.actor.run.remote(message, states), message))

    def _load_state(
        self, message: Message, node: int, assignment: Assignment | None
    ) -> RecordDict | None:
        """A worker has no disk of ours, so the site's state travels with the message."""
        kept = self._config_records.get(node)
        records = RecordDict({**kept}) if kept else None
        if not (assignment and (token := assignment.accepted)):
            return records
        context, experiment = node_context(node, records), Instruction.read(message).plan.experiment
        with suppress(InputError):  # the site finds it missing, and tells the server
            state = self._store_of(node).load(experiment, token)
            ContextStore(context).save(experiment, token, state, None)
        return context.state

    def _save_state(
        self, message: Message, node: int, assignment: Assignment | None, records: RecordDict | None
    ) -> None:
        self._config_records[node] = records_of(records, ConfigRecord) if records else {}
        if records and assignment and STATE_PREFIX + assignment.attempt in records:
            experiment = Instruction.read(message).plan.experiment
            state = ContextStore(node_context(node, records)).load(experiment, assignment.attempt)
            self._store_of(node).save(experiment, assignment.attempt, state, assignment.accepted)

    def _finish(self, worker: _Worker) -> None:
        future, message = worker.jobs[0]
        message_id = message.metadata.message_id
        try:
            reply, states = self._ray.get(future)
        except self._ray.exceptions.RayError as error:
            self._replace(worker)
            last_line = str(error).strip().rpartition("\n")[2]
            cause = f"{type(error).__name__}: {last_line}"
            self._failures[message_id] += 1
            if self._failures[message_id] < _ATTEMPTS:
                log.warning("A Ray worker failed, so its work runs again on another (%s)", cause)
                return
            del self.queued[message_id]
            reason = f"its Ray worker failed {_ATTEMPTS} times ({cause})"
            reply = Message(Error(SITE_FAILED, reason), reply_to=message)
        else:
            if (
                reply.has_error()
                and read_error(reply.error).code == "out-of-memory"
                and self._pool[1:]
            ):
                self._retire(worker)
                log.warning("Memory ran out, so the sites now share %d workers.", len(self._pool))
                return
            del worker.jobs[0]
            for node, assignment in list_nodes(message).items():
                self._save_state(message, node, assignment, states.get(node))
        self.replies[message_id] = reply

    def _replace(self, worker: _Worker) -> None:
        self._retire(worker)
        self._pool.append(self._start_worker())

    def _retire(self, worker: _Worker) -> None:
        """End a worker, and put its messages at the front of the queue."""
        self._ray.kill(worker.actor)
        self._pool = [each for each in self._pool if each is not worker]
        unanswered = {message.metadata.message_id: message for _, message in worker.jobs}
        self.queued = unanswered | self.queued


def _put_functions(ray: Any, functions: dict[str, Function]) -> Any:
    try:
        return ray.put(functions)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"model.name: Ray cannot send {listing(functions)} to its workers, because of an "
            f'object that it uses ({error.__cause__ or error}). Use engine="inline".'
        ) from error


def plan_ray_workers(device: str, sampled: int, is_local: bool) -> Workers:
    import ray

    free = ray.available_resources()
    cpus, gpus = int(free.get("CPU", 0)), int(free.get("GPU", 0))
    if is_local and not local_gpus(device):  # Ray counts a GPU whose driver is unusable
        gpus = 0
    if not cpus:
        log.warning("No CPU of the Ray cluster is free. Waiting for one.")
    plan = plan_workers(device, sampled, max(1, cpus), gpus)
    sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return replace(plan, threads=min([plan.threads, *filter(None, sizes)]))  # it may land on any
