"""A column's importance: the mean size of its share of the risk, over a sample of training rows."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, Split, UnansweredError, are_counts
from nucfl.data.schema.floors import common_values, hide_rare_values
from nucfl.data.schema.schema import Schema
from nucfl.runs.records import Importance
from nucfl.runtime.seeds import derive_rng
from nucfl.tasks.classification.explanation.shares import Walks, choose_outcome
from nucfl.tasks.inputs import Baseline, InputRows, choose_baseline, table_of

if TYPE_CHECKING:
    from nucfl.runs.model import Card

# A walk runs the model once for each column, so its cost grows as their number squared.
_MOST_COLUMNS = 300
# The people who are sampled in all. Under a floor a site takes more, or little would be common.
_SAMPLE, _LEAST_SAMPLE_PER_FLOOR = 2000, 60
_LEAST_SAMPLE = 20
_MANTISSA_STEPS = 32


def _sample(rows: InputRows, size: int) -> tuple[InputRows, int]:
    """One row each of at most `size` people, and their number before any blanked row is dropped."""
    places = derive_rng(0, "importance").permutation(len(rows.raw))
    if rows.people is not None:
        places = places[np.sort(np.unique(rows.people[places], return_index=True)[1])]
    places = places[:size]
    kept = places if rows.blanked is None else places[~rows.blanked[places]]
    return replace(rows, raw=rows.raw[kept], people=None, blanked=None), len(places)


def _hide_rare(rows: InputRows, fewest: int) -> InputRows:
    """The sample without any category, odd value or blank that under `fewest` people have."""
    raw, people = rows.raw.copy(), np.arange(len(rows.raw))
    for values, column in zip(raw.T, rows.schema.columns, strict=True):
        if column.categories:  # where every category is rare, even the commonest must not show
            values[~np.isin(values, common_values(values, people, fewest))] = np.nan
    return replace(rows, raw=hide_rare_values(raw, rows.schema, people, fewest, fewest))


def _measure_sizes(
    rows: InputRows, calibrator: Calibrator, baseline: Baseline, outcome: int | None
) -> Floats:
    """One walk for each row is enough for a mean, if each has an order of its own."""
    walks = Walks(rows, calibrator, baseline, outcome)
    orders = derive_rng(0, "orders").random(rows.raw.shape).argsort(1)
    return np.concatenate([np.abs(walks.walk(own, orders[own])) for own in walks.batches()])


def _read_table(predictions: Predictions) -> InputRows:
    if (rows := table_of(predictions)) is None or len(rows.schema.columns) > _MOST_COLUMNS:
        raise ValueError(f"importance is only for a table of up to {_MOST_COLUMNS} columns")
    return rows


class CommonestCategories(Query):
    """Each site votes with its number of rows, so no count of a category leaves."""

    name = "commonest"
    wording = "the commonest category in each of a table's columns"
    split: ClassVar[Split] = "train"
    floored = "whole"
    blurred = None  # it reads the table, and not its logits

    categories: NonNegativeInt  # of all columns together

    def compute(self, predictions: Predictions) -> Arrays:
        rows, votes = _read_table(predictions), []
        sample, _ = _sample(rows, len(rows.raw))
        for values, column in zip(sample.raw.T, rows.schema.columns, strict=True):
            if column.categories:
                counts = np.array([(values == code).sum() for code in column.codes])
                is_commonest = np.arange(len(counts)) == counts.argmax()
                votes.append(is_commonest & (counts >= predictions.floor))
        return {"votes": np.concatenate(votes) * float(len(rows.raw))}

    def shapes(self, classes: int) -> Shapes:
        return {"votes": (self.categories,)}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["votes"])


class MeanShares(Query):
    """It reads no labels. Under a floor, no column's mean rests on what a few people hold.

    A value counts only if twice the floor's people hold one. The floor's largest shares then count
    as the least of them, so that no outlier stands out, and the mean is rounded.
    """

    name = "importance"
    wording = "each of a table's columns' mean share of the risk"
    split: ClassVar[Split] = "train"
    floored = "whole"
    blurred = None  # it reads the table, and not its logits

    calibrator: Calibrator
    columns: int = Field(ge=1, le=_MOST_COLUMNS)
    commonest: dict[str, str]
    outcome: NonNegativeInt | None

    def check_parameters(self, classes: int, inputs: int) -> None:
        super().check_parameters(classes, inputs)
        if (self.outcome or 0) >= classes:
            raise ValueError(f"there is no class {self.outcome}")

    def compute(self, predictions: Predictions) -> Arrays:
        rows, floor = _read_table(predictions), predictions.floor
        schema, count = rows.schema, len(rows.raw)
        baseline = choose_baseline(schema, self.commonest)
        least, fewest = _LEAST_SAMPLE, 1
        if floor > 1:
            least, fewest = _LEAST_SAMPLE_PER_FLOOR * floor, 2 * floor
        sample, people = _sample(
            rows, max(least, math.ceil(_SAMPLE * count / max(schema.rows, count)))
        )
        if len(sample.raw) < fewest:
            return {name: np.zeros(shape) for name, shape in self.shapes(0).items()}
        if floor > 1:
            sample = _hide_rare(sample, fewest)
        sizes = _measure_sizes(sample, self.calibrator, baseline, self.outcome)
        means = np.minimum(sizes, np.sort(sizes, 0)[-floor]).mean(0)
        if floor > 1:
            mantissas, exponents = np.frexp(means)
            means = np.ldexp(np.round(mantissas * _MANTISSA_STEPS) / _MANTISSA_STEPS, exponents)
        return {
            "sums": count * means,
            "rows": np.array(float(count)),
            "people": np.array(float(people)),
        }

    def shapes(self, classes: int) -> Shapes:
        return {"sums": (self.columns,), "rows": (), "people": ()}

    def count_people(self, total: Arrays) -> None:
        """`weigh_inputs` applies the floor. No warning is due where it leaves no importance."""

    def is_possible(self, answer: Arrays) -> bool:
        rows, people = answer["rows"], answer["people"]
        are_counted = are_counts(rows) and are_counts(people) and people <= rows
        return bool(are_counted and (answer["sums"] >= 0).all())


def weigh_inputs(federation: Federation, card: Card) -> tuple[dict[str, str], Importance | None]:
    """The card's `commonest` and the run's importance, as far as the sites' policies allow them."""
    schema, commonest = card.data_schema, dict[str, str]()
    if not 0 < len(schema.columns) <= _MOST_COLUMNS:
        return commonest, None
    outcome = choose_outcome(card.positive, len(schema.classes))
    with suppress(UnansweredError):  # as in a private run, or where the sites share no statistics
        commonest = _find_commonest(federation, schema)
        query = MeanShares(
            calibrator=card.calibrator,
            columns=len(schema.columns),
            commonest=commonest,
            outcome=outcome,
        )
        sums = federation.sum(query).sums
        if (people := round(float(sums["people"]))) >= federation.floor:
            baseline = choose_baseline(schema, commonest)
            return commonest, _rank(sums["sums"] / sums["rows"], people, schema, baseline, outcome)
    return commonest, None


