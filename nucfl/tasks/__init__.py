"""What a label is. One folder holds each kind of outcome, and `Task` is their interface."""

from collections.abc import Sequence
from itertools import chain
from typing import Protocol

from nucfl.calibration.posthoc import POSTHOC_METHODS, posthoc_method
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema
from nucfl.domain.tails import InputTails
from nucfl.tasks.classification import Classification
from nucfl.tasks.classification.implied import classification_queries
from nucfl.tasks.task import Task

__all__ = ["Task", "implied_queries", "known_queries", "task_of"]


class DescribesLabels(Protocol):
    """A schema, or a summary that recorded the labels of one."""

    @property
    def classes(self) -> Sequence[str]: ...


def task_of(schema: DescribesLabels) -> Task:
    """This is the only place that chooses among the tasks."""
    return Classification(tuple(schema.classes), isinstance(schema, Schema) and schema.is_grouped)


def known_queries() -> tuple[type[Query], ...]:
    """List the queries of every task, since a site joins a run before the schema is agreed."""
    of_calibrators = (posthoc_method(name).queries for name in POSTHOC_METHODS)
    of_penalties = (penalty.queries for penalty in Classification.penalties.values())
    return tuple(chain(Classification.queries, *of_calibrators, *of_penalties, [InputTails]))


def implied_queries(config: Config) -> dict[type[Query], int]:
    """For each known query, the most answers that the study needs in any one round."""
    has_columns = not (config.data.image or config.data.text or config.model.backbone)
    return (
        dict.fromkeys(known_queries(), 0)
        | {InputTails: int(has_columns)}
        | classification_queries(config)
    )
