"""The domain as a model's card holds it."""

from typing import Self

from pydantic import Field

from nucfl.core import FEWEST_PUBLISHED
from nucfl.data.schema.features import StrictModel

Range = tuple[float, float]

# Training "hardly ever" had what under this share of its people had.
RARE_SHARE = 0.005


class Domain(StrictModel):
    """Inputs are known by their names in `Schema.input_names`."""

    ranges: dict[str, Range] = Field(default_factory=dict)
    optional: list[str] = Field(default_factory=list)  # the inputs that a row may lack
    # The columns in which many training rows had a category that no site named. The model has
    # learnt that as "other", and one more such category is nothing new.
    open_ended: list[str] = Field(default_factory=list)
    fewest_inputs: int | None = None  # a row with fewer values is mostly empty

    def union(self, other: "Domain") -> Self:
        ranges = dict(self.ranges)
        for name, (low, high) in other.ranges.items():
            own_low, own_high = ranges.get(name, (low, high))
            ranges[name] = min(low, own_low), max(high, own_high)
        fewest = filter(None, (self.fewest_inputs, other.fewest_inputs))
        return type(self)(
            ranges=ranges,
            optional=list(dict.fromkeys([*self.optional, *other.optional])),
            open_ended=list(dict.fromkeys([*self.open_ended, *other.open_ended])),
            fewest_inputs=min(fewest, default=None),
        )


def is_usual(holders: float, people: float, share: float = RARE_SHARE) -> bool:
    """Whether enough of the people have something for a model to have learnt what it means."""
    return holders > 0 and holders >= max(share * people, min(FEWEST_PUBLISHED, people / 10))
