"""Columns that look like another unit or coding at one site, judged from the scaling sums alone.

Honest sites differ a lot, so each rule looks for the sign of a mistake, not for a mere difference.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.findings import Finding, Note
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema, align_moments
from nucfl.errors import listing

_FEWEST_VALUES = 10
_MOST_FINDINGS = 8
Floats = NDArray[Any]
Flags = NDArray[Any]


def compare_columns(schema: Schema, descriptions: Mapping[str, Schema]) -> list[Finding]:
    """A finding for the labels, and for each column, that stand out at some sites."""
    found = _compare_classes(descriptions)
    if schema.backbone:  # its features have no units or codings that a site could mend
        return found
    width, sites = len(schema.moments), sorted(descriptions.items())
    aligned = {site: align_moments(schema, own, width) for site, own in sites}
    noun = "Channel" if schema.is_image else "Column"
    for place, name in enumerate(schema.input_names):
        by_site = {site: moments[place] for site, moments in aligned.items()}
        found += _compare_moments(f"{noun} {name}", by_site, bool(schema.columns))
    found += _compare_categories(descriptions)
    if (more := len(found) - _MOST_FINDINGS) > 0:
        found[_MOST_FINDINGS:] = [Note(f"{more} more columns stand out too.")]
    return found


def _compare_moments(
    name: str, by_site: Mapping[str, Moments], is_table: bool
) -> Iterator[Finding]:
    """Each site is compared with the median one."""
    sites = {site: own for site, own in by_site.items() if own.count >= _FEWEST_VALUES}
    if len(sites) < 2:
        return
    count, mean, squares = np.array([(m.count, m.mean, m.squares) for m in sites.values()]).T
    sd, names = np.sqrt(squares / count), np.array(list(sites))
    unnamed = np.ones(len(sites), bool)
    for cause, stands_out in _find_signs(count, mean, sd, is_table).items():
        if (odd := stands_out & unnamed).any():
            unnamed &= ~odd
            first, usual = odd.argmax(), ~stands_out
            others = listing(names[usual]) if usual.sum() <= 3 else "the other sites"
            yield Note(
                f"{name} at {listing(names[odd])} {cause}: its mean and SD are {mean[first]:.4g} "
                f"and {sd[first]:.3g}, against {np.median(mean[usual]):.4g} and "
                f"{np.median(sd[usual]):.3g} at {others}."
            )


def _find_signs(count: Floats, mean: Floats, sd: Floats, is_table: bool) -> dict[str, Flags]:
    """For each cause, the sites that show it. A site gets the first cause that fits."""
    usual_mean, usual_sd = _median(mean), _median(sd)
    distance = np.abs(mean - usual_mean)
    is_alone = distance > 10 * _median(distance)
    # A column that is mostly 0, such as a rare flag or a corner pixel, varies wildly between sites.
    is_dense = abs(usual_mean) > usual_sd / 2 > 0
    wider = (usual_sd > 0) & (sd > (8 if is_dense and is_table else 100) * _median(sd, 0.6))
    narrower = is_dense & (np.abs(mean) > sd / 2) & (8 * sd < usual_sd)
    in_proportion = np.abs(sd * usual_mean - usual_sd * mean) < np.abs(usual_sd * mean) / 2
    apart = is_dense & is_alone & (np.abs(mean) > 2 * sd) & (distance > 1.7 * (sd + usual_sd))
    return {
        "looks coded in another way": _has_other_two_codes(mean, sd)
        | (is_table & _is_off_by_one(count, mean, sd, distance)),
        "looks standardised already": is_table & _is_standardised(mean, sd),
        "never varies, so it may stand for a missing value (see data.missing)": is_table
        & _is_constant_and_far(mean, sd),
        "looks like another unit": (sd > 0) & (apart | ((wider | narrower) & in_proportion)),
        "may hold another unit, or a code for a missing value (see data.missing)": wider,
        "may hold a code for a missing value, such as 0, -9 or 9 (see data.missing)": is_table
        & (_has_values_near_zero(mean, sd) | _is_flag_with_strays(mean, sd)),
    }


def _has_two_codes(mean: Floats, sd: Floats) -> Flags:
    """Whether the values are two neighbouring whole numbers, whose mean fixes their variance."""
    low = np.floor(mean)
    return np.asarray((sd > 0) & np.isclose(sd**2, (mean - low) * (low + 1 - mean), rtol=1e-4))


def _is_flag_with_strays(mean: Floats, sd: Floats) -> Flags:
    """A site may write 9 for "not known", where the others use only 0 and 1, both often."""
    is_flag = _has_two_codes(mean, sd) & (sd > 0.25)
    return np.asarray((sd > 1.5) & (is_flag.mean() >= 0.5))


def _has_values_near_zero(mean: Floats, sd: Floats) -> Flags:
    """Some heights may be -9. One value that is mixed into the usual ones moves the mean and the
    variance together, which tells where it lies."""
    usual_mean, usual_sd = -_median(-mean), _median(sd)
    if not usual_mean > 4 * usual_sd > 0:
        return np.zeros(len(mean), bool)
    drop = np.maximum(usual_mean - mean, 1e-9 * usual_mean)
    mixed_in = usual_mean - drop - (sd**2 - usual_sd**2) / drop
    return np.asarray((sd > 3 * usual_sd) & (np.abs(mixed_in) < usual_mean / 4))


def _has_other_two_codes(mean: Floats, sd: Floats) -> Flags:
    """A site may use 1 and 2, where the others use 0 and 1."""
    low, has_two = np.floor(mean), _has_two_codes(mean, sd)
    signs = (sd > 0) & np.isclose(mean**2 + sd**2, 1, rtol=1e-4)  # -1 and 1
    shifted = has_two & (has_two.mean() > 0.5) & (low != _median(low))
    return np.asarray(shifted | (signs & (has_two.mean() >= 0.5)))


def _is_standardised(mean: Floats, sd: Floats) -> Flags:
    """A site may hold z-scores, where the others' values all lie well above 0."""
    standard = (np.abs(mean) < 0.3) & (np.abs(sd - 1) < 0.25)
    positive = mean > np.maximum(3, 2 * sd)
    return np.asarray(standard & (positive.mean() >= 0.5))


