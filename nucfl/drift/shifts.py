"""The changes in a column that make predictions wrong, as opposed to another kind of patient.

Sites honestly differ, and a file may hold only the oldest or the sickest. So a column that has
merely moved is not enough: it must hold values that training did not, or be put right by a known
conversion or by a swap. Each share and chance must pass its limit by `ERRORS` standard errors.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Mask
from nucfl.data.checks.code_evidence import USUAL_CODES
from nucfl.data.checks.units import usual_conversions
from nucfl.data.dictionary.answers import is_no_answer, match_values
from nucfl.data.schema.naming import is_number
from nucfl.data.schema.schema import Schema
from nucfl.drift.expected import Expected
from nucfl.drift.sample import FEWEST_COMPARED, Sample, bound_share
from nucfl.drift.wording import word_gaps, word_number, word_sample, word_values
from nucfl.errors import listing

ERRORS = 3.5
# The chance that a value exceeds the reference's. No real hospital has passed the first. The
# second is enough where the usual conversion of that measurement brings it back to the middle.
HONEST_CHANCE, _CONVERTED_CHANCE = 0.91, 0.75
CHANCE_DEVIATION = 0.28  # of one person's part in that chance, on the arcsine scale
_MANY_OUTSIDE, _SOME_OUTSIDE, _NEARLY_ALL = 0.25, 0.1, 0.9
# A model that saw many gaps in a column has learnt to do without it.
_FEW_GAPS, _MANY_GAPS = 0.1, 0.4
_CODE_SHARE, _FEWEST_HOLDERS = 0.01, 5
# The factor by which an image's values are too large, or too small. A sensor at rest is far
# quieter than the average, which no picture is.
_PICTURE_FACTORS, _ARRAY_FACTORS = (3, 3), (6, 30)


@dataclass(frozen=True)
class Shift:
    name: str
    problem: str  # it follows the column's name, and has both sides' figures
    entry: Mapping[str, Any] = field(default_factory=dict)  # of data.map, where that is plain
    key: str = ""  # otherwise, the key of that entry which a person must fill in
    empties: bool = False  # the entry leaves the column mostly empty
    is_minor: bool = False  # it is told beside others, but stops no file by itself


def _exceeds(hits: float, people: int, limit: float) -> bool:
    return people >= FEWEST_COMPARED and bound_share(hits / people, people, ERRORS)[0] > limit


def check_gaps(own: Expected, is_blank: Mask, may_be_sparse: bool) -> Iterator[Shift]:
    """Most rows had a value in training, and over half of those values are gone.

    With `may_be_sparse`, the gaps that it had may have been all of one site's values.
    """
    if own.missing is None or own.missing > 0.55:
        return
    learnt = max(own.missing, (own.federation or own).missing or 0)
    if _exceeds(is_blank.sum(), len(is_blank), (1 + own.missing) / 2):
        yield Shift(
            own.name,
            f"is empty in {is_blank.mean():.0%} of the rows, against {word_gaps(own)} before",
            is_minor=learnt > (_FEW_GAPS if may_be_sparse else _MANY_GAPS),
        )


def check_categories(own: Expected, codes: Floats, names: NDArray[Any]) -> Iterator[Shift]:
    """`names` has each row's category if the model lacks it."""
    assert own.column
    unknown, known = sorted({*names} - {""}), own.column.categories
    lost, filled = int((names != "").sum()), int(((names != "") | ~np.isnan(codes)).sum())
    held = [name for name, code in zip(known, own.column.codes, strict=True) if code in codes]
    if not unknown or (own.federation and own.missing is not None and own.missing >= 0.5):
        return
    blanks = [name for name in unknown if is_no_answer(name)]
    answers = [name for name in unknown if name not in blanks]
    values = match_values(answers, known) or _match_numbers(answers, held, known)
    # A category of its own is no fault. One that has taken a known category's place is.
    takes_place = bool(values) and not {*values.values()} <= {*held}
    is_recoded = takes_place and lost >= _FEWEST_HOLDERS and _exceeds(lost, filled, _CODE_SHARE)
    if not (is_recoded or (lost > _NEARLY_ALL * filled and _exceeds(lost, filled, 0.5))):
        return
    entry = {"values": values} | ({"missing": blanks} if blanks else {}) if values else {}
    yield Shift(
        own.name,
        f"has {listing(unknown, most=5)} in {lost / filled:.0%} of its values, where the model "
        f"knows {listing(known, most=8)}",
        entry,
        "values",
    )


def _match_numbers(unknown: list[str], held: list[str], known: list[str]) -> dict[str, str]:
    """Codes that count from 0 where the model's count from 1, or the reverse."""
    names = [*unknown, *held]
    if len(names) != len(known) or not all(map(is_number, [*names, *known])):
        return {}
    own, wanted = sorted(names, key=float), sorted(known, key=float)
    steps = {float(a) - float(b) for a, b in zip(own, wanted, strict=True)}
    return dict(zip(own, wanted, strict=True)) if steps in ({1}, {-1}) else {}


def check_numbers(own: Expected, values: Floats) -> Iterator[Shift]:
    """`values` has NaN for a gap."""
    rows, values = len(values), values[~np.isnan(values)]
    if len(values) < FEWEST_COMPARED or not own.is_used:
        return
    own = own.allow_signs(values)
    if shift := _find_other_coding(own, values):
        yield shift
        return
    if codes := _find_missing_codes(own, values):
        is_code = np.isin(values.astype(np.float32), np.array(codes, np.float32))
        problem = (
            f"is {listing(map(word_number, codes))} in {is_code.mean():.0%} of its values, which "
            f"may stand for a missing one: before, it had {word_values(own)}"
        )
        values = values[~is_code]
        yield Shift(own.name, problem, {"missing": codes}, empties=2 * len(values) < rows)
    if len(values) >= FEWEST_COMPARED and (shift := _find_other_unit(own, values)):
        yield shift


