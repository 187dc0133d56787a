"""Rows that a model cannot judge, because they lie far outside its training data or are empty."""

import logging
import math
from collections import Counter
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dataset import NewDataset
from nucfl.data.schema.features import Moments, inputs_last
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import Rows, chunks
from nucfl.errors import listing

_DEVIATIONS = 6
# An array may have this share of stray values, as a picture has, unless one is wildly out.
_STRAY_SHARE = 0.02
_WILD = 1000

log = logging.getLogger("nucfl")


def refer_rows(rows: NewDataset, schema: Schema) -> NewDataset:
    """Give each row that is referred whatever its confidence a reason, and warn of them."""
    _warn_of_missing(rows.x, schema)
    found = _find_reasons(rows.x, schema)
    reasons = [own or other for own, other in zip_longest(rows.reasons, found)]
    if counts := Counter(filter(None, reasons)):
        kinds = "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common(3))
        first = next(row for row, reason in enumerate(reasons, start=1) if reason)
        many = counts.total() >= max(5, len(reasons) / 10)
        hint = " So many suggest another unit or coding, which spoils the rest too." if many else ""
        log.warning(
            f"The model cannot judge {counts.total():,} of {len(reasons):,} rows, whatever its "
            f"confidence ({kinds}). The first is data row {first}.{hint}"
        )
    return replace(rows, reasons=reasons)


def _warn_of_missing(raw: Rows, schema: Schema) -> None:
    if schema.is_image or schema.backbone:
        return
    missing = np.isnan(np.asarray(raw)).any(0)
    complete = set(schema.numeric_features) - set(schema.features_with_missing)
    if new := sorted(i for i in complete if missing[i]):
        names = [schema.columns[i].name if schema.columns else f"feature {i}" for i in new]
        log.warning(
            f"Some rows lack {listing(names)}, which hardly any training row did. The training "
            "mean stands in, so trust those rows' confidence less."
        )


def find_ranges(schema: Schema) -> list[tuple[float, float] | None]:
    """The usual range of each feature, or channel of an image. None where there are no numbers.

    It is declared, or comes from the sites' sums. Their extremes would be patients' own values.
    """
    ranges: list[tuple[float, float] | None] = []
    for place, (name, moments) in enumerate(zip(schema.input_names, schema.moments, strict=True)):
        if name in schema.bounds:
            ranges.append(schema.bounds[name])
        elif not moments.count or (schema.columns and schema.columns[place].kind != "number"):
            ranges.append(None)
        else:
            low, high = _range_of(moments)
            low = 0 if name in schema.codes else low
            white = {"0 to 1": 1, "0 to 255": 255}.get(schema.pixel_range or "")
            ranges.append((min(low, 0), max(high, white)) if white else (low, high))
    return ranges


def _range_of(moments: Moments) -> tuple[float, float]:
    mean, variance = moments.mean, moments.squares / moments.count
    low, high = mean - _DEVIATIONS * moments.deviation, mean + _DEVIATIONS * moments.deviation
    if (code := moments.lower_code) is not None:  # any other value is another coding
        return code, code + 1
    if math.isclose(variance, mean * (1 - mean), rel_tol=1e-4):
        # This is a flag of 0 or 1, either of which may be rare.
        return min(low, 0), max(high, 1)
    if mean > 0 and 10 * variance / moments.count < mean**2 < variance:
        # The values are mostly small, with a long tail whose typical value is variance / mean.
        return low, max(high, 4 * variance / mean)
    return low, high


def fewest_inputs(schema: Schema) -> int:
    """Half of the inputs that a training row had on average, and at least one."""
    if schema.is_image:
        return 1
    shares = [(m.count + m.withheld) / max(schema.rows, 1) for m in schema.moments]
    kinds = [column.kind for column in schema.columns] or ["number"] * len(shares)
    # The schemas of the first release did not count their categories' values.
    present = [share or kind == "category" for share, kind in zip(shares, kinds, strict=True)]
    return max(1, math.ceil(sum(present) / 2))


def _find_reasons(raw: Rows, schema: Schema) -> list[str]:
    """Why each row is referred whatever its confidence, or "" if it is not."""
    if raw.dtype == np.uint8 and schema.kind == "images":
        # No level is out of range, and the test for one would take longer than decoding.
        flat = (np.ptp(_by_input(chunk).swapaxes(1, 2).copy(), axis=2) for chunk in chunks(raw))
        return ["" if spread.any() else "blank" for chunk in flat for spread in chunk]
    if schema.backbone:
        # Its features are mostly 0 with long tails, so ranges would refer many ordinary rows.
        return [""] * len(raw)
    ranges = find_ranges(schema)
    low, high = np.array([limits or (-np.inf, np.inf) for limits in ranges]).T
    names = [n if schema.columns else f"input {n}" for n in schema.input_names]
    strict = np.array([bool(schema.columns) or n in schema.bounds for n in schema.input_names])
    reasons, least = [], fewest_inputs(schema)
    for rows in chunks(raw, max(1, 2**20 // math.prod(schema.shape))):
        values = _by_input(rows.astype(np.float64))
        outside = (values < low) | (values > high)
        wild = np.abs(values - np.clip(values, low, high)) > _WILD * (high - low)
        many = outside.mean((1, 2)) > _STRAY_SHARE
        blamed = (outside & (strict | wild | many[:, None, None])).any(1)
        if schema.is_image:
            empty = np.ptp(values, axis=1).max(1) == 0
        else:
            empty = (~np.isnan(values)).sum((1, 2)) < least
        chunk = ["blank" if schema.is_image else "mostly empty"] * len(values)
        for row in np.flatnonzero(~empty):
            far = [names[place] for place in blamed[row].nonzero()[0]]
            chunk[row] = f"outside the training range: {listing(far, most=5)}" if far else ""
        reasons += chunk
    return reasons


def clip_extreme_inputs(raw: Rows, schema: Schema) -> Rows:
    """Clip values that would overflow the model. Their rows are referred in any case."""
    if raw.dtype == np.uint8 or (schema.backbone and schema.codes):  # pixels, or token ids
        return raw
    raw, ranges = np.array(raw, dtype=np.float32), find_ranges(schema)
    for place in (schema.input_names.index(name) for name in schema.codes):
        # An embedding has no row for these.
        codes, (low, high) = raw if schema.is_image else raw[:, place], ranges[place] or (0, 0)
        codes[(codes < low) | (codes > high)] = low
    limit = np.array([abs(m.mean) + 1e6 * m.deviation for m in schema.moments])
    if schema.is_image:
        limit = limit.max()
    else:
        limit[[limits is None for limits in ranges]] = np.inf
    return raw.clip(-limit, limit, out=raw)


def _by_input(raw: NDArray[Any]) -> NDArray[Any]:
    """Reshape to rows x values x inputs. A channel has many values, and a feature has one."""
    raw = inputs_last(raw)
    return raw.reshape(len(raw), -1, raw.shape[-1])
