"""What a model expects of each input, from its reference as far as that goes, and its schema."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from nucfl.calibration.metrics import Floats, Mask
from nucfl.data.schema.features import Column
from nucfl.data.schema.floors import gap_unit
from nucfl.data.schema.schema import Schema
from nucfl.drift.reference import InputFigures, InputReference

# The range of honest values: so many deviations from the mean, and this factor beyond the cells.
# Without cells nothing is known of the tails, so it takes more deviations.
_DEVIATIONS, _BLIND_DEVIATIONS, _STRETCH = 3, 5, 1.25
# A file is often of one age group, however few of them training had. Children are another matter.
_AGE, _YOUNGEST_ADULT, _OLDEST = re.compile(r"(?<![a-z])(age|alter|edad)(?![a-z])"), 14, 120
_SIGNED_VALUES = 3
_ROWS_A_PERSON = 10  # assumed where the rows come in groups, and no profile counted the people


@dataclass(frozen=True, eq=False)
class Expected:
    name: str
    place: int
    column: Column | None  # if it holds categories
    rows: float  # the people behind `missing`
    people: float  # those behind `mean` and `deviation`
    missing: float | None = None
    hidden_gaps: float = 0.0
    mean: float | None = None
    deviation: float = 0.0
    figures: InputFigures = field(default_factory=InputFigures)
    bounds: tuple[float, float] | None = None
    flag: int | None = None  # the lower of its two values
    is_used: bool = True  # by the model
    federation: "Expected | None" = None  # where this is a site's own
    is_signed: bool = False

    def allow_signs(self, values: Floats) -> "Expected":
        """Moments cannot tell a long tail above 0 from a spread across it, but new values can.
        A missing code is one negative value, and a signed measurement has many."""
        may_be_signed = not self.figures.cuts and (self.mean or 0) < 2 * self.deviation
        is_signed = may_be_signed and len(np.unique(values[values < 0])) >= _SIGNED_VALUES
        return replace(self, is_signed=True) if is_signed else self

    @property
    def categories(self) -> Mapping[str, float]:
        return self.figures.categories

    @property
    def scale(self) -> tuple[int, int] | None:
        """Its lowest and highest value, if it holds small whole numbers."""
        if self.federation and (known := self.federation.scale):
            return known
        if self.flag is not None:
            return self.flag, self.flag + 1
        cuts = self.figures.cuts
        return (math.ceil(cuts[0]), math.floor(cuts[-1])) if self.figures.is_scale else None

    @property
    def is_dense(self) -> bool:
        """Whether it is a measurement that is never near 0, as an age or a height is."""
        return not self.scale and (self.mean or 0) > 2 * self.deviation > 0

    @cached_property
    def range(self) -> tuple[float, float]:
        """It takes in any part of the population, such as its youngest or its sickest."""
        if self.flag is not None:
            return self.flag, self.flag + 1
        cuts, ends = self.figures.ends, list(self.federation.range if self.federation else ())
        if self.mean is not None and self.deviation:
            mean, reach = self.mean, self.deviation * (_DEVIATIONS if cuts else _BLIND_DEVIATIONS)
            low, high = mean - reach, mean + reach
            if (cuts[0] > 0) if cuts else self._is_positive:
                centre, spread = self._lognormal
                low = max(low, min(mean / 8, math.exp(centre - 3.5 * spread)))
            if not cuts and self._is_positive:  # the typical value of a long tail
                high = max(high, 4 * self.deviation**2 / mean)
            ends += [low, high]
            if _AGE.search(self.name) and 0 < mean < _OLDEST:
                ends += [_YOUNGEST_ADULT * self.is_dense, _OLDEST]
        for end in cuts or self.bounds or ():
            ends += [end / _STRETCH, end * _STRETCH]
        return (min(ends), max(ends)) if ends else (-math.inf, math.inf)

    def is_outside(self, values: Floats) -> Mask:
        low, high = self.range
        # Moments cannot show whether a positive measurement is sometimes 0, as a dose is.
        cuts, known = self.figures.cuts, self.federation or self
        may_be_0 = abs(known.mean or 0) < (_DEVIATIONS + 1) * known.deviation
        may_be_0 = cuts[0] == 0 if cuts else may_be_0 and self.flag is None
        return np.asarray(((values < low) | (values > high)) & ~((values == 0) & may_be_0))

    def rank(self, values: Floats) -> float:
        """The chance that one of these values exceeds one of the reference's."""
        if cuts := self.figures.cuts:
            shares = np.array([0, *self.figures.shares, 0])
            ranks = shares.cumsum() - shares / 2
            return float(ranks[np.searchsorted(cuts, values, side="right")].mean().clip(0, 1))
        if self.mean is None or not self.deviation:
            return 0.5
        if self._is_positive and (values > 0).all():
            centre, spread = self._lognormal
            return float(ndtr((np.log(values) - centre) / spread).mean())
        return float(ndtr((values - self.mean) / self.deviation).mean())

    @property
    def _is_positive(self) -> bool:
        """As far as moments show it. A mean under a third of the deviation may be a centre."""
        return not self.is_signed and 3 * (self.mean or 0) > self.deviation > 0

    @property
    def _lognormal(self) -> tuple[float, float]:
        assert self.mean
        variance = math.log1p((self.deviation / self.mean) ** 2)
        return math.log(abs(self.mean)) - variance / 2, math.sqrt(variance)


