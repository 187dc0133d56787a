"""What a label is. One folder holds each kind of outcome, and `Task` is their interface."""

from collections.abc import Sequence
from itertools import chain
from typing import Protocol

from nucfl.calibration.posthoc import POSTHOC_METHODS, posthoc_method
from nucfl.calibration.query import Query
from nucfl.config.outcomes import OutcomeKind
from nucfl.config.sections import Config
from nucfl.data.schema.outcome import Outcome
from nucfl.data.schema.schema import Schema
from nucfl.domain.tails import InputTails
from nucfl.evaluation.selection_loss import SelectionLoss
from nucfl.tasks.classification import Classification
from nucfl.tasks.classification.implied import classification_queries
from nucfl.tasks.findings import Findings
from nucfl.tasks.outputs import BinaryOutputs
from nucfl.tasks.outputs.queries import Cases, OutputLoss
from nucfl.tasks.survival import TimeToEvent
from nucfl.tasks.task import Task

__all__ = ["Task", "implied_queries", "known_queries", "task_of"]

_KINDS: dict[OutcomeKind, type[TimeToEvent | Findings]] = {
    "time": TimeToEvent,
    "findings": Findings,
}


class DescribesLabels(Protocol):
    """A schema, or a summary that recorded the labels of one."""

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def outcome(self) -> Outcome | None: ...


def task_of(schema: DescribesLabels) -> Task:
    """This is the only place that chooses among the tasks."""
    classes, is_grouped = tuple(schema.classes), isinstance(schema, Schema) and schema.is_grouped
    if schema.outcome is None:
        return Classification(classes, is_grouped)
    return _KINDS[schema.outcome.kind](classes, is_grouped, outcome=schema.outcome)


def known_queries() -> tuple[type[Query], ...]:
    """List the queries of every task, since a site joins a run before the schema is agreed."""
    of_calibrators = (posthoc_method(name).queries for name in POSTHOC_METHODS)
    of_penalties = (penalty.queries for penalty in Classification.penalties.values())
    of_tasks = [Classification.queries, BinaryOutputs.queries]
    of_tasks += [kind.queries for kind in _KINDS.values()]
    return tuple(chain(*of_tasks, *of_calibrators, *of_penalties, [InputTails]))


def implied_queries(config: Config) -> dict[type[Query], int]:
    """For each known query, the most answers that the study needs in any one round."""
    has_columns = not (config.data.image or config.data.text or config.model.backbone)
    times = dict.fromkeys(known_queries(), 0) | {InputTails: int(has_columns)}
    times |= classification_queries(config)
    if kind := config.data.outcome_kind:  # a site counts the answers about each risk apart
        times |= dict.fromkeys([*_KINDS[kind].queries, Cases], 1)
        times[OutputLoss], times[SelectionLoss] = times[SelectionLoss], 0
    return times
