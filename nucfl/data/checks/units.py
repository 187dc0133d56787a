"""Two units in one column, as when a laboratory changed its unit or two exports were joined."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.data.checks import ParsedSource
from nucfl.data.checks.features import Features, are_several
from nucfl.data.findings import Finding, Stop

# Ashman's D between the two clusters' logarithms. Cutting one cluster in two gives up to 3.5.
_SEPARATION = 4.5
_FEWEST_VALUES = 8


class Conversion(NamedTuple):
    """From the unit with the smaller numbers to the one with the larger."""

    factor: float
    offset: float = 0


_CONVERSIONS = {
    re.compile(f"(?<![a-z])({names})(?![a-z])"): conversions
    for names, conversions in {
        "temp|temperature": [Conversion(1.8, 32)],
        "weight|wt|birthweight": [Conversion(2.2046), Conversion(1000)],
        "height|ht": [Conversion(2.54), Conversion(39.37), Conversion(100)],
        "bun": [Conversion(2.801)],
        "urea": [Conversion(2.801), Conversion(6.006)],
        "calcium": [Conversion(4.008)],
        "lactate": [Conversion(9.008)],
        "pa?c?o2|pafi|(r?[sd]|sys|dia|mean)?bp|systolic|diastolic": [Conversion(7.5)],
        "alb|albumin|ha?emoglobin|hgb|hb|crp": [Conversion(10)],
        "bili|bilirubin": [Conversion(17.1)],
        "gluc?|glucose|sugar": [Conversion(18)],
        "chol|cholesterol|ldl|hdl": [Conversion(38.67)],
        "uric|urate": [Conversion(59.48)],
        "creat?|creatinine": [Conversion(88.4)],
        "trig|triglycerides?": [Conversion(88.57)],
        "fio2|spo2|ha?ematocrit|hct": [Conversion(100)],
        "platelets?|plt|wbc|wblc": [Conversion(1000)],
    }.items()
}


def usual_conversions(key: str) -> list[Conversion]:
    """Those between the usual units of the measurement that a column's name says it holds."""
    return next((own for names, own in _CONVERSIONS.items() if names.search(key)), [])


def check_mixed_units(source: ParsedSource) -> Iterator[Finding]:
    """Sites that each keep to one unit are left to the comparison of sites."""
    if not source.table or not (features := Features.of(source)):
        return
    parts = list(features.by_site()) if source.options.site_column else [features]
    for place, feature in enumerate(features.inputs):
        if not (conversions := usual_conversions(feature.key)):
            continue
        for part in parts if features.is_doubtful_number(place) else []:
            column = part.x[:, place]
            if not (split := find_mixed_units(column, conversions)):
                continue
            sides = (column > 0) & (column <= split), column > split
            if not all(are_several(source, part.rows[side]) for side in sides):
                continue
            low, high = (f"{s.sum():,} values lie around {np.median(column[s]):.3g}" for s in sides)
            yield Stop(
                f"seems to mix two units in {feature}{part.where}: {low}, and {high}. Convert the "
                "rows of one unit to the other.",
                "bad-values",
                "data.confirm",
                feature.columns,
                prefix=f"{source.dataset.origin} ",
                subject=feature.name,
            )


def find_mixed_units(column: NDArray[Any], conversions: Sequence[Conversion]) -> float | None:
    """The top of the lower of two clusters, if a conversion lays it over the upper one.

    Honest columns have two clusters too, so their shape alone would stop many a sound file.
    """
    values = np.sort(column[column > 0]).astype(np.float64)
    if len(values) < 2 * _FEWEST_VALUES:
        return None
    # The cut is Otsu's: the one that leaves the least variance within the two parts.
    centred, below = np.log(values) - np.log(values).mean(), np.arange(1, len(values))
    between = np.square(centred.cumsum()[:-1]) / (below * below[::-1])
    low, high = np.split(values, [between.argmax() + 1])
    if min(len(np.unique(low)), len(np.unique(high))) < _FEWEST_VALUES:
        return None
    lower, upper = np.log(low), np.log(high)
    spread = np.sqrt((len(low) * lower.var() + len(high) * upper.var()) / len(values))
    separation, chance = (
        (upper.mean() - lower.mean()) / spread,
        np.hypot(len(low) ** -0.5, len(high) ** -0.5),
    )
    if separation - 2 * (chance + separation / np.sqrt(2 * len(values))) < _SEPARATION:
        return None
    # The patients of the two units may differ a little, as well as by chance.
    error = spread * (0.5 + 3 * chance)
    gaps = (np.log(factor * low + offset).mean() - upper.mean() for factor, offset in conversions)
    return float(low[-1]) if any(abs(gap) < error for gap in gaps) else None
