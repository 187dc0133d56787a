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
from nucfl.data.schema.naming import column_key, is_number, names_amount, names_vital
from nucfl.errors import listing

_WHOLE = [int(d * n + e) for n in range(1, 9) for d, e in ("99", "98", "97", "88", "77")]
_WHOLE += [int(d * n + e) for n in range(2, 9) for d, e in ("96", "66")]
_DECIMAL = [float(f"{d * n}.{d * m}") for d in "89" for n in range(1, 6) for m in (1, 2, 3)]
# The ends of integer types, and the fill values of scientific formats.
_FILLS = [2**15 - 1, 2**15, 2**16 - 1, 2**31, 9.96921e36, 3.4028235e38, 1e9, 1e10, 1e20, 1e30]
_LONG_AS_WRITTEN = np.outer([1, -1], [*_WHOLE, *_DECIMAL, *_FILLS]).ravel()
_LONG = _LONG_AS_WRITTEN.astype(np.float32)
_CODES = np.append(_LONG, [*range(-9, 1), 7, 8, 9]).astype(np.float32)
USUAL_CODES, _IS_LONG = set(_CODES.tolist()), set(_LONG.tolist())

# The chance that an honest file is taken to hold a code. A single digit, or a number that is no
# usual code, needs stronger evidence than a 999 does.
_CHANCE = 0.01
_STRICT_CHANCE = 1e-5
_TAIL_ROWS = 30
_MANY_VALUES = 10
# How far 0 must lie from the others' median, in standard deviations of their nearer half.
_ZERO_DISTANCE = 4
_FAR = 3  # times the others' range, beyond which no value is a real one
_MOST_LINES = 12

Counts = NDArray[np.int64]
Numbers = NDArray[np.float64]


class _Found(NamedTuple):
    place: int
    site: str | None
    codes: list[float]
    rows: NDArray[np.int64]
    may_be_real: bool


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
        doubtful = {each.place for each in repeated if each.may_be_real}
        yield from _stop(features, [each for each in repeated if each.place not in doubtful], True)
        yield from _stop(features, [each for each in repeated if each.place in doubtful], False)
    elif found:
        yield _mend(features, found)


def _find_codes(values: Numbers, counts: Counts, columns: int, key: str) -> list[float]:
    """The distinct values of one column, among so many, that do not fit its others."""
    # Where most rows have 0, it more often means none.
    zero = _ZERO_DISTANCE * (2 if 2 * counts[values == 0].sum() > counts.sum() else 1)
    zero_distance = (
        np.inf if names_amount(key) else _ZERO_DISTANCE / 2 if names_vital(key) else zero
    )
    codes = _beyond_gap(values, counts, columns, zero_distance) + _below_zero(values, counts)
    codes += [-c for c in _beyond_gap(-values[::-1], counts[::-1], columns, zero_distance, -1)]
    codes += [] if names_amount(key) else _spikes(values, counts)
    return sorted({code + 0.0 for code in codes})


def _beyond_gap(
    values: Numbers, counts: Counts, columns: int, zero_distance: float, sign: int = 1
) -> list[float]:
    """The highest values, if they lie beyond a gap that the others make improbable."""
    found: list[float] = []
    unusual = 0
    for first in range(len(values) - 1, 1, -1):
        codes, rows = values[first:], int(counts[first:].sum())
        others, held = values[:first], counts[:first]
        is_usual, is_digits = sign * codes[0] in USUAL_CODES, np.abs(codes).max() <= 9
        unusual += not is_usual
        # A few low readings may happen to be 88. A code is chosen to be impossibly large.
        if unusual > 2 or (codes[0] < 0 and rows < FEWEST_PEOPLE):
            break
        if not is_usual and counts[first] < FEWEST_PEOPLE:
            break
        if 0 in codes and _distance_of_zero(others, held, counts[values == 0]) <= zero_distance:
            break
        if len(codes) > 1 and rows > held.sum() and (is_digits or unusual):
            break  # they are the scale itself, as Apgar scores of 7 to 9 are
        if others[0] == 0 and codes[-1] in (1, 100):
            break  # the top of a share that starts at 0
        # A few doses may be far apart, and so may a heavy tail's values, which all recur alike.
        far = np.ptp(others) * (0.5 if counts[first] >= 5 * np.median(held[-3:]) else _FAR)
        far = far if first >= _MANY_VALUES else 9 * np.abs(others).max()
        limit = _STRICT_CHANCE if unusual or (codes[0] and is_digits) else _CHANCE
        is_apart = not unusual or codes[0] - others[-1] > far
        if is_apart and _chance_of_gap(others, held, codes, rows) < limit / columns:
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


