"""Rows with the model that reads them, and the typical row from which their risks are explained."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.data.schema.schema import Schema

Raw = NDArray[np.float32]
Baseline = dict[str, float | str | None]  # by input: a number, a category, or None if missing


@dataclass(frozen=True)
class InputRows:
    """Flat rows in the schema's layout. The model can also be run on rows that nobody has."""

    schema: Schema
    raw: Raw
    predict: Callable[[Raw], Floats]  # gives logits
    people: Labels | None = None
    blanked: Mask | None = None  # the rows whose inputs must be in nothing that leaves the site


@dataclass(frozen=True)
class Explanation:
    """For each row, `start` and the `shares` add up to the log-odds of the class in `targets`."""

    baseline: Baseline
    targets: Labels
    start: Floats  # the baseline's log-odds
    shares: Floats  # by row and input
    is_exact: Mask  # the row's shares do not depend on the order in which its inputs are taken


@runtime_checkable
class _MayBeTable(Protocol):
    def table(self) -> InputRows | None: ...


def table_of(predictions: object) -> InputRows | None:
    """The rows behind a site's predictions, or None if they are stored or are not of a table."""
    return predictions.table() if isinstance(predictions, _MayBeTable) else None


def choose_baseline(schema: Schema, commonest: Mapping[str, str]) -> Baseline:
    """A typical row, from the schema. A column that `commonest` lacks takes its first category."""
    baseline: Baseline = {}
    for place, (name, moments) in enumerate(zip(schema.input_names, schema.moments, strict=True)):
        if schema.columns and schema.columns[place].kind != "number":
            baseline[name] = commonest.get(name, next(iter(schema.columns[place].categories), None))
        elif 2 * (moments.count + moments.withheld) < schema.rows:
            baseline[name] = None
        elif name in schema.codes or moments.lower_code is not None:
            baseline[name] = float(round(moments.mean))  # nobody lies between two codes
        else:
            # It is rounded so that the value which is stated is the value which is used.
            digits = 2 - math.floor(math.log10(moments.deviation))
            baseline[name] = round(moments.mean, digits) if moments.varies else moments.mean
    return baseline


def encode_baseline(schema: Schema, baseline: Baseline) -> Raw:
    row = np.full(len(baseline), np.nan, np.float32)
    for place, value in enumerate(baseline.values()):
        if isinstance(value, str):
            column = schema.columns[place]
            row[place] = column.codes[column.categories.index(value)]
        elif value is not None:
            row[place] = value
    return row


def word_value(value: float | str | None) -> str:
    return "missing" if value is None else value if isinstance(value, str) else f"{value:.10g}"
