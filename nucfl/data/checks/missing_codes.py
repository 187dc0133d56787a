"""Numbers such as 999 or -9 that stand for a missing value, and would be learnt as measurements."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.config.mapping import ColumnMap
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.checks import ParsedSource
from nucfl.data.checks.features import Features, are_several
from nucfl.data.findings import Finding, Mend, Note, Remedy, Stop
from nucfl.data.schema.naming import column_key, names_amount
from nucfl.errors import listing

_WHOLE = [int(d * n + e) for n in range(1, 9) for d, e in ("99", "98", "97", "88", "77")]
_WHOLE += [int(d * n + e) for n in range(2, 9) for d, e in ("96", "66")]
_DECIMAL = [float(f"{d * n}.{d * m}") for d in "89" for n in range(1, 6) for m in (1, 2, 3)]
# The ends of integer types, and the fill values of scientific formats.
_FILLS = [2**15 - 1, 2**15, 2**16 - 1, 2**31, 9.96921e36, 3.4028235e38, 1e9, 1e10, 1e20, 1e30]
_LONG = np.outer([1, -1], [*_WHOLE, *_DECIMAL, *_FILLS]).ravel().astype(np.float32)
_CODES = np.append(_LONG, [*range(-9, 1), 7, 8, 9]).astype(np.float32)
_IS_CODE, _IS_LONG = set(_CODES.tolist()), set(_LONG.tolist())

# The chance that an honest file is taken to hold a code. Counts often end in a single digit, so
# that needs stronger evidence than a 999 does.
_CHANCE = 0.01
_DIGIT_CHANCE = 1e-5
_TAIL_ROWS = 30
_MANY_VALUES = 10
# How far 0 must lie from the others' median, in standard deviations of their nearer half.
_ZERO_DISTANCE = 4
_MOST_LINES = 12

Counts = NDArray[np.int64]
Numbers = NDArray[np.float64]


class _Found(NamedTuple):
    place: int
    site: str | None
    codes: list[float]
    rows: NDArray[np.int64]


def check_missing_codes(source: ParsedSource) -> Iterator[Finding]:
    """A code of under 5 people is mended, so that no refusal turns on one person's having it."""
    if not (features := Features.of(source)):
        return
    if not source.table and (features.x.min(), features.x.max()) == (0, 255):
        return  # flattened pixels
    sites = list(features.by_site())
    found = list(_search(_without_constants(features, sites)))
    in_whole = {(each.place, code) for each in found for code in each.codes}
    for each in (each for site in sites for each in _search(site)):
        if any((each.place, code) not in in_whole for code in each.codes):
            found.append(each)
    if repeated := [each for each in found if are_several(source, each.rows)]:
        yield from _stop(features, repeated)
    elif found:
        yield _mend(features, found)


def find_codes(column: NDArray[Any], columns: int = 1, may_be_none: bool = False) -> list[float]:
    """The values of one column, among so many, that look like codes and do not fit its others.

    With `may_be_none`, the column is an amount, of which 0 is an honest value.
    """
    distinct, counts = np.unique_counts(column[~np.isnan(column)])
    values = distinct.astype(np.float64)
    if len(values) < 3:  # two values are a flag, whatever they are
        return []
    codes = _beyond_gap(values, counts, columns, may_be_none)
    codes += [-code for code in _beyond_gap(-values[::-1], counts[::-1], columns, may_be_none, -1)]
    codes += _below_zero(values, counts)
    codes += [] if may_be_none else _spikes(values, counts)
    return sorted({code + 0.0 for code in codes})


def _beyond_gap(
    values: Numbers, counts: Counts, columns: int, may_be_none: bool, sign: int = 1
) -> list[float]:
    """The highest values, if they are codes beyond a gap that the others make improbable."""
    found: list[float] = []
    for first in range(len(values) - 1, 1, -1):
        if sign * values[first] not in _IS_CODE:
            break
        codes, rows = values[first:], int(counts[first:].sum())
        others, held = values[:first], counts[:first]
        if 0 in codes and (may_be_none or not _is_far_from_zero(others, held, counts[values == 0])):
            break
        # A few low readings may happen to be 88. A code is chosen to be impossibly large.
        if codes[0] < 0 and rows < FEWEST_PEOPLE:
            break
        limit = _DIGIT_CHANCE if codes[0] and np.abs(codes).max() <= 9 else _CHANCE
        if _chance_of_gap(others, held, codes, rows) < limit / columns:
            found = codes.tolist()
    return found