def list_expected(schema: Schema, reference: InputReference | None) -> Sequence[Expected]:
    """A backbone's features have no units, and columns that training found empty are not read."""
    if schema.backbone:
        return []
    reference, unused, listed = reference or InputReference(), set(schema.unused_features), []
    for place, name in enumerate(schema.input_names):
        if schema.columns and schema.columns[place].kind == "empty":
            continue
        figures = reference.inputs.get(name, InputFigures())
        own = replace(_from_schema(schema, place, name), is_used=place not in unused)
        if reference.is_own:
            own = replace(
                own,
                rows=reference.people or 0,
                people=figures.people,
                missing=figures.missing,
                hidden_gaps=reference.hidden_gaps,
                mean=figures.mean,
                deviation=figures.deviation or 0.0,
                federation=own,
            )
        elif schema.is_grouped and reference.people:
            rows = reference.people
            own = replace(own, rows=rows, people=rows * (1 - (own.missing or 0)))
        if not reference.is_own:
            own = replace(own, hidden_gaps=own.hidden_gaps + reference.hidden_gaps)
        listed.append(replace(own, figures=figures))
    return listed


def _from_schema(schema: Schema, place: int, name: str) -> Expected:
    moments, rows = schema.moments[place], max(schema.rows, 1)
    column = schema.columns[place] if schema.columns and schema.columns[place].categories else None
    # The schemas of the first release did not count their categories' values.
    present = min(1, (moments.count + moments.withheld) / rows) or None
    people = rows / (_ROWS_A_PERSON if schema.is_grouped else 1)
    known = Expected(name, place, column, people, people * (present or 1))
    known = replace(known, bounds=schema.bounds.get(name))
    if is_noised := schema.declared and not schema.min_rows:  # as a private run's schema is
        low, high = known.bounds or ((0, 255) if schema.pixel_range == "0 to 255" else (0, 0))
        # Its variance is held above twice the noise, and is that of the bounds where noise is all.
        noise = 2 * moments.deviation**2 / (high - low) ** 2 if high > low else math.inf
        if column or name in schema.codes or noise > 0.16:
            return known
        people = min(known.people, ((high - low) / moments.deviation) ** 2)
        known = replace(known, people=people, hidden_gaps=3 * noise)
    if present:
        is_rounded = schema.min_rows > 1 and present < 1
        hidden = known.hidden_gaps + is_rounded * gap_unit(rows) / rows
        known = replace(known, missing=1 - present, hidden_gaps=hidden)
    if column or not moments.count:
        return known
    flag = None if is_noised or schema.is_image else moments.lower_code
    return replace(
        known, mean=moments.mean, deviation=moments.deviation * moments.varies, flag=flag
    )
