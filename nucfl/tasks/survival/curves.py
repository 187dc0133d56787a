"""Events and exposure in each interval: for the baseline hazard, and for Kaplan-Meier curves."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from nucfl.calibration.blocks import identify_people, total_people
from nucfl.calibration.metrics import Floats
from nucfl.calibration.query import Predictions, Query, Reading
from nucfl.core import Arrays, Federation, Shapes, Split, UnansweredError, are_counts
from nucfl.data.schema.outcome import MOST_INTERVALS
from nucfl.evaluation.intervals import Z
from nucfl.evaluation.survival import Curve
from nucfl.tasks.survival.censoring import split_intervals

_FEWEST_FOR_A_CURVE = 100  # people at a site
_FEWEST_FOR_A_SHAPE = 20  # events. With fewer, a baseline would show when each of them came
_PRIOR_EVENTS = 5  # at the federation's rate, in each interval of a site's own baseline


def sum_exposure(outcomes: Floats, grid: Sequence[float], rates: Floats) -> tuple[Floats, Floats]:
    """Each interval's events, and its exposure times `rates`. An event's interval counts half."""
    labels, weights = split_intervals(outcomes[:, 0], outcomes[:, 1] == 1, grid)
    return labels.sum(0), ((weights - labels / 2) * rates).sum(0)


class Exposure(Query):
    name = "exposure"
    wording = "its training rows' events and time at risk, in each interval of the agreed grid"
    split: ClassVar[Split] = "train"
    reads: ClassVar[Reading] = "outcomes"
    floored = "cells"
    blurred = None

    grid: list[float] = Field(min_length=1, max_length=MOST_INTERVALS)

    def compute(self, predictions: Predictions) -> Arrays:
        """An interval counts only if enough people begin it. Exposure is rounded, since its
        fractions would be the times of the few who were censored there."""
        outcomes, floor = predictions.outcomes, predictions.floor
        assert outcomes is not None
        rates = self._rates(predictions)
        events, exposure = sum_exposure(outcomes, self.grid, rates)
        last = np.zeros(int(total_people(predictions)))
        np.maximum.at(last, identify_people(predictions), outcomes[:, 0])
        is_kept = (last[:, None] > [-1, *self.grid[:-1]]).sum(0) >= floor
        if floor > 1:
            step = rates.mean() / 2
            exposure = np.round(exposure / step) * step
        sums = {"events": events * is_kept, "exposure": exposure * is_kept}
        return sums | {"people": total_people(predictions)}

    def _rates(self, predictions: Predictions) -> Floats:
        return np.ones(1)

    def shapes(self, classes: int) -> Shapes:
        return {"events": (len(self.grid),), "exposure": (len(self.grid),), "people": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["events"]) and bool((answer["exposure"] >= 0).all())


class BaselineExposure(Exposure):
    name = "baseline-exposure"
    wording = "for Cox's baseline, each interval's events and its time at risk times the hazard"
    reads = "every"
    is_update = True

    def _rates(self, predictions: Predictions) -> Floats:
        return np.asarray(np.exp(predictions.logits[:, :1].clip(-30, 30)))


def estimate_curves(
    federation: Federation, grid: list[float]
) -> tuple[Curve | None, dict[str, Curve]]:
    """Overall, and at each large site whose own sums the server sees."""
    by_site, floor = dict[str, Arrays](), federation.floor
    try:
        total = federation.sum(Exposure(grid=grid), by_site.__setitem__).sums
    except UnansweredError:
        return None, {}
    large = {name: own for name, own in by_site.items() if own["people"] >= _FEWEST_FOR_A_CURVE}
    curves = {
        name: kaplan_meier(own, grid, floor)
        for name, own in large.items()
        if by_site.keys() - {name}
    }
    for curve in curves.values() if floor > 1 else ():
        # Exact ones could be subtracted from the overall curve, to leave a small site's.
        curve.risks, curve.intervals = np.round(curve.risks, 2).tolist(), []
    return kaplan_meier(total, grid, floor), {
        name: own for name, own in curves.items() if own.times
    }


def kaplan_meier(sums: Arrays, grid: Sequence[float], floor: int = 1) -> Curve:
    """The actuarial form, which is exact where nobody is censored inside an interval.

    A time is shown only once `floor` more events have come since the last.
    """
    events, at_risk = sums["events"], sums["exposure"] + sums["events"] / 2
    hazards = (events / at_risk.clip(1e-9)).clip(max=1 - 1e-9)
    left = np.cumprod(1 - hazards)
    margins = Z * left * np.sqrt(np.cumsum(hazards / (1 - hazards) / at_risk.clip(1e-9)))
    curve, shown = Curve(times=[], risks=[]), 0.0
    for place, so_far in enumerate(events.cumsum().tolist()):
        if at_risk[place] and (floor == 1 or so_far - shown >= floor):
            risk, margin, shown = float(1 - left[place]), float(margins[place]), so_far
            curve.times.append(grid[place])
            curve.risks.append(risk)
            curve.intervals.append((max(0.0, risk - margin), min(1.0, risk + margin)))
    return curve


def fit_own_baseline(rows: Sequence[Predictions], grid: Sequence[float]) -> list[float]:
    """What a site adds to each interval's log hazard, beyond its own overall level."""
    filled = [each for each in rows if len(each.labels)]
    outcomes = np.concatenate([each.outcomes for each in filled if each.outcomes is not None])
    hazards = np.exp(np.concatenate([each.logits for each in filled]).clip(-30, 30))
    events, expected = sum_exposure(outcomes, grid, hazards)
    if events.sum() < _FEWEST_FOR_A_SHAPE:
        return []
    expected *= events.sum() / max(expected.sum(), 1e-30)
    # Two decimals are enough for a curve, and do not give the counts away.
    return list(np.log((events + _PRIOR_EVENTS) / (expected + _PRIOR_EVENTS)).round(2).tolist())
