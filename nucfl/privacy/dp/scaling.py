"""A private run's schema: declared in advance, and then scaled by noised sums."""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import NonNegativeInt, model_validator

from nucfl.calibration.query import Predictions
from nucfl.config.data import ReadOptions
from nucfl.core import Arrays, Shapes, Split
from nucfl.data.dataset import Dataset
from nucfl.data.findings import data_error, does_not_fit
from nucfl.data.schema.features import Column, Moments, channel_axis
from nucfl.data.schema.merging import check_fits
from nucfl.data.schema.naming import column_key
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing
from nucfl.privacy.dp.query import NoisedQuery
from nucfl.protocol.requests import Scaling

_BYTES = (0.0, 255.0)
_GAP_DEVIATIONS = 2.5


def declared_schema(train: Dataset, reading: ReadOptions, rows: int) -> Schema:
    """What a site says of its data. It holds a count of `rows`, and nothing from inside any."""
    listed = set(map(column_key, reading.categories))
    _check_declared(train, reading, listed)
    shape, rows = train.x.shape[1:], max(2, rows)  # a flag for missing values takes one of them
    if train.kind == "images" and not train.backbone:
        shape = (*shape[:2], 3)  # one colour image among grey ones would otherwise show
    axis = channel_axis(shape)
    width = 1 if len(shape) == 2 else shape[axis or 0]
    schema = Schema(
        kind=train.kind,
        shape=shape,
        classes=list(train.classes),
        declared=True,
        columns=[
            c if c.name in listed else Column(name=c.name, kind="number") for c in train.columns
        ],
        absent=list(train.absent),
        pixel_range="0 to 255" if len(shape) > 1 and train.x.dtype == np.uint8 else None,
        rows=rows,
        moments=[Moments()] * width,
        bounds=dict(train.bounds),
        codes=list(train.codes),
        backbone=train.backbone,
    )
    ranges, moments = _public_ranges(schema), []
    # Whether a column has missing values is private, so every number in a table gets a flag.
    count = rows - bool(schema.columns)
    for place in range(width):
        if place not in ranges and not schema.columns:
            moments.append(Moments(withheld=rows))  # it reaches the model as it is
            continue
        low, high = ranges.get(place, (-1, 1))  # a category or a code, which is never scaled
        squares = count * ((high - low) / 2) ** 2
        moments.append(Moments(count=count, mean=(low + high) / 2, squares=squares))
    return schema.model_copy(update={"moments": moments})


def check_agreed(agreed: Schema, declared: Schema, origin: str) -> None:
    """Refuse the server's schema by what was declared, before any row is fitted to it.

    Otherwise an error would say, at no cost, whether some row has a class that it leaves out.
    """
    check_fits(agreed, declared, origin)
    if agreed.pixel_range and not declared.pixel_range:
        problem = "holds pixels as floats, but the federation has bytes. Store them as uint8."
        raise does_not_fit(origin, problem)


def _check_declared(train: Dataset, reading: ReadOptions, listed: set[str]) -> None:
    """Name all that is lacking at once."""
    known = {*listed, *train.bounds, *train.codes}
    text = [c.name for c in train.columns if c.name not in known and c.kind == "category"]
    numbers = [c.name for c in train.columns if c.name not in known and c.kind != "category"]
    lacking = {}
    if not train.declared:
        lacking["data.classes"] = ', such as ["ill", "well"]'
    if train.kind == "images" and not train.backbone and reading.image_size is None:
        lacking["data.image_size"] = ", such as 32"
    if numbers:
        example = f"{{ {numbers[0]} = [0, 120] }}"
        lacking["data.bounds"] = f" for {listing(numbers, most=30)}, such as {example}"
    if text:
        example = f'{{ {text[0]} = ["yes", "no"] }}'
        lacking["data.categories"] = f" for {listing(text, most=30)}, such as {example}"
    if lacking:
        problem = "A private run cannot learn its schema from the rows, which it would give away."
        advice = "; ".join(key + how for key, how in lacking.items())
        raise data_error("undeclared", f"{problem} Declare {advice}.", next(iter(lacking)))


