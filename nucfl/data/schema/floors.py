"""Keeping what few people hold out of a schema: at a site, and then in the agreed one."""

import math
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import Rows, chunks

Ids = NDArray[np.int64]

# The fewest people behind a figure in a model's file.
FEWEST_PUBLISHED = 10
_STEPS_PER_DEVIATION = 16
_CAP_RANGES = 3  # how far beyond the fifth person a value may lie, in ranges between the two fifths
# Of a class or a value at one site. The sites that hold more of it may be missing from a sum.
FEWEST_HOLDERS = 3


def count_holders(values: NDArray[Any], people: Ids) -> tuple[NDArray[Any], Ids]:
    """The distinct values, and how many people have each. `people` says whose each value is."""
    distinct, index = np.unique_inverse(values)
    ids, person = np.unique_inverse(people)
    pairs = np.unique(index * len(ids) + person)
    return distinct, np.bincount(pairs // max(len(ids), 1), minlength=len(distinct))


def common_values(values: NDArray[Any], people: Ids, floor: int) -> NDArray[Any]:
    """The values that at least `floor` people have."""
    distinct, holders = count_holders(values, people)
    return distinct[holders >= floor]


def find_rare_classes(labels: Ids, people: Ids, floor: int) -> Ids:
    """Those that so few people train on that a site's weights for one would be their rows."""
    classes, holders = count_holders(labels, people)
    return classes[holders < min(floor, FEWEST_HOLDERS)]


def hide_rare_values(
    x: NDArray[Any], schema: Schema, people: Ids, floor: int, fewest: int
) -> NDArray[Any]:
    """A table's training rows, without the values that would give a few people a weight of their
    own. That weight would show their outcomes.

    A category needs `fewest` people, since other sites may have more. Unless that is 1, numbers
    are hidden as in `floor_moments`, or the sums less an update would be the hidden ones.
    """

    def count(rows: NDArray[np.bool_]) -> int:
        return len(np.unique(people[rows]))

    x = x.copy()
    for values, column in zip(x.T, schema.columns, strict=True):
        blank = np.isnan(values)
        distinct, holders = count_holders(values[~blank], people[~blank])
        least = fewest if column.categories or fewest == 1 else floor
        if count(~blank) < least:
            values[:] = np.nan
        elif column.categories:
            # A blank adds to a layer's bias and to none of these weights, so it shows between them.
            rare = np.isin(values, distinct[holders < fewest])
            values[rare | blank & (count(blank) < floor)] = distinct[holders.argmax()]
        else:
            usual = distinct[holders >= floor]
            odd = ~blank & ~np.isin(values, usual)
            if 0 < len(usual) <= 2 and count(odd) < least:
                values[odd] = usual[np.abs(values[odd, None] - usual).argmin(1)]
            values[blank & (count(blank) < least)] = np.median(values[~blank])
    return x


def cap_extremes(x: NDArray[Any], schema: Schema, people: Ids, floor: int) -> NDArray[Any]:
    """A table's rows, with no number much further out than several people's are.

    One wild value would otherwise be the column's deviation, and most of an update.
    """
    x, order = x.copy(), np.argsort(people, kind="stable")
    starts = np.unique(people[order], return_index=True)[1]
    for values, column in zip(x.T, schema.columns, strict=True):
        highs, lows = (np.sort(end.reduceat(values[order], starts)) for end in (np.fmax, np.fmin))
        present = int((~np.isnan(highs)).sum())
        if column.kind != "number" or column.name in schema.codes or present < 8:
            continue
        rank = min(floor, present // 4)
        high, low = float(highs[present - rank]), float(lows[rank - 1])
        if (reach := _CAP_RANGES * (high - low)) > 0:
            values[:] = np.clip(values.astype(np.float64), low - reach, high + reach)
    return x


def floor_moments(x: Rows, moments: list[Moments], people: Ids, floor: int) -> list[Moments]:
    """Each feature's moments, with nothing in them that is about fewer than `floor` people.

    `moments` are those of `x`. A feature that has only a count, as categories do, keeps to that.
    The sums are rounded, or a total from training, less these, would be the values that they hide.
    """
    firsts = np.unique(people, return_index=True)[1]
    # Most features are complete and plainly vary, which a few people's rows are enough to show.
    sample = np.sort(np.asarray(x[firsts[: 4 * floor]]), axis=0)
    varies = (sample[1:] > sample[:-1]).sum(0) > floor
    varies &= len(firsts) >= FEWEST_PUBLISHED
    doubtful = ~(varies & [own.count == len(x) for own in moments])
    values = np.concatenate([chunk[:, doubtful] for chunk in chunks(x)]).astype(np.float64)
    floored = list(moments)
    for place, own in zip(compress(range(len(moments)), doubtful), values.T, strict=True):
        floored[place] = _floor_feature(own, people, floor, has_sums=moments[place].count > 0)
    return [_round_sums(own, own.count) if own.varies else own for own in floored]


def _floor_feature(values: NDArray[np.float64], people: Ids, floor: int, has_sums: bool) -> Moments:
    def count(rows: NDArray[np.bool_]) -> int:
        return len(np.unique(people[rows]))

    present = ~np.isnan(values)
    if (holding := count(present)) < floor:
        return Moments()
    hidden = 0 if count(~present) >= floor else int((~present).sum())
    values, rows = values[present], int(present.sum()) + hidden
    # The server counts rows, so it could not tell that these are too few people to publish.
    if not has_sums or holding < min(FEWEST_PUBLISHED, len(values)):
        return Moments(withheld=rows)
    distinct, holders = count_holders(values, people[present])
    ranks = np.argsort(-holders, kind="stable")
    commonest = distinct[ranks[: np.clip((holders > 1).sum(), 1, 2)]]
    # Two sums give away a few values beside one common value, or beside two, such as tight bounds.
    for usual in (commonest, commonest[:1]):
        is_odd = ~np.isin(values, usual)
        if len(np.unique(people[present][is_odd])) < floor:
            if holders.max() < floor:
                return Moments(withheld=rows)
            # Sending nothing would show that a few differ, so they are sent as if they did not.
            values = np.where(is_odd, commonest[0], values)
    if not np.ptp(values):
        return Moments(count=rows, mean=commonest[0])
    # With the mean in their place, the sum of whole numbers would show how many are missing.
    values = np.append(values, [np.quantile(values, 0.5, method="lower")] * hidden)
    return Moments(count=rows, mean=values.mean(), squares=values.var() * rows)


def coarsen(schema: Schema) -> Schema:
    """The agreed schema as a model keeps it, which shows no one patient's part in its sums."""
    moments = [_round(own, schema.rows, schema.is_image) for own in schema.moments]
    columns = [
        Column.of(column.name, []) if column.kind == "number" and not own.count else column
        for column, own in zip(schema.columns, moments, strict=False)
    ]
    return schema.model_copy(update={"moments": moments, "columns": columns})


def gap_unit(rows: int) -> int:
    """A model's schema counts each input's gaps in steps of so many rows."""
    return max(FEWEST_PUBLISHED, rows // _STEPS_PER_DEVIATION)


def _round(moments: Moments, rows: int, is_image: bool) -> Moments:
    present = moments.count + moments.withheld
    if not is_image and 0 < present < rows:
        unit = gap_unit(rows)
        present = max(1, rows - unit * max(1, round((rows - present) / unit)))
    if moments.count < FEWEST_PUBLISHED:
        return Moments(withheld=present)
    if not moments.varies:
        return Moments(count=present, mean=moments.mean)
    return _round_sums(moments, present)


def _round_sums(moments: Moments, present: int) -> Moments:
    step = 2.0 ** round(math.log2(moments.deviation / _STEPS_PER_DEVIATION))
    mean, deviation = (step * round(value / step) for value in (moments.mean, moments.deviation))
    if (code := moments.lower_code) is not None:
        # A flag is known by its variance, so that must still follow from its mean.
        mean = min(max(mean, code + step), code + 1 - step)
        deviation = math.sqrt((mean - code) * (code + 1 - mean))
    elif Moments(count=1, mean=mean, squares=deviation**2).lower_code is not None:
        deviation += step  # rounding must not make a flag of a measurement
    return Moments(count=present, mean=mean, squares=present * deviation**2)


def word_count(rows: int) -> str:
    """For a note about a file, which a simulation publishes."""
    return f"{rows:,}" if rows >= FEWEST_PUBLISHED else f"under {FEWEST_PUBLISHED}"
