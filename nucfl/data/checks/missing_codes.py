"""Numbers such as 999 or -9 that stand for a missing value, and would be learnt as measurements."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.config.mapping import ColumnMap
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.checks import ParsedSource
from nucfl.data.checks.code_evidence import (
    _FAR,
    CODES,
    LONG_AS_WRITTEN,
    LONG_CODES,
    USUAL_CODES,
    find_codes,
    is_off_scale,
)
from nucfl.data.checks.features import Features, are_several
from nucfl.data.findings import Finding, Mend, Note, Remedy, Stop
from nucfl.data.schema.floors import word_count
from nucfl.data.schema.naming import column_key, is_number, names_vital
from nucfl.errors import listing

_MOST_LINES = 12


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


def _search(features: Features) -> Iterator[_Found]:
    source, width = features.source, len(features.inputs)
    scales = int((np.fmin.reduce(features.x) == -1).sum())
    for place in filter(features.is_doubtful_number, _candidates(features).tolist()):
        column = _as_in_file(features.x[:, place], features.entry(place))
        distinct, counts = np.unique_counts(column[~np.isnan(column)])
        if len(values := distinct.astype(np.float64)) < 3:  # two values are a flag
            continue
        codes = find_codes(values, counts, width, key := features.inputs[place].key)
        codes = [code for code in codes if not _is_result(features, place, code)]
        adjoins = codes == [-1] and 0 in values
        is_scale = adjoins and values[-1] <= 5 and not (values % 1).any()
        if is_scale and not is_off_scale(column, source.dataset.y[features.rows], scales or 1):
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
    for code in (*ends, *CODES[np.abs(CODES) <= 2 * np.abs(ends).max()]):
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
    is_suspect = np.isin(ends, CODES) | (recurs & ~(is_short_scale & (np.abs(ends) <= 6)))
    at_end = (is_suspect & ((ends != 0) | is_off_zero)).any(0)
    inside = np.isin(sample, LONG_CODES).sum(0) >= 10 * len(sample) / len(features.x)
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
    counts = listing(
        f"{word_count(len(each.rows))} in {features.inputs[each.place]}" for each in found
    )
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
    known = np.r_[LONG_AS_WRITTEN[::-1], own[np.isin(own.astype(np.float32), codes)]]
    exact = dict(zip(known.astype(np.float32).tolist(), known.tolist(), strict=True))
    written = [exact.get(code, float(str(np.float32(code)))) for code in codes]
    return [int(code) if code.is_integer() and abs(code) < 2**53 else code for code in written]
