"""Two tests of whether a finished model has stopped being right: for drift, and of a guarantee.

The test for drift needs no labels. Each class's probability gets a two-sample Kolmogorov-Smirnov
test against held-out rows, with Bonferroni's correction over the classes (Rabanser et al. 2019).
Each file spends a share of the level, so all the looks together stay within it, and with them the
chance of a holdout that is unlucky enough to alarm again and again.

The test of a guaranteed rate of misses is valid however often it is looked at. Its evidence is an
e-process: a mixture of likelihood ratios, each for a higher rate that began at one of the looks.
While the guarantee holds its mean is at most 1, so by Ville's inequality the chance that it ever
reaches 1 / level is at most that level.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.blocks import identify_people
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.merging import Cuts
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, UnansweredError, are_counts

# Lower edges of the cells, in even steps of log-odds. Stored histograms depend on them.
EDGES = np.concatenate([[0.0], 1 / (1 + np.exp(-np.linspace(-16, 16, 161)))])
# With many rows a harmless difference is significant, so an alarm also needs this distance.
LEAST_DISTANCE = 0.1
# Each higher rate lies this far along the way from the guaranteed rate to 1.
_EXCESSES = np.array([0.02, 0.05, 0.1, 0.2, 0.4])


class Drift(BaseModel):
    alarm: bool
    differs: bool  # it raises no alarm where the held-out rows are a mix of sites
    distance: float  # the largest gap between the two samples' cumulative shares, in any class
    limit: float  # the distance from which these numbers of rows differ
    most_changed: str  # the class that has that gap
    held_out_rows: int
    rows: int


def output_histograms(probs: Floats) -> Floats:
    """Count the rows by each class's probability, as classes x cells."""
    cells = np.searchsorted(EDGES, probs.T, side="right") - 1
    return np.array([np.bincount(row, minlength=len(EDGES)) for row in cells], dtype=np.float64)


def pack_histograms(counts: Floats) -> list[dict[int, int]]:
    """Keep only the cells that hold rows, since most hold none."""
    return [{int(cell): int(row[cell]) for cell in np.flatnonzero(row)} for row in counts]


def unpack_histograms(packed: list[dict[int, int]]) -> Floats:
    return np.array([[row.get(cell, 0) for cell in range(len(EDGES))] for row in packed], float)


