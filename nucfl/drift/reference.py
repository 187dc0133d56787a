"""What a model's card holds of each input: the sites' summed profile, or one site's own rows."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from nucfl.calibration.metrics import Floats
from nucfl.data.dataset import Dataset
from nucfl.data.schema.features import Moments, measure
from nucfl.data.schema.floors import FEWEST_PUBLISHED, floor_moments
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import people_of, pool
from nucfl.drift.sample import FEWEST_COMPARED, Sample

# These keep a card and sites.json small. Wider rows keep no cells, and where the inputs of all
# sites together are too many, only the larger simulated sites get a reference of their own.
MOST_WITH_CELLS, MOST_FIGURES = 500, 5000
_LEAST_CELL, _LEAST_CATEGORY = 0.05, 0.005
_STEPS = 16  # of the grid on which a site's own cells end, between the quartiles
_WILD_RANGES = 3
_SCALE = np.arange(-1, 11)


class _Stored(BaseModel, frozen=True, allow_inf_nan=False):
    @model_serializer(mode="wrap")
    def _omit_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: value for k, value in serialize(self).items() if value not in (None, [], {})}


class InputFigures(_Stored, frozen=True):
    people: NonNegativeInt = 0  # who have a value
    hidden: float | None = None  # the most by which the floors may have moved a share
    categories: dict[str, float] = Field(default_factory=dict)  # their shares, but for rare ones
    # The ends of a number's cells, and each cell's share. The outermost hold the few beyond them.
    cuts: list[float] = Field(default_factory=list)
    shares: list[float] = Field(default_factory=list)
    is_scale: bool | None = None  # its values are small whole numbers
    # The federation's are in its schema.
    missing: float | None = None
    mean: float | None = None
    deviation: float | None = None

    @model_validator(mode="after")
    def _cells_have_ends(self) -> Self:
        is_paired = len(self.cuts) == len(self.shares) + bool(self.shares)
        if not is_paired or self.cuts != sorted(self.cuts):
            raise ValueError("each cell has two ends, in order")
        return self

    @property
    def ends(self) -> tuple[float, float] | None:
        """Of all its values but for a few zeros."""
        if not self.cuts:
            return None
        return self.cuts[self.cuts[0] == 0 and self.shares[0] < _LEAST_CELL], self.cuts[-1]

    @classmethod
    def of_categories(
        cls, names: Sequence[str], counts: Floats, floor: int, hidden: float = 0
    ) -> Self | None:
        """`hidden` people may be in any category, and are not in `counts`."""
        is_kept = counts >= max(floor, _LEAST_CATEGORY * counts.sum(), 1)
        if not (people := counts[is_kept].sum()):
            return None
        shares = (counts / people).round(3).tolist()
        kept = {names[k]: shares[k] for k in np.flatnonzero(is_kept).tolist()}
        return cls(categories=kept, **_count(people, hidden + counts.sum() - people, floor))

    @classmethod
    def of_cells(
        cls, ends: Floats, counts: Floats, floor: int, is_scale: bool, hidden: float = 0
    ) -> Self | None:
        """`ends` has a low and a high for each of `counts`, in order."""
        ends, counts = ends[counts > 0], counts[counts > 0]
        if (people := counts.sum()) < max(2 * floor, FEWEST_COMPARED):
            return None
        # No one person's value may decide an end.
        below, rank = counts.cumsum(), max(floor, 2)
        first, last = np.searchsorted(below, [rank, people - rank + 1]).tolist()
        cuts, totals, least = [ends[first, 0]], [0.0], max(floor, _LEAST_CELL * people)
        if cuts[0] == 0 and rank <= below[first] < least and not is_scale:
            # A few zeros, such as a pulse of 0, get a cell that shows where the others begin.
            totals.append(below[first])
            first = min(int(np.searchsorted(below, below[first] + rank)), last)
            cuts.append(ends[first, 0])
        for cell in range(first, last):
            if min(below[cell] - totals[-1], people - below[cell]) >= least:
                cuts.append(ends[cell + 1, 0])
                totals.append(below[cell])
        if not np.isfinite(cuts := [*cuts, ends[last, 1]]).all():
            return None
        shares = (np.diff([*totals, people]) / people).round(3).tolist()
        counted = _count(people, hidden, floor)
        return cls(cuts=cuts, shares=shares, is_scale=is_scale or None, **counted)


def _count(people: float, hidden: float, floor: int) -> dict[str, Any]:
    """Both are in whole floors, so that neither shows a few people, nor whether there are any."""
    hidden = (hidden // floor + 1) * floor if floor > 1 else hidden
    share = round(hidden / (people + hidden), 3)
    return {"people": int(people // floor * floor), "hidden": share or None}


class InputReference(_Stored, frozen=True):
    """Without one, as in a private or a released model, only the schema's moments are known."""

    inputs: dict[str, InputFigures] = Field(default_factory=dict)
    is_own: bool = False  # it is of one site's rows, and not of the federation's mix
    people: NonNegativeInt | None = None
    hidden_gaps: float = 0.0  # the most by which the floors may have moved a share of gaps
    # The columns that some site had mostly empty, so the model has learnt to do without them.
    sparse: list[str] = Field(default_factory=list)