def _public_ranges(schema: Schema) -> dict[int, tuple[float, float]]:
    """By the input's place among the moments."""
    usual = _BYTES if schema.pixel_range else None
    return {
        place: bounds
        for place, name in enumerate(schema.input_names)
        if (bounds := schema.bounds.get(name, usual)) and name not in schema.codes
    }


class NoisedScaling(NoisedQuery, Scaling):
    """Asked while the schema maps each input's public bounds to -1 and 1, and a missing value to 0.

    An image counts as one value for each channel: the mean over its pixels.
    """

    name = "scaling"
    split: ClassVar[Split] = "train"
    share = "none"
    is_exact: ClassVar[bool] = False

    inputs: list[NonNegativeInt]  # places in an encoded row, or channels
    flags: list[NonNegativeInt]  # the places that say where each is missing, if there are any

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.flags) not in (0, len(self.inputs)):
            raise ValueError("each input has a flag, or none has")
        return self

    def check_parameters(self, classes: int, inputs: int) -> None:
        if max([*self.inputs, *self.flags], default=0) >= inputs:
            raise ValueError(f"the model has only {inputs} inputs")

    def cells(self, predictions: Predictions) -> Arrays:
        sums = np.zeros((3, len(self.inputs)))
        for batch in predictions.inputs():
            batch = np.nan_to_num(batch.reshape(*batch.shape[:2], -1)).clip(-1, 1)
            values = batch[:, self.inputs]
            absent = batch[:, self.flags] > 0.5 if self.flags else np.zeros(values.shape, bool)
            values = np.where(absent, 0, values)
            sums += [part.mean(2).sum(0) for part in (values, values**2, absent)]
        return {"sums": sums}

    def cell_shapes(self) -> Shapes:
        return {"sums": (3, len(self.inputs))}

    def sensitivity(self) -> float:
        return math.sqrt(2 * len(self.inputs))  # a value and its square, or else its flag

    def scale(self, schema: Schema, total: Arrays) -> Schema:
        """The schema with the means and deviations that the noised sums support."""
        moments, rows, deviation = list(schema.moments), total["rows"], math.sqrt(total["variance"])
        columns = zip(_public_ranges(schema).items(), total["sums"].T, strict=True)
        for (place, (low, high)), (first, second, absent) in columns:
            present = np.clip(rows - absent, 1, rows) if schema.columns else rows
            noise = deviation / present
            # Where noise drowns the sums, values are taken to be spread evenly between the bounds.
            trust = 1 / (1 + 3 * noise**2)
            mean = np.clip(trust * first / present, -1, 1)
            variance = trust * second / present + (1 - trust) / 3 - mean**2
            # A deviation that noise had made tiny would blow the input up.
            variance = np.clip(variance, min(max(2 * noise, 1e-12), 1 / 3), 1)
            count, half = moments[place].count, (high - low) / 2
            # Gaps that noise could explain would let a model accept rows with such a gap.
            if absent > _GAP_DEVIATIONS * deviation:
                count = min(count, math.ceil(schema.rows * present / rows))
            moments[place] = Moments(
                count=count, mean=low + half * (1 + mean), squares=count * variance * half**2
            )
        return schema.model_copy(update={"moments": moments})


def scaling_query(schema: Schema) -> NoisedScaling | None:
    """None where no input has public bounds."""
    inputs = list(_public_ranges(schema))
    flags = []
    if not schema.is_image:
        numbers, flagged = schema.numeric_features, schema.features_with_missing
        if schema.columns:
            flags = [schema.encoded_shape[0] - len(flagged) + flagged.index(i) for i in inputs]
        places = {feature: place for place, feature in enumerate(numbers)}
        inputs = [places[feature] for feature in inputs]
    return NoisedScaling(inputs=inputs, flags=flags) if inputs else None
