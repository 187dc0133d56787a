"""Columns that mostly lie outside what the config declares: another unit, or other words.

A few such values are mended, in `schema/declared.py`. A refusal here turns on the bulk of a column,
and so on none of its extremes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import EVERY_INPUT, PIXELS
from nucfl.data.checks import ParsedSource
from nucfl.data.checks.features import Feature, Features, are_several
from nucfl.data.checks.units import usual_conversions
from nucfl.data.dictionary.answers import match_values
from nucfl.data.findings import Finding, Remedy, Stop
from nucfl.data.schema import naming
from nucfl.data.schema.features import inputs_last
from nucfl.errors import listing


def check_categories_fit(source: ParsedSource) -> Iterator[Finding]:
    if not source.options.categories or not (features := Features.of(source)):
        return
    columns = {column.name: column for column in source.dataset.columns}
    for place, feature in enumerate(features.inputs):
        if not (listed := naming.name_categories(feature.key, source.options)) or not feature.kind:
            continue
        column = columns[feature.key]
        names = np.array([*column.categories, ""])
        for part in (features, *features.by_site()):
            index = np.searchsorted(column.codes, part.x[:, place])
            if not (outside := ~np.isin(names, ["", *listed])[index]).any():
                continue
            held = names[index]
            unlisted = np.unique(held[outside]).tolist()
            unused = [name for name in listed if not are_several(source, part.rows[held == name])]
            common = [name for name in unlisted if are_several(source, part.rows[held == name])]
            guesses = match_values(common, listed)
            guesses = {name: new for name, new in guesses.items() if new in unused}
            # With M for male, half of a column is lost although its F is listed.
            is_renamed = 10 * np.isin(held, list(guesses)).sum() > (held != "").sum()
            if not (is_renamed or _is_most(outside.sum(), (held != "").sum())):
                continue
            if not are_several(source, part.rows[outside]):
                continue
            remedy = Remedy(("categories", feature.name), unlisted)
            if guesses:
                remedy = Remedy((*part.path(place), "values"), guesses)
            problem = (
                f"has {outside.sum():,} values in {feature}{part.where} that data.categories "
                f"({listing(listed)}) lacks: {listing(unlisted, most=5)}. They would count as "
                "missing. Say which is which under the column's `values` in data.map, or list them."
            )
            yield _stop(source, feature, problem, "data.categories", [remedy])
            break


def check_bounds_fit(source: ParsedSource) -> Iterator[Finding]:
    """Under a backbone, bounds are for its features, and those of image files are a window."""
    bounds = {naming.column_key(name): ends for name, ends in source.options.bounds.items()}
    if not bounds or not source.decode or source.dataset.x.dtype == object:
        return
    if not (features := Features.of(source)):
        yield from _check_channels(source, bounds)
        return
    stops, sites = [], list(features.by_site())
    for place, feature in enumerate(features.inputs):
        ends = bounds.get(feature.key, bounds.get(EVERY_INPUT))
        if not ends or feature.kind != "number" or not features.is_open(place):
            continue
        for part in (features, *sites):
            values = part.x[:, place]
            outside = _find_outside(values, *ends)
            filled = int(np.count_nonzero(~np.isnan(values)))
            if not (_is_most(outside.sum(), filled) and are_several(source, part.rows[outside])):
                continue
            problem = (
                f"has {outside.sum() / filled:.0%} of its values in {feature}{part.where} outside "
                f"data.bounds ({ends[0]:g} to {ends[1]:g}), which would all be clipped. Widen the "
                "bounds, or if the unit differs, "
                + ("give the column a `factor` in data.map." if source.table else "convert them.")
            )
            is_converted = part.entry(place).converts
            conversion = None if is_converted else _find_conversion(feature, values, ends)
            remedies = [Remedy(part.path(place), conversion)] if conversion else []
            stops.append(_stop(source, feature, problem, "data.bounds", remedies))
            break
    yield from stops


def _check_channels(source: ParsedSource, bounds: dict[str, list[float]]) -> Iterator[Finding]:
    x = np.asarray(source.dataset.x)
    sample = inputs_last(x[:: 1 + x.size // 10**6])
    for channel in range(sample.shape[-1]):
        if ends := bounds.get(str(channel), bounds.get(EVERY_INPUT)):
            # A black background is within any bounds, and says nothing of the rest.
            values = sample[..., channel][sample[..., channel] != 0]
            outside = _find_outside(values, *ends).sum()
            if _is_most(outside, values.size) and are_several(source, np.arange(len(x))):
                problem = (
                    f"has most of its pixels outside data.bounds ({ends[0]:g} to {ends[1]:g}), "
                    "which would all be clipped. Widen the bounds, or rescale the pixels."
                )
                yield _stop(source, Feature(PIXELS, PIXELS, (), ""), problem, "data.bounds", [])
                return


def _find_outside(values: NDArray[Any], low: float, high: float) -> NDArray[np.bool_]:
    outside: NDArray[np.bool_] = (values < low) | (values > high)
    # A marker may be 0 in most people, just under the lowest value that its test can detect.
    # Where hardly anyone has more, 0 is a placeholder unless that limit is very near it.
    is_measured = 10 * (values > 0).sum() > (values == 0).sum()
    is_marker = 0 < (20 if is_measured else 50) * low <= high
    return outside & (values != 0) if is_marker else outside


def _is_most(some: int, rows: int) -> bool:
    """Whether they are over half, by more than two standard errors."""
    return bool(2 * some - rows > 2 * np.sqrt(rows))


def _find_conversion(
    feature: Feature, values: NDArray[Any], ends: Sequence[float]
) -> dict[str, float] | None:
    """Wide bounds fit many factors, so only one that is usual for such a heading is offered."""
    values = values[~np.isnan(values)]
    fitting = [
        {"factor": factor, "offset": offset}
        for up, shift in usual_conversions(feature.key)
        for factor, offset in ((up, shift), (1 / up, -shift / up))
        if _find_outside(factor * values + offset, *ends).mean() < 0.05
    ]
    if len(fitting) != 1:
        return None
    return {key: float(f"{value:.5g}") for key, value in fitting[0].items() if value}


def _stop(
    source: ParsedSource, feature: Feature, problem: str, key: str, remedies: list[Remedy]
) -> Stop:
    prefix = f"{source.dataset.origin} "
    return Stop(problem, "bad-values", key, feature.columns, remedies, prefix, subject=feature.name)
