"""Harrell's C-index within sites, with the variance of a U-statistic."""

from contextlib import suppress
from typing import ClassVar

import numpy as np

from nucfl.calibration.blocks import identify_people
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, Split, UnansweredError
from nucfl.evaluation.intervals import Z
from nucfl.evaluation.reference import Estimate
from nucfl.evaluation.survival import SurvivalMetrics

_PAIRS_PER_CHUNK = 2**22


class Concordance(Query):
    """A pair is of an event and a row that outlasted it. A tie in risk counts as half right."""

    name = "concordance"
    wording = "how many pairs of its test rows can be ranked by time, and how many the model ranks"
    split: ClassVar[Split] = "test"
    reads = "every"
    floored = "cells"

    def compute(self, predictions: Predictions) -> Arrays:
        assert predictions.outcomes is not None
        times, events = predictions.outcomes[:, 0], predictions.outcomes[:, 1] == 1
        scores, people = np.diff(predictions.logits)[:, 0], identify_people(predictions)
        by_row, cases = np.zeros((2, len(times))), np.flatnonzero(events)
        # The pairs of a few events would show those people's ranks.
        if (holders := len(np.unique(people[cases]))) < predictions.floor:
            cases, holders = cases[:0], 0
        for own in np.array_split(cases, 1 + len(cases) * len(times) // _PAIRS_PER_CHUNK):
            first = times[own, None]
            pairs = (times > first) | ((times == first) & ~events)
            for total, counted in zip(
                by_row, (pairs * (1 + np.sign(scores[own, None] - scores)) / 2, pairs), strict=True
            ):
                total += counted.sum(0)
                total[own] += counted.sum(1)
        by_person = np.array([np.bincount(people, own) for own in by_row])
        sums = {"pairs": by_person.sum(1) / 2, "products": by_person @ by_person.T}
        return sums | {"cases": np.array(float(holders))}

    def shapes(self, classes: int) -> Shapes:
        return {"pairs": (2,), "products": (2, 2), "cases": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return bool(0 <= answer["pairs"][0] <= answer["pairs"][1] and answer["cases"] >= 0)


def estimate_concordance(sums: Arrays, floor: int = 1) -> Estimate | None:
    """The interval is symmetric in log-odds."""
    from scipy.special import expit, logit

    right, pairs = sums["pairs"].tolist()
    if not 0 < right < pairs or sums["cases"] < max(floor, 2):
        return None
    value = right / pairs
    contrast = np.array([1, -value])
    error = np.sqrt(max(0, contrast @ sums["products"] @ contrast)) / pairs
    low, high = expit(logit(value) + np.array([-Z, Z]) * error / (value * (1 - value))).tolist()
    return Estimate(value=value, interval=(low, high))


def measure_concordance(federation: Federation) -> SurvivalMetrics:
    found, by_site = SurvivalMetrics(), dict[str, Arrays]()
    with suppress(UnansweredError):  # the other metrics have said why
        total = federation.sum(Concordance(), by_site.__setitem__)
        found.c_index = estimate_concordance(total.sums, federation.floor)
    for name, sums in by_site.items() if len(by_site) > 1 else ():
        if own := estimate_concordance(sums, federation.floor):
            found.site_c_indices[name] = own
    return found