def _chance_of_gap(others: Numbers, counts: Counts, codes: Numbers, rows: int) -> float:
    """The chance of so wide a gap, if `rows` were only the end of the others' exponential tail.

    In such a tail, each spacing times the number of rows beyond it has one exponential law
    (Renyi), so the gap is held against the next spacings. A ceiling such as an age of 99 has many
    rows but no gap, and passes.
    """
    beyond = np.cumsum(counts[::-1])
    levels = int(np.searchsorted(beyond, min(_TAIL_ROWS, beyond[-1] / 2))) + 1
    levels = min(levels, len(others) - 1)
    spacings = -np.diff(others[::-1][: levels + 1])
    step = np.sort(spacings)[levels // 2]
    # Honest scales skip one value, as 4, 6 and 8 cylinders do.
    if codes[-1] - others[-1] <= 2 * step:
        return 1.0
    gap = max(codes[0] - others[-1] - step, 0)
    return float((1 + rows * gap / ((rows + beyond[:levels]) @ spacings)) ** -beyond[levels - 1])


def _is_far_from_zero(others: Numbers, counts: Counts, zeros: Counts) -> bool:
    """A true zero may lie beyond a gap too, so the others must be a measurement far from it."""
    if len(others) < _MANY_VALUES or zeros.sum() > counts.sum():
        return False
    sizes = np.repeat(np.abs(others), counts)[::-1]
    half, quarter = sizes[: len(sizes) // 2 + 1], sizes[: len(sizes) // 4 + 1]
    if quarter[-1] <= quarter[0]:
        return False
    distance = half[-1] / (np.sqrt(np.pi / 2) * (half[-1] - half.mean()))
    # Among thousands of patients, a few pressures of 0 are what the tail leads one to expect.
    expected = len(quarter) * np.exp(-quarter[-1] / (quarter[-1] - quarter.mean()))
    lower_bound = distance * (1 - 1.5 / np.sqrt(len(half)))
    return bool(lower_bound > _ZERO_DISTANCE and zeros.sum() > 50 * expected)


def _below_zero(values: Numbers, counts: Counts) -> list[float]:
    """Among counts or prices, -1 needs no gap: its sign sets it apart."""
    negatives = int(np.searchsorted(values, 0))
    codes, lowest = [float(value) for value in values[:negatives]], values[0]
    if not codes or negatives > len(values) - 2 or not _IS_CODE.issuperset(codes):
        return []
    if lowest in _IS_LONG and lowest < -10:
        return codes if all(code < -10 for code in codes) else codes[:1]
    if negatives == -lowest and values[negatives] == 0:
        # A scale may run through zero, and so may a tail, which thins out there.
        is_code = lowest == -1 and values[-1] > 2 and counts[0] ** 2 >= 10 * counts[1]
    else:
        is_code = lowest in (-1, -7, -8, -9) and values[-1] > 1
    return codes if is_code and counts[0] >= FEWEST_PEOPLE else []


def _spikes(values: Numbers, counts: Counts) -> list[float]:
    """A long code that some real values exceed is no ceiling, and towers over its neighbours."""
    found: list[float] = []
    for place in np.flatnonzero(counts[1:-1] >= 10) + 1:
        if (code := values[place]) not in _IS_LONG:
            continue
        near = slice(max(place - _MANY_VALUES, 0), place + _MANY_VALUES + 1)
        around = counts[near][~np.isin(values[near], _CODES)]
        outer = values[place + 1 :] if code > 0 else values[:place]
        further = (counts[place + 1 :] if code > 0 else counts[:place])[~np.isin(outer, _CODES)]
        # A pulse of 88 may be the usual reading, or what the gaps were filled with.
        is_far = abs(code) > 900 or 10 * further.sum() < counts.sum() - counts[place]
        if len(further) and is_far and len(around) >= _MANY_VALUES:
            found += [code] if counts[place] >= 10 * around.max() else []
    return found


def _search(features: Features) -> Iterator[_Found]:
    for place in _candidates(features).tolist():
        if features.is_doubtful_number(place):
            column = _as_in_file(features.x[:, place], features.entry(place))
            is_amount = names_amount(features.inputs[place].key)
            if codes := find_codes(column, len(features.inputs), is_amount):
                yield _Found(place, features.site, codes, features.rows[np.isin(column, codes)])


def _as_in_file(column: NDArray[Any], entry: ColumnMap) -> NDArray[np.float32]:
    """A code is known by its digits, which a change of unit has hidden."""
    if not entry.converts:
        return column.astype(np.float32)
    values = (column.astype(np.float64) - (entry.offset or 0)) / (entry.factor or 1)
    for code in _CODES[np.abs(_CODES) <= 2 * np.nanmax(np.abs(values), initial=0)]:
        values[np.abs(values - code) < 1e-5 + 2e-7 * abs(code)] = code
    return values.astype(np.float32)


def _candidates(features: Features) -> NDArray[np.int64]:
    """The columns worth a closer look, found for all at once because a table may have thousands."""
    ends = np.array([end.reduce(features.x) for end in (np.fmin, np.fmax)], np.float32)
    sample = features.x[features.sample(2000)]
    # A column that could not be read holds anything.
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(sample, dtype=np.float64))
        rows, total, squares = (sizes > 0).sum(0), sizes.sum(0), np.square(sizes).sum(0)
        is_off_zero = total**2 > 0.6 * rows * squares
    at_end = (np.isin(ends, _CODES) & ((ends != 0) | is_off_zero)).any(0)
    inside = np.isin(sample, _LONG).sum(0) >= 10 * len(sample) / len(features.x)
    options = features.source.options
    mapped = {column_key(n) for table in (options.map, *options.site_map.values()) for n in table}
    return np.flatnonzero(at_end | inside | [each.key in mapped for each in features.inputs])


def _without_constants(features: Features, sites: list[Features]) -> Features:
    """A value that fills a site's whole column is left to the comparison of sites."""
    x = features.x
    for site in sites:
        constant = np.flatnonzero(np.fmin.reduce(site.x) == np.fmax.reduce(site.x))
        if len(constant):
            x = x.copy() if x is features.x else x
            x[np.ix_(site.rows, constant)] = np.nan
    return replace(features, x=x)


def _mend(features: Features, found: list[_Found]) -> Finding:
    source = features.source
    counts = listing(f"{len(each.rows):,} in {features.inputs[each.place]}" for each in found)
    subject = "Values that look like codes for a missing value, and do not fit the others,"
    # Epsilon holds only if no row's values depend on other people's rows.
    if source.options.is_private:
        return Note(f"{subject} are kept, and clipping limits what they can do: {counts}.")
    # An array may be the caller's own.
    x = features.x if source.table else features.x.astype(np.float32)
    for each in found:
        x[each.rows, each.place] = np.nan
    source.dataset = replace(source.dataset, x=x)
    return Mend(f"{subject} count as missing: {counts}. data.confirm keeps a column's values.")


def _stop(features: Features, found: list[_Found]) -> Iterator[Stop]:
    """One message for all the columns. Each has a stop of its own, to carry its remedy."""
    by_place: dict[int, list[_Found]] = {}
    for each in found:
        by_place.setdefault(each.place, []).append(each)
    places = listing(
        f"{features.inputs[each.place]}{f' at {each.site}' if each.site else ''} "
        f"({' and '.join(map(str, _as_written(each.codes)))} in {len(each.rows):,} rows)"
        for each in found
    )
    advice = "Save them as NaN if they are."
    if features.source.table:
        advice = "If they are, list them under the column's `missing` in data.map."
    message = (
        "has values that do not fit the rest of their column, and look like codes for a missing "
        f"value: {places}. {advice}"
    )
    codes = sorted({code for each in found for code in each.codes})
    # data.missing is one line for a wide table, but must not erase another column's honest values.
    is_everywhere = len(by_place) > _MOST_LINES and (
        np.isin(features.x, codes).sum() == sum(len(each.rows) for each in found)
    )
    for place, own in by_place.items():
        feature, sites = features.inputs[place], {each.site for each in own}
        table = ("site_map", site) if len(sites) == 1 and (site := own[0].site) else ("map",)
        listed = _as_written(sorted({code for each in own for code in each.codes}))
        remedy = Remedy("missing" if is_everywhere else (*table, feature.name, "missing"), listed)
        yield Stop(
            message,
            "bad-values",
            "data.map" if feature.columns else "data.confirm",
            feature.columns,
            [remedy] if feature.columns else [],
            f"{features.source.dataset.origin} ",
            subject=feature.name,
        )


def _as_written(codes: list[float]) -> list[float]:
    """A float32 keeps seven digits, so 99.9 and 999999999 are given back their own."""
    exact = {float(np.float32(code)): code for code in (*_FILLS, *_DECIMAL, *_WHOLE[::-1])}
    written = [np.sign(code).item() * exact.get(abs(code), abs(code)) for code in codes]
    return [int(code) if code.is_integer() and abs(code) < 2**53 else code for code in written]
