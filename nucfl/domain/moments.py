"""The domain that a schema's counts, means and deviations imply.

It serves a model that has no other: one of a private run, of sites that share no statistics, of an
earlier release, or of images or very many columns.
"""

import math

from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema
from nucfl.domain.record import Domain, Range, is_usual

_DEVIATIONS = 6
# By how many deviations a mean must clear 0, for about 1 normal value in 1,000 to have the other
# sign, or to be under a fifth of that mean.
_ONE_SIGN, _FAR_FROM_ZERO = 3, 4


def infer_domain(schema: Schema) -> Domain:
    ranges, optional = {}, []
    for place, (name, moments) in enumerate(zip(schema.input_names, schema.moments, strict=True)):
        is_number = not schema.columns or schema.columns[place].kind == "number"
        if limits := _find_range(schema, name, moments if is_number else Moments()):
            ranges[name] = limits
        # A private run does not count the values of a category's column, nor did the first release.
        is_counted = is_number or moments.withheld
        gaps = schema.rows - moments.count - moments.withheld
        if not is_counted or name in schema.absent or is_usual(gaps, schema.rows):
            optional.append(name)
    return Domain(ranges=ranges, optional=optional, fewest_inputs=_halve_inputs(schema))


def _find_range(schema: Schema, name: str, moments: Moments) -> Range | None:
    if limits := schema.bounds.get(name):
        # A private run must declare bounds, however little is known, so they may be far too wide.
        is_measurement = not (schema.is_image or name in schema.codes)
        return _keep_sign(limits, moments) if is_measurement else limits
    if not moments.count:
        return None
    if not (schema.is_image or name in schema.codes):
        return guess_range(moments)
    low, high = _spread(moments)
    low = 0 if name in schema.codes else low
    white = {"0 to 1": 1, "0 to 255": 255}.get(schema.pixel_range or "")
    return (min(low, 0), max(high, white)) if white else (low, high)


def guess_range(moments: Moments) -> Range:
    return _keep_sign(_spread(moments), moments)


def _keep_sign(limits: Range, moments: Moments) -> Range:
    """Values that are far from 0 come near it only as a code for missing, or in another unit."""
    distance = abs(moments.mean) / moments.deviation
    if distance <= _ONE_SIGN or not moments.varies or is_flag(moments):
        return limits
    (low, high), nearest = limits, moments.mean / 5 if distance > _FAR_FROM_ZERO else 0
    return (max(low, nearest), high) if moments.mean > 0 else (low, min(high, nearest))


def is_flag(moments: Moments) -> bool:
    """Whether its values are two neighbouring whole numbers, either of which may be rare."""
    mean, variance = moments.mean, moments.squares / max(moments.count, 1)
    return moments.lower_code is not None or math.isclose(variance, mean * (1 - mean), rel_tol=1e-4)


def has_long_tail(moments: Moments) -> bool:
    """Whether its values are mostly small. The tail's typical value is then variance / mean."""
    variance = moments.squares / moments.count
    return moments.mean > 0 and 10 * variance / moments.count < moments.mean**2 < variance


def _spread(moments: Moments) -> Range:
    mean, reach = moments.mean, _DEVIATIONS * moments.deviation
    low, high = mean - reach, mean + reach
    if (code := moments.lower_code) is not None:  # any other value is another coding
        return code, code + 1
    if is_flag(moments):
        return min(low, 0), max(high, 1)
    if has_long_tail(moments):
        return low, max(high, 4 * moments.squares / moments.count / mean)
    return low, high


def _halve_inputs(schema: Schema) -> int:
    """Half of the inputs that a training row had on average, and at least one."""
    if schema.is_image:
        return 1
    shares = [(m.count + m.withheld) / max(schema.rows, 1) for m in schema.moments]
    kinds = [column.kind for column in schema.columns] or ["number"] * len(shares)
    # The schemas of the first release did not count their categories' values.
    present = [share or kind == "category" for share, kind in zip(shares, kinds, strict=True)]
    return max(1, math.ceil(sum(present) / 2))
