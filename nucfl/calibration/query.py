"""A statistic of the model's predictions, and a pool of rows in memory that can answer one.

NumPy is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import NonNegativeInt, SerializerFunctionWrapHandler, model_serializer

from nucfl.core import Arrays, Federation, Floored, Request, Split

if TYPE_CHECKING:
    from nucfl.calibration.metrics import Floats, Labels, Mask


Reading = Literal["known", "every", "outcomes"]


class Predictions(Protocol):
    """The model's outputs on one split of a site's rows."""

    @property
    def labels(self) -> Labels: ...

    @property
    def outcomes(self) -> Floats | None:
        """Each row's time and event, or its findings, where a class is not the whole outcome."""

    @property
    def logits(self) -> Floats: ...

    @property
    def regression_logits(self) -> Floats | None:
        """Those of the regression alone, if the model is one or begins with one."""

    @property
    def groups(self) -> Labels | None:
        """Each row's id under data.group."""

    @property
    def people(self) -> Labels | None:
        """Whose each row is, for the floor. None if each row is another person's."""

    @property
    def side_columns(self) -> Mapping[str, Any]:
        """Each row's value, as text, in the columns of evaluation.subgroups."""

    @property
    def floor(self) -> int:
        """The fewest people in any cell that is made of these rows. See calibration/blocks.py."""

    def features(self) -> Floats:
        """The inputs of the model's last layer."""

    def inputs(self) -> Iterator[Floats]:
        """The model's own inputs, some rows at a time."""


class Query(Request):
    """A request that brings its own site's half, `compute`."""

    split: ClassVar[Split] = "calibration"
    floored: ClassVar[Floored | None] = None
    # Under a floor it is given blurred logits: "fully" if it is asked about model after model.
    blurred: ClassVar[Literal["fully", "lightly"] | None] = "lightly"

    # It reads the rows whose outcome is "known", or "every" row, or the "outcomes" with no model.
    reads: ClassVar[Reading] = "known"

    # A model of a time or of findings has risks, each of which `Task.view` shows as two classes.
    output: NonNegativeInt | None = None

    @model_serializer(mode="wrap")
    def _omit_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Privacy ledgers hold hashes of queries that lack this field."""
        return {k: v for k, v in serialize(self).items() if k != "output" or v is not None}

    def compute(self, predictions: Predictions) -> Arrays:
        raise NotImplementedError

    def count_people(self, total: Arrays) -> float | None:
        """Rows stand in for people where an answer counts only those."""
        counted = total.get("people", total.get("rows"))
        return None if counted is None or self.floored == "waived" else float(counted.sum())

    def check_parameters(self, classes: int, inputs: int) -> None:
        """A calibrator of the wrong shape could mix rows, or fail on some rows and not others."""
        from nucfl.calibration.calibrator import Calibrator

        for _, value in self:
            if isinstance(value, Calibrator):
                value.check(classes)


@dataclass(frozen=True)
class StoredPredictions:
    logits: Floats
    labels: Labels
    groups: Labels | None = None
    side_columns: Mapping[str, Any] = field(default_factory=dict)
    floor: int = 1
    regression_logits: Floats | None = None
    outcomes: Floats | None = None

    @property
    def people(self) -> Labels | None:
        return self.groups

    def features(self) -> Floats:
        raise ValueError("stored predictions hold no features")

    def inputs(self) -> Iterator[Floats]:
        raise ValueError("stored predictions hold no inputs")


class BlurredPredictions:
    """The same rows with other logits. `blur` is given each part of the model's, and its name."""

    def __init__(self, exact: Predictions, blur: Callable[[Floats, str], Floats]) -> None:
        self.labels, self.groups, self.people = exact.labels, exact.groups, exact.people
        self.side_columns, self.floor = exact.side_columns, exact.floor
        self.features, self.inputs, self.outcomes = exact.features, exact.inputs, exact.outcomes
        # What a network adds gets noise of its own size, so that a small gain can still be seen.
        if (alone := exact.regression_logits) is None:
            self.regression_logits, self.logits = None, blur(exact.logits, "model")
        else:
            self.regression_logits = blur(alone, "regression")
            self.logits = self.regression_logits + blur(exact.logits - alone, "network")


def take_rows(rows: Predictions, places: Labels | Mask) -> StoredPredictions:
    groups = None if rows.groups is None else rows.groups[places]
    columns = {name: values[places] for name, values in rows.side_columns.items()}
    alone = None if rows.regression_logits is None else rows.regression_logits[places]
    logits, labels = rows.logits[places], rows.labels[places]
    outcomes = None if rows.outcomes is None else rows.outcomes[places]
    return StoredPredictions(logits, labels, groups, columns, 1, alone, outcomes)


class Pool(Federation):
    """A federation of one, so that rows in memory are fitted and measured by the same code."""

    def __init__(
        self,
        predict: Callable[[Split], Predictions],
        classes: int,
        note: Callable[[str], object],
        name: str = "pool",
    ) -> None:
        self.predict, self.classes, self.name, self._note = predict, classes, name, note

    @classmethod
    def of(cls, logits: Floats, labels: Labels, note: Callable[[str], object]) -> Pool:
        """Rows that serve as every split, for a caller that asks about one split only."""
        return cls(lambda _: StoredPredictions(logits, labels), logits.shape[1], note)

    def each(self, request: Request) -> Iterator[tuple[str, Arrays]]:
        assert isinstance(request, Query)
        if len((predictions := self.predict(request.split)).labels):
            yield self.name, request.compute(predictions)

    def note(self, sentence: str) -> None:
        self._note(sentence)
