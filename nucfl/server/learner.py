"""A learner turns the sites' sums into a model. Here are its interface and the loop around it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from nucfl.config.sections import Config
from nucfl.core import Request
from nucfl.evaluation.evaluator import Metrics
from nucfl.protocol.records import from_record
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.events import Listener, RoundEvaluated, RoundFinished
from nucfl.runs.records import RoundMetrics, RoundRecord, Summary
from nucfl.server.model import ServerModel
from nucfl.server.publishing import publish_round
from nucfl.server.run import Run
from nucfl.server.screening import admit_latecomers

State = TypeVar("State", bound=BaseModel)
Measure = Callable[..., Metrics]  # `Task.measure`, for the finished model


@dataclass(frozen=True)
class Step(Generic[State]):
    state: State
    # None if the step finished no round. The loop adds the time and the bytes.
    record: RoundRecord | None = None
    earlier_metrics: RoundMetrics | None = None  # of the round before, if they came with this one


class Learner(ABC, Generic[State]):
    """It keeps nothing between steps. Its state is a value, which the loop puts in the checkpoint.

    A state's arrays go in fields of type `Arrays` that have `exclude=True`.
    """

    name: ClassVar[str]  # of its entry in the checkpoint
    requests: ClassVar[tuple[type[Request], ...]]  # those that it makes in every run

    def __init__(self, config: Config) -> None:
        self.config = config

    def prepare(self, state: ServerState) -> None:
        """Settle what it knows of the model before the sites describe their data."""

    def initialise(self, model: ServerModel) -> None:
        """Replace a new model's random weights, before its first checkpoint."""

    @abstractmethod
    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        """Refuse a model that it cannot train. Return the optional requests that it cannot do
        without, under the name of the setting that needs them."""

    @abstractmethod
    def init(self) -> State:
        """The state before its first round."""

    @abstractmethod
    def is_finished(self, run: Run, state: State) -> bool: ...

    @abstractmethod
    def step(self, run: Run, state: State, number: int) -> Step[State]:
        """Ask the sites, and leave round `number`'s model in `run.model`."""

    @abstractmethod
    def export(self, run: Run, state: State) -> dict[str, Any]:
        """Leave the finished model in `run.model`, and return its fields of the summary."""

    def review(self, run: Run, summary: Summary, measure: Measure) -> None:
        """Add to the summary, once the finished model has been evaluated."""


def learn(learners: Sequence[Learner[Any]], run: Run, emit: Listener) -> dict[str, Any]:
    """Run each learner in turn, from the checkpoint, and return their fields of the summary."""
    *earlier, last = learners
    # A resume may extend the last learner. Those before it would undo its work if they ran again.
    for learner in earlier:
        if learner.name not in run.state.exported:
            run.state.exported[learner.name] = _run_to_end(learner, run, emit)
            run.state.model = from_record(run.model.record)
            run.save()
    fields = {key: value for own in run.state.exported.values() for key, value in own.items()}
    return fields | _run_to_end(last, run, emit)


def _run_to_end(learner: Learner[State], run: Run, emit: Listener) -> dict[str, Any]:
    shared, aggregator = run.state, run.federation.aggregator
    transport, state = aggregator.transport, shared.restore(learner.name, learner.init())
    saved_sites: set[str] = set()
    while not learner.is_finished(run, state):
        started, sent, received = time.monotonic(), transport.bytes_sent, transport.bytes_received
        number = shared.round + 1
        this = replace(run, federation=replace(run.federation, round=number, needs_quorum=False))
        admit_latecomers(this.federation, run.screening)
        # A resume may finish this round from sums that an aggregator has stored, so it must find
        # the same sites and the same state that the round began with.
        if saved_sites != shared.sites.keys():
            run.save()
            saved_sites = set(shared.sites)
        step = learner.step(this, state, number)
        shared.store(learner.name, state := step.state)
        shared.model = from_record(run.model.record)
        if step.record is None:
            run.save()
            continue
        shared.round = number
        traffic = {
            "seconds": time.monotonic() - started,
            "bytes_sent": transport.bytes_sent - sent,
            "bytes_received": transport.bytes_received - received,
        }
        record = publish_round(step.record, run.federation.floor).model_copy(update=traffic)
        before = shared.latest_records[-1:]
        if step.earlier_metrics:
            before = [before[0].model_copy(update={"metrics": step.earlier_metrics})]
        shared.latest_records = [*before, record]
        run.save()
        aggregator.end_round(shared.experiment, number)
        seconds = time.monotonic() - started  # with the time that saving took
        shared.latest_records[-1] = record.model_copy(update={"seconds": seconds})
        if step.earlier_metrics:
            emit(RoundEvaluated(number - 1, step.earlier_metrics))
        emit(RoundFinished(shared.latest_records[-1], run.task.is_risk(run.config)))
    return learner.export(run, state)