def _find_commonest(federation: Federation, schema: Schema) -> dict[str, str]:
    columns = [column for column in schema.columns if column.categories]
    if not columns:
        return {}
    ends = np.cumsum([len(column.categories) for column in columns])
    votes = federation.sum(CommonestCategories(categories=int(ends[-1]))).sums["votes"]
    by_column = zip(columns, np.split(votes, ends[:-1]), strict=True)
    return {column.name: column.categories[own.argmax()] for column, own in by_column if own.any()}


def weigh_own_inputs(card: Card, rows: InputRows) -> Importance | None:
    """For a site's own report. It stays there, so nothing is hidden or rounded."""
    schema = rows.schema
    if not (0 < len(schema.columns) <= _MOST_COLUMNS and len(rows.raw)):
        return None
    sample, people = _sample(replace(rows, blanked=None), _SAMPLE)
    baseline = choose_baseline(schema, card.commonest)
    outcome = choose_outcome(card.positive, len(schema.classes))
    sizes = _measure_sizes(sample, card.calibrator, baseline, outcome)
    return _rank(sizes.mean(0), people, schema, baseline, outcome)


def _rank(
    means: Floats, people: int, schema: Schema, baseline: Baseline, outcome: int | None
) -> Importance:
    ranked = sorted(zip(baseline, means.tolist(), strict=True), key=lambda pair: -pair[1])
    name = None if outcome is None else schema.classes[outcome]
    return Importance(outcome=name, people=people, inputs=dict(ranked), baseline=baseline)
