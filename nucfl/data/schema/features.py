"""The parts of a schema that describe one column, feature or channel."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from nucfl.data.schema.names import in_order, is_number

FLOAT32_MAX = float(np.finfo(np.float32).max)


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Column(Checked):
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
        """What stands for each category in a raw row, ascending: its value, or else its place."""
        codes = self.categories if self.coded_by_value else range(len(self.categories))
        return np.array([float(code) for code in codes], dtype=np.float32)


class Moments(Checked):
    """Of one channel or feature over training rows. Centred, so that merging loses no digits."""

    count: int = Field(default=0, ge=0, le=2**62)
    mean: float = Field(default=0.0, ge=-FLOAT32_MAX, le=FLOAT32_MAX)
    squares: float = Field(default=0.0, ge=0, le=1e100)
    # Values that are present but not in the sums: categories, or too few at their site.
    withheld: int = Field(default=0, ge=0, le=2**62)

    @property
    def deviation(self) -> float:
        """The standard deviation, or 1 where the values do not vary."""
        deviation = math.sqrt(self.squares / max(self.count, 1))
        return min(deviation, FLOAT32_MAX) if deviation > max(1e-7 * abs(self.mean), 1e-30) else 1.0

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
