"""A model's yes-or-no outputs, shown as a classifier of two classes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import Predictions
from nucfl.tasks.inputs import InputRows, table_of


def as_two_classes(log_odds: Floats) -> Floats:
    return np.column_stack([np.zeros_like(log_odds), log_odds])


class View:
    """The `rows` of `source`, each with a yes or a no. `log_odds` is given its logits.

    A row that `repeats` makes a group with its copies, so that floors count it as one person and
    intervals allow for its weight. `first_id` keeps the groups of two splits apart.
    """

    def __init__(
        self,
        source: Predictions,
        log_odds: Callable[[Floats], Floats],
        rows: Labels,
        labels: Labels,
        *,
        columns: Labels | None = None,
        repeats: bool = False,
        first_id: int = 0,
    ) -> None:
        self.source, self.rows, self.labels, self.floor = source, rows, labels, source.floor
        self._log_odds, self._cells = log_odds, rows if columns is None else (rows, columns)
        own = first_id + rows if repeats else None
        self.groups = own if source.groups is None else source.groups[rows]
        self.people = own if source.people is None else source.people[rows]
        self.side_columns = {name: values[rows] for name, values in source.side_columns.items()}
        self.outcomes = None if source.outcomes is None else source.outcomes[rows]

    @cached_property
    def logits(self) -> Floats:
        return self._pick(self.source.logits) if len(self.rows) else np.zeros((0, 2))

    @cached_property
    def regression_logits(self) -> Floats | None:
        alone = self.source.regression_logits if len(self.rows) else None
        return None if alone is None else self._pick(alone)

    def table(self) -> InputRows | None:
        """All the source's rows, since explaining a risk takes no outcome."""
        rows = table_of(self.source)
        return rows and of_one_risk(rows, self._log_odds)

    def features(self) -> Floats:
        raise ValueError("one of several outputs has no features of its own")

    def inputs(self) -> Iterator[Floats]:
        raise ValueError("one of several outputs has no inputs of its own")

    def _pick(self, logits: Floats) -> Floats:
        return as_two_classes(self._log_odds(logits)[self._cells])


def of_one_risk(rows: InputRows, log_odds: Callable[[Floats], Floats]) -> InputRows:
    return replace(rows, predict=lambda raw: as_two_classes(log_odds(rows.predict(raw))))
