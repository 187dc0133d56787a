"""From the sites' summed tails to the federation's domain, and from that to a site's own."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.core import FEWEST_PUBLISHED, Arrays, Federation, UnansweredError
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema
from nucfl.domain.moments import guess_range, has_long_tail, infer_domain
from nucfl.domain.record import RARE_SHARE, Domain, Range, is_usual
from nucfl.domain.tails import (
    NEAR_ZERO,
    InputTails,
    Observed,
    find_edges,
    has_tails,
    list_measurements,
)

# A column is open-ended from this share of unnamed categories. Below it, referring them all costs
# little, and a new one is as likely to be a slip as a rarity.
_OPEN_SHARE = 0.02
# The share of ordinary rows that lie beyond one end of the ranges, if the tails are exponential.
_BEYOND = 1e-4
_LEAST_MARGIN = 1.5  # in deviations
# Values may pile up at 0 and yet go below it, so this is the most that the floor may have hidden.
_UNSEEN_SHARE = 0.02
_STRIDES = 3  # beyond the last people, each as long as their distance from the inner quantile


def learn_domain(federation: Federation, schema: Schema) -> Domain | None:
    """None where the schema alone must serve, as in a private run or under share = none."""
    if not has_tails(schema):
        return None
    try:
        total = federation.sum(InputTails(inputs=len(schema.moments)))
    except UnansweredError:
        return None
    sums, inferred, floor = total.sums, infer_domain(schema), federation.floor
    hidden = schema.min_rows * len(total.sites) if schema.min_rows > 1 else 0
    ranges = estimate_ranges(schema, sums["tails"], floor, hidden)
    learnt = Domain(
        ranges=inferred.ranges | schema.bounds | ranges,
        optional=schema.absent,
        fewest_inputs=inferred.fewest_inputs,
    ).union(_estimate_gaps(schema, sums, floor))
    # The schema's sums also cover the sites that did not answer.
    is_partial = is_usual(schema.rows - float(sums["rows"]), schema.rows)
    return learnt.union(inferred) if is_partial else learnt


def add_own_gaps(domain: Domain, rows: Observed, floor: int = 1) -> Domain:
    """For a model whose correction and thresholds are fitted on these rows, gaps and all."""
    return domain.union(_estimate_gaps(rows.schema, rows.count_gaps(1), floor))


def add_own_ranges(domain: Domain, rows: Observed, floor: int = 1) -> Domain:
    """For a model that trained on these rows. Only a range that leaves many of them out grows."""
    if not has_tails(rows.schema):
        return domain
    names, fewest, too_narrow = rows.schema.input_names, max(floor, FEWEST_PUBLISHED), []
    for place in list_measurements(rows.schema):
        low, high = domain.ranges.get(names[place], (-math.inf, math.inf))
        if ((rows.raw[:, place] < low) | (rows.raw[:, place] > high)).sum() >= fewest:
            too_narrow.append(names[place])
    own = estimate_ranges(rows.schema, rows.count_tails(1), floor) if too_narrow else {}
    return domain.union(Domain(ranges={name: own[name] for name in too_narrow if name in own}))


def _estimate_gaps(schema: Schema, sums: Arrays, floor: int) -> Domain:
    people = float(sums["people"])

    def find_usual(counts: Floats, share: float = RARE_SHARE) -> list[bool]:
        return [n >= min(floor, people) and is_usual(n, people, share) for n in counts.tolist()]

    at_most = find_usual(sums["filled"].cumsum())
    return Domain(
        optional=list(compress(schema.input_names, find_usual(sums["lacking"]))),
        open_ended=list(compress(schema.input_names, find_usual(sums["unnamed"], _OPEN_SHARE))),
        fewest_inputs=max(1, at_most.index(True)) if any(at_most) else None,
    )


def estimate_ranges(schema: Schema, tails: Floats, floor: int, hidden: int = 0) -> dict[str, Range]:
    """The range of each measurement that has enough people, none of it about fewer than `floor`.

    `hidden` people at each end are known only to lie beyond their site's outermost block.
    """
    places, fewest, ranges = list_measurements(schema), max(floor, FEWEST_PUBLISHED), {}
    for place in places:
        moments, half = schema.moments[place], tails[place].sum(1).min()
        if half < 2 * fewest:
            continue
        edges, outer = find_edges(moments), min(max(fewest, hidden), half / 2)
        lower = _Tail.of(tails[place, 0], edges, fewest, outer)
        upper = _Tail.of(tails[place, 1], edges[::-1], fewest, outer)
        sign = -1 if moments.mean < 0 else 1
        rough_low, rough_high = sorted(sign * end for end in guess_range(moments))
        low = _find_low(lower, rough_low, moments, _BEYOND / len(places))
        high = upper.reach(rough_high, moments.deviation, _BEYOND / len(places))
        if hidden > half / 2:  # the sites are so small that their blocks hide the tails
            low, high = min(low, rough_low), max(high, rough_high)
        elif has_long_tail(moments):  # a few people may hold all of it
            high = max(high, rough_high)
        ranges[schema.input_names[place]] = (low, high) if sign > 0 else (-high, -low)
    return ranges


@dataclass(frozen=True)
class _Tail:
    """One end of an input, by two quantiles through which an exponential tail is drawn."""

    is_upper: bool
    end: float  # the far edge of the first cell by which the fewest people have been counted
    outer: float
    inner: float
    share: float  # of the people, beyond `outer`
    decay: float  # the log of how many times more lie beyond `inner`

    @classmethod
    def of(cls, counts: Floats, edges: Floats, fewest: int, outer: float) -> Self:
        """Both arrays run from that end toward the middle."""
        beyond, half = counts.cumsum(), counts.sum()
        edges = np.pad(edges, 1, mode="edge")

        def locate(people: float) -> float:
            cell = int(np.searchsorted(beyond, people))
            inside = (beyond[cell] - people) / counts[cell]
            return float(edges[cell + 1] + inside * (edges[cell] - edges[cell + 1]))

        inner = min(max(4 * outer, half / 5), half)
        end = float(edges[np.searchsorted(beyond, fewest)])
        share, decay = float(outer / half / 2), math.log(inner / outer)
        return cls(bool(edges[0] > edges[-1]), end, locate(outer), locate(inner), share, decay)

    def count_steps(self, share: float) -> float:
        """How many times the distance from `inner` to `outer` it takes to leave so few beyond."""
        return max(0, math.log(self.share / share) / self.decay)

    def extrapolate(self, share: float) -> float:
        return self.outer + (self.outer - self.inner) * self.count_steps(share)

    def reach(self, rough: float, deviation: float, share: float) -> float:
        """The limit that leaves `share` beyond it, and a margin at the least.

        Few people make a poor guess at a tail, so it goes past the `rough` limit only a little way.
        """
        outward = 1 if self.is_upper else -1
        furthest = max(outward * rough, outward * (self.end + _STRIDES * (self.end - self.inner)))
        guess = min(outward * self.extrapolate(share), furthest)
        return outward * max(guess, outward * self.end + _LEAST_MARGIN * deviation)


def _find_low(tail: _Tail, rough: float, moments: Moments, share: float) -> float:
    """Of an input whose mean is not negative."""
    deviation = moments.deviation
    low = tail.reach(rough, deviation, share)
    is_piled_at_zero = tail.inner <= abs(moments.mean) * NEAR_ZERO and tail.share <= _UNSEEN_SHARE
    if tail.end < 0 or not (rough >= 0 or is_piled_at_zero or tail.extrapolate(RARE_SHARE) >= 0):
        return low
    # The values have one sign. A count that starts at 1 or 2 may yet be 0.
    if tail.end < np.clip(2, deviation / 2, deviation):
        return max(low, 0)
    # They keep clear of 0, so this tail is drawn through their logarithms.
    by_ratio = tail.outer * math.pow(tail.outer / tail.inner, tail.count_steps(share))
    return max(low, min(max(by_ratio, rough), tail.end / 2))