def _distance_of_zero(others: Numbers, counts: Counts, zeros: Counts) -> float:
    """A true zero may lie beyond a gap too, so the others must be a measurement far from it."""
    if len(others) < _MANY_VALUES:
        return 0
    sizes = np.repeat(np.abs(others), counts)[::-1]
    half, quarter = sizes[: len(sizes) // 2 + 1], sizes[: len(sizes) // 4 + 1]
    if quarter[-1] <= quarter[0]:
        return 0
    distance = half[-1] / (np.sqrt(np.pi / 2) * (half[-1] - half.mean()))
    # Among thousands of patients, a few pressures of 0 are what the tail leads one to expect.
    expected = len(quarter) * np.exp(-quarter[-1] / (quarter[-1] - quarter.mean()))
    lower_bound = distance * (1 - 1.5 / np.sqrt(len(half)))
    return float(lower_bound) if zeros.sum() > 50 * expected else 0


def _below_zero(values: Numbers, counts: Counts) -> list[float]:
    """Among counts or prices, -1 needs no gap: its sign sets it apart."""
    negatives = int(np.searchsorted(values, 0))
    codes, lowest = [float(value) for value in values[:negatives]], values[0]
    if not codes or negatives > len(values) - 2:
        return []
    is_lone = negatives == 1 and lowest % 1 == 0 and len(values) > _MANY_VALUES
    if is_lone and counts[0] >= FEWEST_PEOPLE and values[1] - lowest >= 2 * np.diff(values).min():
        return codes
    if not USUAL_CODES.issuperset(codes):
        return []
    if lowest in _IS_LONG and lowest < -10:
        return codes if all(code < -10 for code in codes) else codes[:1]
    if negatives == -lowest and values[negatives] == 0:
        # A scale may run through zero, and so may a tail, which thins out there.
        is_code = lowest == -1 and counts[0] ** 2 >= 10 * counts[1]
    else:
        is_code = lowest in (-1, -7, -8, -9) and values[-1] > 1
    return codes if is_code and counts[0] >= FEWEST_PEOPLE else []


def _is_off_scale(column: NDArray[Any], y: NDArray[np.int64], scales: int) -> bool:
    """Whether the labels at -1 are those of average rows, and not of the step before 0."""
    hits = y == np.bincount(y).argmax()
    x, known, own = column[column >= 0], hits[column >= 0], hits[column == -1]
    offsets, reach = x - x.mean(), 1 + x.mean()
    fall = reach * (offsets @ known) / (offsets @ offsets)
    excess, variance = own.mean() - known.mean(), 1 / len(own) + 1 / len(x)
    evidence = (excess + fall) ** 2 / (variance + reach**2 / (offsets @ offsets))
    # A scale's first step is seldom much rarer than both of the next, and a code usually is.
    odds = scales * (3 if 2 * len(own) < min((x == 0).sum(), (x == 1).sum()) else 20)
    return bool(evidence - excess**2 / variance > 2 * np.log(odds) * hits.var())


def _spikes(values: Numbers, counts: Counts) -> list[float]:
    """A long code needs no gap if it has far more rows than the others' tail leads up to."""
    found: list[float] = []
    is_real = ~np.isin(values, _CODES)
    for place in np.flatnonzero((counts >= 10) & np.isin(values, _LONG)):
        code, rows = values[place], counts[place]
        near = slice(max(place - _MANY_VALUES, 0), place + _MANY_VALUES + 1)
        if len(around := counts[near][is_real[near]]) < _MANY_VALUES // 2:
            continue
        real, held = np.sign(code) * values[is_real], counts[is_real]
        middle, further = np.median(np.repeat(real, held)), held[real > abs(code)].sum()
        # A pulse of 88 may be the usual reading, or what the gaps were filled with.
        is_far = abs(code) > 900 or 10 * further < held.sum()
        towers = further and len(around) >= _MANY_VALUES and rows >= 10 * around.max()
        # Even a heavy tail puts no more at a ceiling than a few times its last stretch before it.
        last = held[real > (middle + 3 * abs(code)) / 4].sum()
        is_beyond = (real > middle).sum() >= _MANY_VALUES and 5 * (last + 2) < rows < held.sum()
        found += [code.item()] if (is_far and towers) or is_beyond else []
    return found


def _search(features: Features) -> Iterator[_Found]:
    source, width = features.source, len(features.inputs)
    scales = int((np.fmin.reduce(features.x) == -1).sum())
    for place in filter(features.is_doubtful_number, _candidates(features).tolist()):
        column = _as_in_file(features.x[:, place], features.entry(place))
        distinct, counts = np.unique_counts(column[~np.isnan(column)])
        if len(values := distinct.astype(np.float64)) < 3:  # two values are a flag
            continue
        codes = _find_codes(values, counts, width, key := features.inputs[place].key)
        codes = [code for code in codes if not _is_result(features, place, code)]
        adjoins = codes == [-1] and 0 in values
        is_scale = adjoins and values[-1] <= 5 and not (values % 1).any()
        if is_scale and not _is_off_scale(column, source.dataset.y[features.rows], scales or 1):
            continue
        # One patient's outlier recurs in all of their rows.
        codes = [
            c for c in codes if c in USUAL_CODES or are_several(source, features.rows[column == c])
        ]
        if len(rows := features.rows[np.isin(column, codes)]):
            real = values[~np.isin(values, codes)]
            unusual = [code for code in codes if code not in USUAL_CODES]
            is_near = any(np.abs(real - code).min() <= _FAR * np.ptp(real) for code in unusual)
            # 0 mg of a drug looks just like a cholesterol of 0. Only the heading can tell.
            is_none, is_most = 0 in codes and not names_vital(key), 2 * len(rows) > counts.sum()
            # A round number at the top may be the highest that an assay can report.
            is_ceiling = any(code > 0 and code == float(f"{code:.1g}") for code in unusual)
            may_be_real = adjoins or is_near or is_none or is_most or is_ceiling
            yield _Found(place, features.site, codes, rows, may_be_real)


def _is_result(features: Features, place: int, code: float) -> bool:
    """Whether a number was a limit such as >1000, or a word that data.map gave this number."""
    if not (source := features.source).table:
        return False
    from nucfl.data.tables.numbers import is_limit

    cells, entry = source.inputs[place], features.entry(place)
    given = [float(value) for value in entry.values.values() if is_number(value)]
    return code in _as_in_file(np.r_[given, source.numbers[cells][is_limit(cells)], np.nan], entry)


def _as_in_file(column: NDArray[Any], entry: ColumnMap) -> NDArray[np.float32]:
    """A code is known by its digits, which a change of unit has hidden."""
    if not entry.converts:
        return column.astype(np.float32)
    values = (column.astype(np.float64) - (entry.offset or 0)) / (entry.factor or 1)
    ends = np.round([np.fmin.reduce(values), np.fmax.reduce(values)], 1)
    for code in (*ends, *_CODES[np.abs(_CODES) <= 2 * np.abs(ends).max()]):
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
        is_short_scale = ((sizes <= 6) & (sizes == sizes.round())).all(0)
    recurs = np.array([(features.x == end).sum(0) >= FEWEST_PEOPLE for end in ends])
    is_suspect = np.isin(ends, _CODES) | (recurs & ~(is_short_scale & (np.abs(ends) <= 6)))
    at_end = (is_suspect & ((ends != 0) | is_off_zero)).any(0)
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


def _stop(features: Features, found: list[_Found], is_plain: bool) -> Iterator[Stop]:
    """One message for all the columns. Each has a stop of its own, to carry its remedy."""
    by_place: dict[int, list[_Found]] = {}
    for each in found:
        by_place.setdefault(each.place, []).append(each)
    places = listing(
        f"{features.inputs[each.place]}{f' at {each.site}' if each.site else ''} "
        f"({' and '.join(map(str, _as_written(features, [each])))} in {len(each.rows):,} rows)"
        for each in found
    )
    advice = "save them as NaN"
    if features.source.table:
        advice = "list them under the column's `missing` in data.map"
    message = f"and look like codes for a missing value: {places}. If they are, {advice}."
    if not is_plain:
        message = (
            f"but may be real: {places}. If they are answers, as 0 is for a drug that was not "
            f"given, list the column in data.confirm. If they mean that nothing is known, {advice}."
        )
    codes = sorted({code for each in found for code in each.codes})
    # data.missing is one line for a wide table, but must not erase another column's honest values.
    is_everywhere = len(by_place) > _MOST_LINES and (
        np.isin(features.x, codes).sum() == sum(len(each.rows) for each in found)
    )
    for place, own in by_place.items():
        feature, sites = features.inputs[place], {each.site for each in own}
        table = ("site_map", site) if len(sites) == 1 and (site := own[0].site) else ("map",)
        listed = _as_written(features, own)
        remedy = Remedy("missing" if is_everywhere else (*table, feature.name, "missing"), listed)
        yield Stop(
            f"has values that do not fit the rest of their column, {message}",
            "bad-values",
            "data.map" if feature.columns else "data.confirm",
            feature.columns,
            [remedy] if feature.columns and is_plain else [],
            f"{features.source.dataset.origin} ",
            subject=feature.name,
        )


def _as_written(features: Features, found: list[_Found]) -> list[float]:
    """A float32 keeps seven digits, so 99.9 and 999999999 are given back their own."""
    source, codes = features.source, sorted({code for each in found for code in each.codes})
    own = source.numbers[source.inputs[found[0].place]] if source.table else np.empty(0)
    known = np.r_[_LONG_AS_WRITTEN[::-1], own[np.isin(own.astype(np.float32), codes)]]
    exact = dict(zip(known.astype(np.float32).tolist(), known.tolist(), strict=True))
    written = [exact.get(code, float(str(np.float32(code)))) for code in codes]
    return [int(code) if code.is_integer() and abs(code) < 2**53 else code for code in written]