def _is_off_by_one(count: Floats, mean: Floats, sd: Floats, distance: Floats) -> Flags:
    """A site may use the grades 1 to 4, where the others use 0 to 3 and agree closely."""
    sums = np.stack([count * mean, count * (sd**2 + mean**2)])
    are_grades = (np.abs(sums - sums.round()) < 1e-3).all() and _median(sd) < 1.5
    others_agree = len(distance) > 2 and np.sort(distance)[-2] < 0.25
    same_spread = np.abs(sd - _median(sd)) < _median(sd) / 3
    shifted = same_spread & (count >= 50) & (np.abs(distance - 1) < 0.3)
    return np.asarray(shifted & (are_grades and others_agree))


def _is_constant_and_far(mean: Floats, sd: Floats) -> Flags:
    varies = sd > 0
    # A flag, such as sex at a maternity hospital, may honestly stay at one value.
    if varies.mean() < 0.5 or (usual_sd := np.median(sd[varies])) <= 0.5:
        return np.zeros(len(mean), bool)
    # Zero is the usual stand-in. Other sites' own zeros widen a pooled SD, so it need be less far.
    far = np.where(mean == 0, 2, 3.3) * usual_sd
    return np.asarray(~varies & (np.abs(mean - np.median(mean[varies])) > far))


def _median(values: Floats, quantile: float = 0.5) -> float:
    """The result is one of the values, so with two sites it is not halfway to the odd one."""
    return float(np.quantile(values, quantile, method="lower"))


def _compare_classes(descriptions: Mapping[str, Schema]) -> list[Finding]:
    """One site may have as many classes as all the rest agree on, but other ones."""
    held = {site: tuple(sorted(own.classes)) for site, own in sorted(descriptions.items())}
    [(usual, times)] = Counter(held.values()).most_common(1)
    # Two sites may honestly share many classes between them.
    if times != len(held) - 1 or len(usual) < 2 or (times == 1 and len(usual) > 2):
        return []
    return [
        Note(
            f"The labels at {site} look coded in another way: it has {listing(own)}, where the "
            f"others have {listing(usual)}. If these name the same classes, merge them with "
            "data.label_map."
        )
        for site, own in held.items()
        if own != usual and len(own) == len(usual)
    ]


def _compare_categories(descriptions: Mapping[str, Schema]) -> Iterator[Finding]:
    """A site may have as many categories as most do, but other ones."""
    held: dict[str, dict[str, Sequence[str]]] = {}
    for site, own in sorted(descriptions.items()):
        for column in own.columns:
            if len(column.categories) > 1:
                held.setdefault(column.name, {})[site] = tuple(column.categories)
    for name, by_site in held.items():
        [(usual, times)] = Counter(by_site.values()).most_common(1)
        odd = {
            site: own
            for site, own in by_site.items()
            if not {*own} & {*usual}
            or (own != usual and len(own) == len(usual) and times == len(by_site) - 1)
        }
        if odd:
            yield Note(
                f"Column {name} at {listing(odd)} looks coded in another way: it holds "
                f"{listing(next(iter(odd.values())))}, where the others hold {listing(usual)}. If "
                "these are spellings of the same things, make them match."
            )
