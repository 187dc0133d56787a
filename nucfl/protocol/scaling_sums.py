"""The moments that scale each column, as exact sums that can be masked."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema
from nucfl.privacy.masking.encoding import Arrays, Layout, Section


def scaling_layout(schema: Schema) -> Layout:
    return Layout(
        sections=(
            Section(name="rows", shape=(), kind="statistic"),
            Section(name="moments", shape=(len(schema.moments), 4), kind="exact"),
        )
    )


def to_sums(rows: int, moments: Sequence[Moments]) -> Arrays:
    """The squares are about zero, since no site knows the common mean yet. Hence the fractions."""
    table = []
    for own in moments:
        mean = Fraction(own.mean)
        squares = Fraction(own.squares) + own.count * mean**2
        table.append([own.count, own.withheld, own.count * mean, squares])
    return {"rows": np.array(float(rows)), "moments": np.array(table, object)}


def from_sums(sums: Arrays) -> tuple[int, list[Moments]]:
    """ValueError if no rows could give these sums."""
    moments = []
    for count, withheld, total, squares in sums["moments"]:
        mean = total / max(count, 1)
        centred = max(float(squares - count * mean**2), 0.0)
        moments.append(
            Moments(count=int(count), withheld=int(withheld), mean=float(mean), squares=centred)
        )
    return int(sums["rows"]), moments


def hide_moments(schema: Schema) -> Schema:
    return schema.model_copy(update={"moments": [Moments()] * len(schema.moments)})