def _find_other_coding(own: Expected, values: Floats) -> Shift | None:
    """A scale that has moved by one step: one end is new, the other is gone, and its mean fits."""
    if not own.scale or own.mean is None or (values % 1).any():
        return None
    (low, high), seen = own.scale, np.unique(values)
    for step, end in ((1, high), (-1, low)):
        moved, holders = values - step, int((values == end + step).sum())
        fits = low <= moved.min() and moved.max() <= high and holders >= _FEWEST_HOLDERS
        # A sick ward lacks a scale's low end too, but a flag has no third value.
        is_near = own.flag is not None or abs(moved.mean() - own.mean) < own.deviation / 2
        if fits and is_near and _exceeds(holders, len(values), _CODE_SHARE):
            problem = f"has {listing(map(word_number, seen))}, where it had {word_values(own)}"
            # Which of two codes is which is not to be guessed: 1 and 2 may be yes and no.
            return Shift(own.name, f"looks coded in another way: it {problem}", key="values")
    return None


def _find_missing_codes(own: Expected, values: Floats) -> list[float]:
    distinct, holders = np.unique_counts(values[own.is_outside(values)].astype(np.float32))
    low, high = own.range
    codes = []
    for value, count in zip(distinct, holders.tolist(), strict=True):
        is_far = not 2 * low - high <= value <= 2 * high - low
        is_code = float(value) in USUAL_CODES or (is_far and 2 * count > holders.sum())
        # The floors hide a rare value, such as a pulse of 0, which a sick ward has more often.
        limit = (
            _CODE_SHARE if is_far or value < 0 else max(5 * _CODE_SHARE, 20 / max(own.people, 40))
        )
        # Amid many other values out of range, as in another unit, one that recurs is no code.
        is_alone = (
            count >= 3 * (holders.sum() - count) / len(distinct) and count > holders.sum() / 4
        )
        if (
            is_code
            and is_alone
            and count >= _FEWEST_HOLDERS
            and _exceeds(count, len(values), limit)
        ):
            codes.append(float(str(value)))
    rest = holders[~np.isin(distinct, np.array(codes, np.float32))].sum()
    return codes if 2 * rest < holders.sum() or rest < _SOME_OUTSIDE * len(values) else []


def _find_other_unit(own: Expected, values: Floats) -> Shift | None:
    chance, outside = own.rank(values), int(own.is_outside(values).sum())
    people = len(values) * own.people / (len(values) + own.people)
    angle = math.asin(math.sqrt(max(chance, 1 - chance)))
    least = math.sin(max(0, angle - ERRORS * CHANCE_DEVIATION / math.sqrt(people or 1e-9))) ** 2
    is_apart = least > HONEST_CHANCE and outside >= max(
        _FEWEST_HOLDERS, _SOME_OUTSIDE * len(values)
    )
    is_apart = is_apart or _exceeds(outside, len(values), _MANY_OUTSIDE)
    entry = _find_conversion(own, values) if is_apart or least > _CONVERTED_CHANCE else {}
    if not (is_apart or entry):
        return None
    if own.scale and not (values % 1).any():
        held = listing(map(word_number, np.unique(values)), most=8)
        problem = f"looks coded in another way: it has {held}, where it had {word_values(own)}"
        return Shift(own.name, problem, key="values")
    problem = f"it has {word_sample(values)}, where it had {word_values(own)}"
    return Shift(own.name, f"looks like another unit: {problem}", entry, "factor")


def _find_conversion(own: Expected, values: Floats) -> dict[str, float]:
    """The usual conversion of the measurement that the column's name says it holds, if it fits."""
    for up, start in usual_conversions(own.name) if own.mean is not None or own.bounds else ():
        for factor, offset in ((up, start), (1 / up, -start / up)):
            converted = factor * values + offset
            is_inside = own.is_outside(converted).mean() < _SOME_OUTSIDE
            if is_inside and abs(own.rank(converted) - 0.5) < _CONVERTED_CHANCE - 0.5:
                return {"factor": factor, "offset": offset}
    return {}


def check_pixels(schema: Schema, sample: Sample, is_known: bool) -> Iterator[str]:
    """Most images are on another scale. Without `is_known`, the schema's moments are no guide."""
    assert sample.pixels is not None
    low, high, size = sample.pixels.T
    white = {"0 to 1": 1, "0 to 255": 255}.get(schema.pixel_range or "")
    is_odd = (low < -0.25 * white) | (high > 2 * white) if white else np.zeros(len(size), bool)
    usual = math.sqrt(np.mean([m.mean**2 + m.squares / max(m.count, 1) for m in schema.moments]))
    if is_known and usual:
        larger, smaller = _PICTURE_FACTORS if white else _ARRAY_FACTORS
        # A blank image is referred by itself, and a dark one may still reach white somewhere.
        is_dim = (size < usual / smaller) & (high > low) & (high < (white or math.inf) / 2)
        is_odd |= (size > larger * usual) & (not white or usual * larger**2 < white) | is_dim
    if _exceeds(is_odd.sum(), len(is_odd), 0.5):
        ends = " to ".join(word_number(np.median(end)) for end in (low, high))
        before = [schema.pixel_range or "", f"a root mean square of {usual:.3g}" * is_known]
        yield (
            f"are on another scale: they run from {ends}, with a root mean square of "
            f"{np.median(size):.3g}, where training had {' and '.join(filter(None, before))}"
        )
