"""The statistics that tell a code for a missing value from a column's real values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.schema.naming import names_amount, names_vital

_WHOLE = [int(d * n + e) for n in range(1, 9) for d, e in ("99", "98", "97", "88", "77")]
_WHOLE += [int(d * n + e) for n in range(2, 9) for d, e in ("96", "66")]
_DECIMAL = [float(f"{d * n}.{d * m}") for d in "89" for n in range(1, 6) for m in (1, 2, 3)]
# The ends of integer types, and the fill values of scientific formats.
_FILLS = [2**15 - 1, 2**15, 2**16 - 1, 2**31, 9.96921e36, 3.4028235e38, 1e9, 1e10, 1e20, 1e30]
LONG_AS_WRITTEN = np.outer([1, -1], [*_WHOLE, *_DECIMAL, *_FILLS]).ravel()
LONG_CODES = LONG_AS_WRITTEN.astype(np.float32)
CODES = np.append(LONG_CODES, [*range(-9, 1), 7, 8, 9]).astype(np.float32)
USUAL_CODES, _IS_LONG = set(CODES.tolist()), set(LONG_CODES.tolist())

# The chance that an honest file is taken to hold a code. A single digit, or a number that is no
# usual code, needs stronger evidence than a 999 does.
_CHANCE = 0.01
_STRICT_CHANCE = 1e-5
_TAIL_ROWS = 30
_MANY_VALUES = 10
# How far 0 must lie from the others' median, in standard deviations of their nearer half.
_ZERO_DISTANCE = 4
_FAR = 3  # times the others' range, beyond which no value is a real one

Counts = NDArray[np.int64]
Numbers = NDArray[np.float64]


def find_codes(values: Numbers, counts: Counts, columns: int, key: str) -> list[float]:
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


def is_off_scale(column: NDArray[Any], y: NDArray[np.int64], scales: int) -> bool:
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
    is_real = ~np.isin(values, CODES)
    for place in np.flatnonzero((counts >= 10) & np.isin(values, LONG_CODES)):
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
