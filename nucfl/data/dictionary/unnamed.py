"""Values of a table that are none of a model's categories, and so count as missing."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dictionary.answers import match_values
from nucfl.data.findings import Finding, Mend, Remedy, Stop
from nucfl.data.schema.features import Column
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing


def name_unknown(
    x: NDArray[Any], columns: Sequence[Column], schema: Schema
) -> dict[str, NDArray[np.object_]]:
    """For each column that has some: each row's category if the model lacks it, or else ""."""
    agreed = {column.name: {*column.categories} for column in schema.columns if column.categories}
    found = {}
    for values, own in zip(x.T, columns, strict=True):
        if (known := agreed.get(own.name)) and not {*own.categories} <= known:
            # NaN sorts last, so a missing value finds the text that is appended.
            names = np.array([*("" if n in known else n for n in own.categories), ""], object)
            found[own.name] = names[np.searchsorted(own.codes, values)]
    return found


def check_unnamed(
    x: NDArray[Any], columns: Sequence[Column], schema: Schema, origin: str
) -> Iterator[Finding]:
    """A Mend for each column that has some, and also a Stop where they are most of it."""
    agreed = {column.name: column for column in schema.columns if column.categories}
    for values, own in zip(x.T, columns, strict=True):
        if not (wanted := agreed.get(own.name)) or {*own.categories} <= {*wanted.categories}:
            continue
        filled = values[~np.isnan(values)]
        lost = filled[np.isnan(own.recode(filled, wanted))]
        if not (names := list(compress(own.categories, np.isin(own.codes, lost)))):
            continue
        problem = f"column {own.name}: no site named {listing(names, most=5)}"
        yield Mend(f"{problem}, so it counts as missing.", prefix=f"{origin}, ")
        # Over half, by two standard errors.
        if 2 * len(lost) - len(filled) > 2 * math.sqrt(len(filled)):
            matched = match_values(names, wanted.categories)
            yield Stop(
                f"{problem}, so {len(lost):,} of its {len(filled):,} values would count as "
                f"missing. The sites named {listing(wanted.categories, most=5)}. Say which is "
                "which, or merge rare values, under the column's `values` in data.map.",
                "rare-values",
                remedies=[Remedy(("map", own.name, "values"), matched)] if matched else [],
                prefix=f"{origin}, ",
                subject=own.name,
            )
