"""What a label is. One folder holds each kind of outcome, and `Task` is their interface."""

from collections.abc import Sequence
from typing import Protocol

from nucfl.calibration.query import Query
from nucfl.tasks.classification import Classification
from nucfl.tasks.task import Task

__all__ = ["Task", "known_queries", "task_of"]


class DescribesLabels(Protocol):
    """A schema, or a summary that recorded the labels of one."""

    @property
    def classes(self) -> Sequence[str]: ...


def task_of(schema: DescribesLabels) -> Task:
    """This is the only place that chooses among the tasks."""
    return Classification(tuple(schema.classes))


def known_queries() -> tuple[type[Query], ...]:
    """Those of every task, since a site is admitted to a run before the schema is agreed."""
    return Classification.queries()
