"""The rows that are compared: one of each person, since a patient's rows are alike."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nucfl.calibration.metrics import Floats, Labels
from nucfl.data.dataset import Dataset
from nucfl.data.schema.features import inputs_last
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import people_of
from nucfl.data.storage import chunks
from nucfl.evaluation.intervals import Z, wilson_interval
from nucfl.runtime.seeds import derive_rng

FEWEST_COMPARED = 12  # fewer show nothing about a column
_MOST_PEOPLE, _MOST_IMAGES, _MOST_VALUES = 20_000, 500, 2**23


@dataclass(frozen=True, eq=False)
class Sample:
    places: Labels  # of its rows in their dataset
    x: Floats  # by row and input. An image has the mean of each channel
    # Of each image: its lowest and highest value, and its root mean square.
    pixels: Floats | None = None

    @staticmethod
    def choose(people: Labels, schema: Schema) -> Labels:
        """The draw is random, since a file may be sorted."""
        order = derive_rng(0, "drift").permutation(len(people))
        firsts = order[np.sort(np.unique(people[order], return_index=True)[1])]
        most = np.clip(_MOST_VALUES // math.prod(schema.shape), _MOST_IMAGES, _MOST_PEOPLE)
        return np.sort(firsts[: _MOST_IMAGES if schema.is_image else most])

    @classmethod
    def of(cls, rows: Dataset, schema: Schema, people: Labels | None = None) -> Self:
        """`rows` have the schema's layout."""
        places = cls.choose(people_of(rows) if people is None else people, schema)
        if not schema.is_image:
            return cls(places, np.asarray(rows.x[places], np.float64))
        means, pixels = [], []
        for chunk in chunks(rows.x[places], 16):
            values = inputs_last(chunk).reshape(len(chunk), -1, len(schema.moments))
            means.append(values.mean(1, np.float64))
            size = np.sqrt(np.square(values, dtype=np.float64).mean((1, 2)))
            pixels.append(np.column_stack([values.min((1, 2)), values.max((1, 2)), size]))
        return cls(places, np.concatenate(means), np.concatenate(pixels))

    def take(self, kept: Labels) -> Self:
        pixels = None if self.pixels is None else self.pixels[kept]
        return replace(self, places=self.places[kept], x=self.x[kept], pixels=pixels)


def bound_share(share: float, people: float, errors: float) -> tuple[float, float]:
    """Wilson's interval, at this many standard errors."""
    if people < 1:
        return 0.0, 1.0
    return wilson_interval(min(max(share, 0), 1) * people, people, (errors / Z) ** 2)
