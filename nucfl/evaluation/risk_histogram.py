"""The histogram of rows by predicted risk and outcome, and the queries that sum it over sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from pydantic import Field

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, Split, add_prefix, are_counts, select_prefix
from nucfl.evaluation.bins import are_pair_counts, find_groups
from nucfl.evaluation.intervals import Grouping, Interval, count_pairs, wilson_interval
from nucfl.evaluation.thresholds import EDGES

ALL_THRESHOLDS = np.arange(1, 100) / 100
MAIN_THRESHOLDS = np.array([1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90]) / 100
# These are lower edges. A measure at a threshold is exact, because every threshold is an edge.
RISK_EDGES = np.union1d(EDGES, ALL_THRESHOLDS)
_WIDEST_LOGIT = 16.0
# Pairs of rows are counted on coarser edges, every 0.5 in log-odds from -7 to 7, to stay small.
_BLOCK_EDGES = np.union1d(np.append(0.0, EDGES[181:462:10]), MAIN_THRESHOLDS)
_BLOCK_OF_CELL = np.searchsorted(_BLOCK_EDGES, RISK_EDGES, side="right") - 1
_BLOCKS = np.concatenate([_BLOCK_OF_CELL, _BLOCK_OF_CELL + len(_BLOCK_EDGES)])


def risk_shapes(grouped: bool) -> Shapes:
    shapes: Shapes = {"cells": (4, len(RISK_EDGES)), "losses": (2,)}
    return shapes | ({"pairs": (2 * len(_BLOCK_EDGES),) * 2} if grouped else {})


def sum_risks(risks: Floats, events: Mask, groups: Labels | None = None) -> dict[str, Floats]:
    """Sum the events, non-events, risks and log-odds in each cell, and the two losses."""
    cell = np.searchsorted(RISK_EDGES, risks, side="right") - 1
    with np.errstate(divide="ignore"):
        logits = (np.log(risks) - np.log1p(-risks)).clip(-_WIDEST_LOGIT, _WIDEST_LOGIT)
    weights = (events, ~events, risks, logits)
    log_loss = np.logaddexp(0, np.where(events, -logits, logits)).sum()
    sums = {
        "cells": np.array([np.bincount(cell, w, len(RISK_EDGES)) for w in weights], np.float64),
        "losses": np.array([np.square(risks - events).sum(), log_loss]),
    }
    if groups is not None:
        blocks = _BLOCKS[cell + len(RISK_EDGES) * ~events]
        sums["pairs"] = count_pairs(blocks, groups, 2 * len(_BLOCK_EDGES))
    return sums


@dataclass(frozen=True)
class RiskHistogram:
    """The occupied cells of `sum_risks`, lowest risk first."""

    edges: Floats
    events: Floats
    non_events: Floats
    risks: Floats  # the mean in each cell
    logits: Floats  # the mean in each cell
    grouping: Grouping

    @classmethod
    def from_sums(cls, sums: Mapping[str, Floats]) -> "RiskHistogram":
        rows = sums["cells"][:2].sum(0)
        used = rows > 0
        events, non_events, risks, logits = sums["cells"][:, used]
        counts = np.concatenate([events, non_events])
        grouping = Grouping(counts, sums.get("pairs"), _BLOCKS[np.tile(used, 2)])
        means = risks / rows[used], logits / rows[used]
        return cls(RISK_EDGES[used], events, non_events, *means, grouping)

    @cached_property
    def rows(self) -> Floats:
        return self.events + self.non_events

    @cached_property
    def is_event(self) -> Mask:
        """Every mask and influence lists the events' cells, and then the non-events'."""
        return np.repeat([True, False], len(self.edges))

    def count(self, cells: Mask) -> float:
        return float(self.grouping.counts @ cells)

    def share(self, hits: Mask, among: Mask) -> tuple[float | None, Interval | None]:
        """The share of the rows in `among` that are also in `hits`, and its interval."""
        if not (rows := self.count(among)):
            return None, None
        found = self.count(hits & among)
        inflation = self.grouping.inflation(hits.astype(np.float64), among)
        return found / rows, wilson_interval(found, rows, inflation)


def count_outcomes(sums: Mapping[str, Floats]) -> Floats:
    """Count the events and the non-events."""
    return np.asarray(sums["cells"][:2].sum(1))


def choose_withheld(sizes: Floats, fewest: float) -> list[int]:
    """Choose the levels to withhold. `sizes` is levels x the counts that must be large.

    The withheld levels' sum is the whole less the rest. So the next smallest levels join them,
    until there are two and their sum is large enough to be shown.
    """
    present = [int(at) for at in np.argsort(sizes.min(1), kind="stable") if sizes[at].any()]
    count = sum(sizes[at].min() < fewest for at in present)
    while 0 < count < len(present) and (count < 2 or sizes[present[:count]].sum(0).min() < fewest):
        count += 1
    return sorted(present[:count])


class Risks(Query):
    name = "risks"
    wording = "a histogram of the test rows' risks by outcome"
    split: ClassVar[Split] = "test"

    calibrator: Calibrator
    positive: int = Field(ge=0)
    grouped: bool = False

    def compute(self, predictions: Predictions) -> Arrays:
        risks = self.calibrator(predictions.logits)[:, self.positive]
        events = predictions.labels == self.positive
        return sum_risks(risks, events, find_groups(predictions, self.grouped))

    def shapes(self, classes: int) -> Shapes:
        return risk_shapes(self.grouped)

    def is_possible(self, answer: Arrays) -> bool:
        return _are_risks(answer) and bool(count_outcomes(answer).any())


class HoldoutRisks(Risks):
    name = "holdout-risks"
    wording = "a histogram of the holdout's risks by outcome"
    split = "calibration"


class SubgroupRisks(Risks):
    """The answer has one histogram for each level, under the level's place in `levels`."""

    name = "subgroup-risks"
    wording = "a histogram of the test rows' risks by outcome for each subgroup"

    column: str
    levels: list[str]

    def compute(self, predictions: Predictions) -> Arrays:
        risks = self.calibrator(predictions.logits)[:, self.positive]
        events, groups = predictions.labels == self.positive, find_groups(predictions, self.grouped)
        values = predictions.side_columns[self.column]
        sums: Arrays = {}
        for place, level in enumerate(self.levels):
            rows = values == level
            own = sum_risks(risks[rows], events[rows], None if groups is None else groups[rows])
            sums |= add_prefix(str(place), own)
        return sums | {"rows": np.array(float(len(events)))}

    def by_level(self, sums: Arrays) -> dict[str, Arrays]:
        return {level: select_prefix(str(place), sums) for place, level in enumerate(self.levels)}

    def shapes(self, classes: int) -> Shapes:
        shapes: Shapes = {}
        for place in range(len(self.levels)):
            shapes |= add_prefix(str(place), risk_shapes(self.grouped))
        return shapes | {"rows": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"]) and all(map(_are_risks, self.by_level(answer).values()))

    def suppress(self, answer: Arrays, min_rows: int) -> Arrays:
        """Small levels leave as zeros. Rows in none of the levels count as one more level."""
        sizes = [count_outcomes(sums).sum() for sums in self.by_level(answer).values()]
        sizes.append(answer["rows"] - sum(sizes))
        withheld = tuple(f"{p}/" for p in choose_withheld(np.array(sizes)[:, None], min_rows))
        return {k: np.zeros_like(v) if k.startswith(withheld) else v for k, v in answer.items()}


def _are_risks(sums: Arrays) -> bool:
    rows, (risks, logits) = sums["cells"][:2].sum(0), sums["cells"][2:]
    bounded = (risks >= 0) & (risks <= rows * 1.001) & (abs(logits) <= rows * 16.001)
    are_pairs = "pairs" not in sums or are_pair_counts(sums["pairs"], rows.sum())
    return are_counts(sums["cells"][:2]) and bool(bounded.all()) and are_pairs
