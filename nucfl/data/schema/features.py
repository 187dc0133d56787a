"""What a schema says of one column, feature or channel, and how its moments are measured."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, model_validator

from nucfl.data.schema.naming import in_order, is_number
from nucfl.data.storage import LazyRows, Rows, chunks

FLOAT32_MAX = float(np.finfo(np.float32).max)
SUREST = 1e-6  # a given risk counts as at least so far from 0 and 1, which have no log-odds
_VALUES_PER_CHUNK = 2**20


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Column(StrictModel):
    """A table's column. One that is `empty` at a site takes its kind from the other sites."""

    name: str
    kind: Literal["number", "category", "empty"]
    categories: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _categories_suit_kind(self) -> Self:
        if (self.kind == "category") != bool(self.categories):
            raise ValueError("a column has categories exactly when its kind is category")
        if self.categories != in_order(self.categories):
            raise ValueError("categories must be distinct and in order")
        return self

    @classmethod
    def of(cls, name: str, categories: list[str]) -> Self:
        return cls(name=name, kind="category" if categories else "empty", categories=categories)

    @property
    def coded_by_value(self) -> bool:
        """Whether the categories are numbers that float32 keeps apart."""
        if not all(is_number(name) and abs(float(name)) <= 2**24 for name in self.categories):
            return False
        return len({np.float32(name) for name in self.categories}) == len(self.categories)

    @property
    def codes(self) -> NDArray[np.float32]:
        """What stands for each category in a raw row, ascending: its value, or else its index."""
        codes = self.categories if self.coded_by_value else range(len(self.categories))
        return np.array([float(code) for code in codes], dtype=np.float32)

    def recode(self, values: NDArray[np.float32], other: "Column") -> NDArray[np.float32]:
        """This column's codes as those of `other`. A category that it lacks becomes NaN."""
        codes = dict(zip(other.categories, other.codes, strict=True))
        recoded = [codes.get(name, np.nan) for name in self.categories]
        # NaN sorts last, so a missing value finds the NaN that is appended.
        return np.array([*recoded, np.nan], np.float32)[np.searchsorted(self.codes, values)]


class Moments(StrictModel):
    """One channel's or feature's sums over training rows, centred so that merging keeps digits."""

    count: int = Field(default=0, ge=0, le=2**62)
    mean: float = Field(default=0.0, ge=-FLOAT32_MAX, le=FLOAT32_MAX)
    squares: float = Field(default=0.0, ge=0, le=1e100)
    # Values that are present but not in the sums: categories, or too few at their site.
    withheld: int = Field(default=0, ge=0, le=2**62)

    @property
    def varies(self) -> bool:
        return math.sqrt(self.squares / max(self.count, 1)) > max(1e-7 * abs(self.mean), 1e-30)

    @property
    def deviation(self) -> float:
        """The standard deviation, or 1 where the values do not vary."""
        deviation = math.sqrt(self.squares / max(self.count, 1))
        return min(deviation, FLOAT32_MAX) if self.varies else 1.0

    @property
    def lower_code(self) -> int | None:
        """The lower of two neighbouring whole numbers, if only they give this mean and variance."""
        code, variance = math.floor(self.mean), self.squares / max(self.count, 1)
        expected = (self.mean - code) * (code + 1 - self.mean)
        return code if variance and math.isclose(variance, expected, rel_tol=1e-6) else None

    @classmethod
    def merge(cls, parts: Sequence["Moments"]) -> Self:
        count = sum(part.count for part in parts)
        mean = math.fsum(part.count * part.mean for part in parts) / max(count, 1)
        squares = math.fsum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts)
        return cls(count=count, mean=mean, squares=squares, withheld=sum(p.withheld for p in parts))


def channel_axis(shape: Sequence[int]) -> int | None:
    """Where an image's channels are, if it has three axes."""
    if len(shape) != 3:
        return None
    if shape[2] in (1, 3):
        return 2
    return 0 if shape[0] in (1, 3) or shape[0] <= shape[2] else 2


def inputs_last(x: NDArray[Any]) -> NDArray[Any]:
    """A view of rows whose last axis runs over the features, or over the channels of images."""
    if x.ndim == 3:
        return x[..., None]
    return np.moveaxis(x, 1, -1) if channel_axis(x.shape[1:]) == 0 else x


def measure(x: Rows) -> list[Moments]:
    """The moments of each channel of images, or else of each feature."""
    if isinstance(x, LazyRows) and x.ndim > 2 and len(x):
        return _measure_pictures(x)
    count = np.sum([(~np.isnan(values)).sum(0) for values in _by_input(x)], 0)
    mean = sum(np.nansum(values, 0, np.float64) for values in _by_input(x)) / np.maximum(count, 1)
    squares = np.sum([np.nansum(np.square(values - mean), 0) for values in _by_input(x)], 0)
    return [
        Moments(count=n, mean=m, squares=s) for n, m, s in zip(count, mean, squares, strict=True)
    ]


def _by_input(x: Rows) -> Iterator[NDArray[Any]]:
    """Chunks with a column for each feature or channel. In float64, all would not fit in memory."""
    step = max(1, _VALUES_PER_CHUNK // math.prod(x.shape[1:]))
    for chunk in map(inputs_last, chunks(x, step) if len(x) else [np.asarray(x)]):
        yield chunk.reshape(-1, chunk.shape[-1])


def _measure_pictures(x: LazyRows) -> list[Moments]:
    """Counting the 256 levels takes one quick pass over the disk, where the sums take three."""
    strips = (Image.fromarray(chunk.reshape(-1, *x.shape[2:])) for chunk in chunks(x))
    counts = sum(np.array(strip.histogram()) for strip in strips)
    levels, moments = np.arange(256.0), []
    for channel in np.reshape(counts, (-1, 256)):
        mean = channel @ levels / channel.sum()
        squares = channel @ np.square(levels - mean)
        moments.append(Moments(count=channel.sum(), mean=mean, squares=squares))
    return moments