def bound_histograms(counts: Floats, floor: int) -> tuple[Floats, Floats]:
    """Two `output_histograms` of blocks: with each moved down to its start, and up to its end.

    The rows' own cumulative shares lie between the two. A block starts where the one below it ends,
    and the outer ones reach the ends of the scale, so that no site's extreme output is shown.
    """
    if floor <= 1:
        return counts, counts
    rows, running = round(counts[0].sum()), counts.cumsum(1)
    blocks = max(1, rows // floor)
    ends = -(-np.arange(blocks + 1) * rows // blocks)
    inner = np.array([np.searchsorted(own, ends[1:-1]) for own in running])
    low = np.pad(inner, ((0, 0), (1, 0)))
    high = np.pad(inner, ((0, 0), (0, 1)), constant_values=len(EDGES) - 1)
    lows, highs = ([np.bincount(own, np.diff(ends), len(EDGES)) for own in c] for c in (low, high))
    return np.array(lows), np.array(highs)


def pack_reference(low: Floats, high: Floats, floor: int) -> dict[str, Any]:
    """The card's two bounds, widened until no cell or difference of them is under `floor` rows."""
    if floor > 1:
        most, least = low.cumsum(1), high.cumsum(1)
        for above, below in zip(most, least, strict=True):
            cuts = Cuts(below[-1], floor)
            for place in np.unique([below, above]).tolist():
                cuts.admit(place)
            places = np.array(cuts.places)
            above[:] = places[np.searchsorted(places, above)]
            below[:] = places[np.searchsorted(places, below, side="right") - 1]
        low, high = np.diff(most, prepend=0), np.diff(least, prepend=0)
    lower = None if np.array_equal(low, high) else pack_histograms(low)
    return {"held_out": pack_histograms(high), "held_out_low": lower}


def measure_drift(
    held_out: Floats,
    new: Floats,
    level: float,
    classes: Sequence[str],
    low: Floats | None = None,
) -> Drift:
    """Compare two `output_histograms`. Rows from one population alarm with chance under `level`.

    With `low`, the held-out rows are known to lie between that and `held_out`. The distance is then
    the least that they can have, so false alarms only become rarer.
    """
    old_rows, new_rows = held_out[0].sum(), new[0].sum()
    least, shares = held_out.cumsum(1) / old_rows, new.cumsum(1) / new_rows
    most = least if low is None else low.cumsum(1) / old_rows
    distances = np.maximum(least - shares, shares - most).max(1)
    tests = 1 if len(new) == 2 else len(new)  # one of two probabilities fixes the other
    significant = math.sqrt(math.log(2 * tests / level) * (1 / old_rows + 1 / new_rows) / 2)
    column, limit = int(distances[:tests].argmax()), max(significant, LEAST_DISTANCE)
    return Drift(
        alarm=bool(distances[column] >= limit),
        differs=bool(distances[column] >= limit),
        distance=distances[column],
        limit=limit,
        most_changed=classes[column],
        held_out_rows=round(old_rows),
        rows=round(new_rows),
    )


def first_of_each_group(predictions: Predictions) -> Labels:
    """The places of independent rows. The rows of a split are already in a random order."""
    if predictions.groups is None:
        return np.arange(len(predictions.labels))
    return np.unique(predictions.groups, return_index=True)[1]


class HoldoutOutputs(Query):
    """The outputs on held-out rows, for `nucfl monitor` and `nucfl adapt`. It reads no labels."""

    name = "outputs"
    wording = "histograms of the model's outputs on the holdout"
    reads = "every"  # new rows are compared with all of these, whether or not an outcome is known
    floored = "cells"

    calibrator: Calibrator

    def compute(self, predictions: Predictions) -> Arrays:
        rows = first_of_each_group(predictions)
        if predictions.floor > 1:
            rows = rows[np.unique(identify_people(predictions)[rows], return_index=True)[1]]
        probs = self.calibrator(predictions.logits[rows])
        low, high = bound_histograms(output_histograms(probs), predictions.floor)
        return {"counts": high, "low": low, "mass": probs.sum(0)}

    def shapes(self, classes: int) -> Shapes:
        return {"counts": (classes, len(EDGES)), "low": (classes, len(EDGES)), "mass": (classes,)}

    def count_people(self, total: Arrays) -> float:
        return float(total["counts"][0].sum())

    def is_possible(self, answer: Arrays) -> bool:
        counts, mass = np.concatenate([answer["counts"], answer["low"]]), answer["mass"]
        rows = counts.sum(1)
        agree = (rows == rows[0]).all() and abs(mass.sum() - rows[0]) <= 0.001 * rows[0]
        return are_counts(counts) and bool(rows[0] >= 1 and agree and mass.min() >= 0)


class EvaluationOutputs(HoldoutOutputs):
    """The same of the test rows, for a run that has no holdout."""

    name = "test-outputs"
    wording = "histograms of the model's outputs on the test rows"
    split = "test"


def describe_outputs(
    federation: Federation, calibrator: Calibrator, has_holdout: bool = True
) -> dict[str, Any]:
    """The model card's `class_mix` and `held_out`, or nothing where no site sends their sums."""
    query = (HoldoutOutputs if has_holdout else EvaluationOutputs)(calibrator=calibrator)
    try:
        sums = federation.sum(query).sums
    except UnansweredError:
        return {}  # the commands that need them say so
    mass = sums["mass"] + 1  # so that no class's share is 0
    return {
        "class_mix": (mass / mass.sum()).tolist(),
        "class_mix_rows": int(sums["counts"][0].sum()),
        **pack_reference(sums["low"], sums["counts"], federation.floor),
    }


@dataclass(frozen=True)
class MonitoredGuarantee:
    """A guarantee as a rate of misses, and how some new labelled rows fare under it."""

    name: str  # what a miss is; the history knows the guarantee by it
    guaranteed: float  # the rate of misses
    allowed: float  # the highest rate that does not break the guarantee
    level: float  # the chance that its test ever raises a false alarm
    applies: Mask
    missed: Mask

    def count(self, among: Mask) -> tuple[int, int]:
        """The misses among these rows, and the rows that the guarantee applies to."""
        applies = self.applies & among
        return int((self.missed & applies).sum()), int(applies.sum())


def log_evidence(looks: Iterable[tuple[int, int]], rate: float, earlier_looks: int = 0) -> float:
    """The log of the e-value against `rate`, after looks of (misses, rows) at different rows.

    Only each look's totals count, so a file sorted by class or site gives what a shuffled one does.
    To start again after an alarm, give the later looks alone and the number of `earlier_looks`.
    """
    from scipy.special import logsumexp

    higher = rate + (1 - rate) * _EXCESSES
    for_miss, for_hit = np.log(higher / rate), np.log1p(-_EXCESSES)
    wealth = np.full(len(higher), -np.inf)
    number = earlier_looks
    for misses, rows in looks:
        number += 1
        # These stakes add up to 1. Each begins a new bet, so a late change is found too.
        wealth = np.logaddexp(wealth, -math.log(number * (number + 1)))
        wealth += misses * for_miss + (rows - misses) * for_hit
    unstaked = -math.log(number + 1)
    return float(np.logaddexp(logsumexp(wealth) - math.log(len(higher)), unstaked))


def plausible_miss_rate(coverage: float, rows: int, level: float) -> float:
    """The rate of misses that a conformal threshold from `rows` rows exceeds with chance `level`.

    Coverage is guaranteed on average over holdouts. One holdout's threshold, the k-th largest of n
    scores, misses at a rate that follows Beta(n + 1 - k, k).
    """
    from scipy.special import betaincinv

    rank = math.ceil(round(coverage * (rows + 1), 9))
    if rank > rows:
        raise ValueError(f"{rows} rows support no threshold for a coverage of {coverage}")
    return float(betaincinv(rows + 1 - rank, rank, 1 - level))