def describe_site(
    parts: Sequence[Dataset], schema: Schema, is_published: bool
) -> InputReference | None:
    """A member's own reference. `parts` are its splits."""
    share = max(map(len, parts)) / max(schema.rows, 1)
    if schema.backbone or (is_published and len(schema.moments) > MOST_FIGURES * share):
        return None
    rows = pool(parts) if schema.columns else max(parts, key=len)
    places = Sample.choose(people_of(rows), schema)
    sample = Sample.of(rows.take(places).conform(schema), schema)
    return describe_sample(sample, schema, FEWEST_PUBLISHED if is_published else 1)


def describe_sample(sample: Sample, schema: Schema, floor: int = 1) -> InputReference | None:
    x = sample.x
    if schema.backbone or len(x) < max(2 * floor, FEWEST_COMPARED):
        return None
    inputs, moments = {}, _measure(x, floor)
    for place, (name, values) in enumerate(zip(schema.input_names, x.T, strict=True)):
        values, own = values[~np.isnan(values)], moments[place]
        known: dict[str, float] = {}
        if schema.columns and (column := schema.columns[place]).kind != "number":
            counts = (values[:, None] == column.codes).sum(0)
            figures = InputFigures.of_categories(column.categories, counts, floor)
        else:
            has_cells = len(moments) <= MOST_WITH_CELLS
            figures = _of_numbers(values, floor) if has_cells else None
            if own.count >= max(floor, 2):
                known = {"mean": own.mean, "deviation": own.deviation * own.varies}
        # Gaps are counted in whole floors, as are those who have a value.
        people = len(values) // floor * floor
        known["missing"] = (len(x) - len(values)) // floor * floor / len(x) if people else 1
        rounded = {key: float(f"{value:.6g}") for key, value in known.items()}
        inputs[name] = (figures or InputFigures(people=people)).model_copy(update=rounded)
    people, hidden = len(x) // floor * floor, round((floor - 1) / len(x), 3)
    return InputReference(inputs=inputs, is_own=True, people=people, hidden_gaps=hidden)


def _measure(x: Floats, floor: int) -> list[Moments]:
    """A wild value would otherwise be the deviation, and would show in it."""
    ordered, rank = np.sort(x, axis=0), max(floor, 2)
    columns, present = np.arange(x.shape[1]), (~np.isnan(x)).sum(0)
    low, high = ordered[rank - 1], ordered[(present - rank).clip(0), columns]
    reach = np.where(high > low, _WILD_RANGES * (high - low), np.inf)
    x = x.clip(np.fmax(low - reach, -np.inf), np.fmin(high + reach, np.inf))
    return floor_moments(x, measure(x), np.arange(len(x)), floor) if floor > 1 else measure(x)


def _of_numbers(values: Floats, floor: int) -> InputFigures | None:
    if len(values) < 2 * floor:
        return None
    is_scale = bool(np.isin(np.sort(values)[floor - 1 : len(values) - floor + 1], _SCALE).all())
    step, start = 1.0, -0.5
    if not is_scale:
        spread = np.ptp(np.quantile(values, [0.25, 0.75])) or np.abs(values).mean()
        step, start = 2.0 ** round(math.log2(spread / _STEPS)), 0
    cells, counts = np.unique_counts(np.floor((values - start) / step))
    ends = start + step * (cells[:, None] + [0, 1])
    return InputFigures.of_cells(ends, counts.astype(np.float64), floor, is_scale)
