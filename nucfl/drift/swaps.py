"""Two columns that each look like the other, as when their headings are exchanged."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats
from nucfl.drift.expected import Expected
from nucfl.drift.sample import FEWEST_COMPARED
from nucfl.drift.shifts import ERRORS

# In deviations: how far each is from its own mean, and how near the other's.
_FAR, _NEAR = 0.6, 0.3
_MOST_MOVED = 8  # among more columns that have moved, some two would fit by chance


def find_swaps(
    inputs: Sequence[Expected], x: Floats, shifted: Collection[str]
) -> list[tuple[Expected, Expected]]:
    """`shifted` names the columns that stop the file in any case."""
    moved = {}
    for own in (own for own in inputs if own.mean is not None and own.deviation):
        values = x[~np.isnan(x[:, own.place]), own.place]
        if len(values) >= FEWEST_COMPARED:
            spread = max(1, values.std() / own.deviation)
            noise = ERRORS * math.hypot(spread / math.sqrt(len(values)), max(own.people, 1) ** -0.5)
            if _distance(own, values) - noise > _FAR or own.name in shifted:
                moved[own] = values
    pairs, left = [], set(moved)
    for first, second in combinations(moved, 2) if len(moved) <= _MOST_MOVED else ():
        # Two flags would look like each other in a file that is filtered by one of them.
        if {first, second} <= left and (first.flag is None or second.flag is None):
            sides = (first, second), (second, first)
            if all(_resembles(to, moved[own], _distance(own, moved[own])) for own, to in sides):
                left -= {first, second}
                pairs.append((first, second))
    # In shock, the pulse and the blood pressure trade places, but other columns move as well.
    is_ordinary = all(own.name in shifted for own in left)
    return [pair for pair in pairs if is_ordinary or any(own.name in shifted for own in pair)]


def find_swapped_categories(
    inputs: Sequence[Expected], unknown: Mapping[str, NDArray[Any]], shifted: set[str]
) -> list[tuple[Expected, Expected]]:
    """Pairs in which each column's unknown values are the other's categories."""
    names = {
        own: {*unknown[own.name]} - {""} for own in inputs if own.name in shifted & unknown.keys()
    }
    pairs, left = [], set(names)
    for first, second in combinations(names, 2) if len(names) <= _MOST_MOVED else ():
        sides = (first, second), (second, first)
        fits = all(to.column and names[own] <= {*to.column.categories} for own, to in sides)
        if fits and {first, second} <= left:
            left -= {first, second}
            pairs.append((first, second))
    return pairs


def _distance(own: Expected, values: Floats) -> float:
    return abs(float(values.mean()) - (own.mean or 0)) / own.deviation


def _resembles(own: Expected, values: Floats, distance: float) -> bool:
    """`distance` is that of the values from the column that they came in."""
    noise = ERRORS / math.sqrt(len(values))
    spread = abs(math.log(max(float(values.std()) / own.deviation, 1e-9)))
    is_near = _distance(own, values) < min(distance / 2, _NEAR + noise)
    return is_near and spread < _NEAR + noise and own.is_outside(values).mean() < 0.1
