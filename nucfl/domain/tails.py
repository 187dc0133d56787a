"""What a site sends of its inputs: how many people lie beyond each step, or have no value."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, Split, are_counts
from nucfl.data.dataset import Dataset, NewDataset
from nucfl.data.dictionary.unnamed import name_unknown
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema
from nucfl.domain.moments import is_flag

MOST_INPUTS = 300
# Steps away from the mean, in deviations, and toward 0, in means. They grow with the distance.
_DEVIATIONS = np.sinh(np.linspace(-6, 6, 81))
NEAR_ZERO = 1 / 256
_FRACTIONS = np.append(np.geomspace(NEAR_ZERO, 1, 16, endpoint=False), 0)
CELLS = len(_DEVIATIONS) + len(_FRACTIONS) + 1


def find_edges(moments: Moments) -> Floats:
    """The edges of an input's cells. One whose mean is negative is counted with its sign turned."""
    mean = abs(moments.mean)
    return np.sort(np.append(mean + moments.deviation * _DEVIATIONS, mean * _FRACTIONS))


def has_tails(schema: Schema) -> bool:
    """Whether the rows are a modest number of inputs, each with a meaning of its own."""
    return not (schema.is_image or schema.backbone) and len(schema.moments) <= MOST_INPUTS


def list_measurements(schema: Schema) -> list[int]:
    """The places of the numbers whose range is not declared, and which are no flags or codes."""
    names, settled = schema.input_names, {*schema.bounds, *schema.codes}
    numbers = (i for i in schema.numeric_features if names[i] not in settled)
    return [i for i in numbers if schema.moments[i].varies and not is_flag(schema.moments[i])]


@dataclass(frozen=True)
class Observed:
    """Rows in a schema's layout. Images and a backbone's rows count as none."""

    schema: Schema
    raw: NDArray[Any]
    unknown: Mapping[str, NDArray[np.object_]]  # as in NewDataset
    people: Labels | None

    @classmethod
    def of(cls, rows: Dataset, schema: Schema) -> Self:
        """`rows` are a site's, in its own layout."""
        if schema.is_image or schema.backbone:
            return cls(schema, np.zeros((0, len(schema.moments))), {}, None)
        unknown = name_unknown(np.asarray(rows.x), rows.columns, schema) if rows.columns else {}
        return cls(schema, np.asarray(rows.conform(schema).x), unknown, rows.people)

    @classmethod
    def of_new(cls, rows: NewDataset, schema: Schema) -> Self:
        if schema.is_image or schema.backbone:
            return cls.of(rows, schema)
        return cls(schema, np.asarray(rows.x), rows.unknown, rows.people)

    def count_gaps(self, floor: int) -> Arrays:
        """People, in whole blocks of `floor`. `filled` is the lower tail of their rows' values."""
        lacking, unnamed = np.zeros((2, self.raw.shape[1]))
        names, blank = self.schema.input_names, np.isnan(self.raw)
        for place in np.flatnonzero(blank.any(0)):
            if (unknown := self.unknown.get(names[place])) is not None:
                blank[:, place] &= unknown == ""
                unnamed[place] = self._count(unknown != "")
            lacking[place] = self._count(blank[:, place])
        filled = self._by_person(np.fmin, (~blank).sum(1))
        counts = {"lacking": lacking, "unnamed": unnamed, "people": np.array(float(len(filled)))}
        counts = {name: np.asarray(own // floor * floor) for name, own in counts.items()}
        return counts | {"filled": _count_lower_half(filled, len(names) + 1, floor)}

    def count_tails(self, floor: int) -> Floats:
        """By input: the cells of the lower half of the people, and from the top, of the upper."""
        tails = np.zeros((self.raw.shape[1], 2, CELLS))
        for place in list_measurements(self.schema):
            moments = self.schema.moments[place]
            values = self.raw[:, place].astype(np.float64) * (-1 if moments.mean < 0 else 1)
            for side, extreme in enumerate((np.fmin, np.fmax)):
                own = self._by_person(extreme, values)
                cells = np.searchsorted(find_edges(moments), own[~np.isnan(own)], side="right")
                tails[place, side] = _count_lower_half(
                    CELLS - 1 - cells if side else cells, CELLS, floor
                )
        return tails

    def _by_person(self, extreme: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """A person counts by their furthest row."""
        if self.people is None or not len(values):
            return values
        order, starts = self._runs
        return extreme.reduceat(values[order], starts)

    @cached_property
    def _runs(self) -> tuple[Labels, Labels]:
        """An order of the rows that keeps each person's together, and where each person begins."""
        assert self.people is not None
        order = np.argsort(self.people, kind="stable")
        return order, np.unique(self.people[order], return_index=True)[1]

    def _count(self, rows: Mask) -> int:
        return int(rows.sum()) if self.people is None else len(np.unique(self.people[rows]))


def _count_lower_half(cells: Labels, size: int, floor: int) -> Floats:
    """Each block of `floor` people counts in the cell of its innermost member.

    So a count says only that so many lie at least that far out.
    """
    beyond = np.bincount(cells, minlength=size).cumsum()
    blocks = np.minimum(beyond, (len(cells) + 1) // 2) // floor
    return np.asarray(np.diff(blocks, prepend=0) * floor, np.float64)


@runtime_checkable
class _Observable(Protocol):
    def observe(self) -> Observed: ...


class InputTails(Query):
    """It reads neither labels nor logits."""

    name = "tails"
    wording = (
        "each input's tails: how many people lie beyond each of some coarse steps, lack it or have "
        "a category that no site named, and how many have few inputs"
    )
    split: ClassVar[Split] = "train"
    reads = "every"
    floored = "cells"
    blurred = None

    inputs: int = Field(ge=1, le=MOST_INPUTS)

    def compute(self, predictions: Predictions) -> Arrays:
        if not isinstance(predictions, _Observable):
            raise TypeError("stored predictions hold no inputs")
        rows, floor = predictions.observe(), predictions.floor
        counts = {"tails": rows.count_tails(floor), **rows.count_gaps(floor)}
        return counts | {"rows": np.array(float(len(predictions.labels)))}

    def shapes(self, classes: int) -> Shapes:
        by_input = dict.fromkeys(("lacking", "unnamed"), (self.inputs,))
        tails = {"tails": (self.inputs, 2, CELLS), "filled": (self.inputs + 1,)}
        return {**tails, **by_input, "people": (), "rows": ()}

    def count_people(self, total: Arrays) -> None:
        """Each figure that is made of it keeps the floor by itself, or is not made."""

    def is_possible(self, answer: Arrays) -> bool:
        return all(map(are_counts, answer.values()))
