"""Rows by their predicted risk and their outcome. Every clinical measure comes from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.evaluation.guarantees import EDGES
from nucfl.evaluation.intervals import Grouping, Interval, count_pairs, wilson_interval

ALL_THRESHOLDS = np.arange(1, 100) / 100
MAIN_THRESHOLDS = np.array([1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90]) / 100
# These are lower edges. A measure at a threshold is exact, because every threshold is an edge.
RISK_EDGES = np.union1d(EDGES, ALL_THRESHOLDS)
_WIDEST_LOGIT = 16.0
# Pairs of rows are counted on coarser edges, every 0.5 in log-odds from -7 to 7, to stay small.
_BLOCK_EDGES = np.union1d(np.append(0.0, EDGES[181:462:10]), MAIN_THRESHOLDS)
_BLOCK_OF_CELL = np.searchsorted(_BLOCK_EDGES, RISK_EDGES, side="right") - 1
_BLOCKS = np.concatenate([_BLOCK_OF_CELL, _BLOCK_OF_CELL + len(_BLOCK_EDGES)])


def risk_shapes(grouped: bool) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"cells": (4, len(RISK_EDGES)), "losses": (2,)}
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
        return cls(
            RISK_EDGES[used], events, non_events, risks / rows[used], logits / rows[used], grouping
        )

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
