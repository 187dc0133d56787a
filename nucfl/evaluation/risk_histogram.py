"""The histogram of rows by predicted risk and outcome, and the queries that sum it over sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from pydantic import Field

from nucfl.calibration.blocks import Blocks, Neighbours, count_people, weigh_rows
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, Split, add_prefix, are_counts, select_prefix
from nucfl.evaluation.bins import are_pair_counts, find_groups
from nucfl.evaluation.intervals import Grouping, Interval, count_pairs, wilson_interval
from nucfl.evaluation.scores import EDGES

ALL_THRESHOLDS = np.arange(1, 100) / 100
MAIN_THRESHOLDS = np.array([1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90]) / 100
# These are lower edges. A measure at a threshold is exact, because every threshold is an edge.
RISK_EDGES = np.union1d(EDGES, ALL_THRESHOLDS)
WIDEST_LOGIT = 16.0
# Pairs of rows are counted on coarser edges, every 0.5 in log-odds from -7 to 7, to stay small.
_BLOCK_EDGES = np.union1d(np.append(0.0, EDGES[181:462:10]), MAIN_THRESHOLDS)
_BLOCK_OF_CELL = np.searchsorted(_BLOCK_EDGES, RISK_EDGES, side="right") - 1
_BLOCKS = np.concatenate([_BLOCK_OF_CELL, _BLOCK_OF_CELL + len(_BLOCK_EDGES)])
# Where blocks hide more of the AUROC than this, most sites are a single block.
_MOST_LOST = 0.1


def risk_shapes(grouped: bool) -> Shapes:
    shapes: Shapes = {"cells": (4, len(RISK_EDGES)), "losses": (2,), "lost_ranks": (), "sites": ()}
    shapes |= {"people": RISK_EDGES.shape, "people_by_outcome": (2,)}
    return shapes | ({"pairs": (2 * len(_BLOCK_EDGES),) * 2} if grouped else {})


def sum_risks(
    risks: Floats,
    events: Mask,
    groups: Labels | None = None,
    blocks: Blocks | None = None,
    people: Labels | None = None,
    floor: int = 1,
    threshold: float | None = None,
) -> dict[str, Floats]:
    """Sum the events, non-events, risks and log-odds in each cell, and the two losses.

    `lost_ranks` is how much of the events' summed rank, as shares of the rows, the blocks hide.
    A `threshold` may lie inside a cell, so `beyond` has that cell's events, non-events and people
    that reach it.
    """
    with np.errstate(divide="ignore"):
        logits = (np.log(risks) - np.log1p(-risks)).clip(-WIDEST_LOGIT, WIDEST_LOGIT)
    people = np.arange(len(risks)) if people is None else people
    means = blocks.mean(risks) if blocks else risks
    cell = np.searchsorted(RISK_EDGES, means, side="right") - 1
    weights = (events, ~events, risks, logits)
    log_loss = np.logaddexp(0, np.where(events, -logits, logits)).sum()
    lost = 0.0 if means is risks else (_rank(risks) - _rank(means))[events].sum()
    sums = {
        "cells": np.array([np.bincount(cell, w, len(RISK_EDGES)) for w in weights], np.float64),
        "losses": np.array([np.square(risks - events).sum(), log_loss]),
        "lost_ranks": np.array(lost),
        "sites": np.array(float(len(risks) > 0)),
        "people": np.bincount(cell, weigh_rows(people), len(RISK_EDGES)).astype(np.float64),
        "people_by_outcome": count_people(people, ~events, 2),
    }
    if threshold is not None:
        beyond = (cell == _cell_of(threshold)) & (means >= threshold)
        parts = events, ~events, weigh_rows(people)
        sums["beyond"] = np.array([own[beyond].sum() for own in parts], np.float64)
    if groups is not None:
        places = _BLOCKS[cell + len(RISK_EDGES) * ~events]
        sums["pairs"] = count_pairs(places, groups, 2 * len(_BLOCK_EDGES), floor)
    return sums


def _cell_of(risk: float) -> int:
    return int(np.searchsorted(RISK_EDGES, risk, side="right")) - 1


def count_below(sums: Mapping[str, Floats], threshold: float) -> float:
    """The people under the threshold for which these sums were made."""
    return float(sums["people"][: _cell_of(threshold) + 1].sum() - sums["beyond"][2])


def _rank(values: Floats) -> Floats:
    """Each value's mid-rank, as a share of all."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return np.asarray(ranks / (2 * max(1, len(values))))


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
    def from_sums(
        cls, sums: Mapping[str, Floats], threshold: float | None = None
    ) -> "RiskHistogram":
        """With the `threshold` for which the sums were made, its cell is divided there."""
        cells, edges, blocks = sums["cells"], RISK_EDGES, _BLOCKS.reshape(2, -1)
        if threshold is not None and (rows := sums["beyond"][:2].sum()):
            at = _cell_of(threshold)
            upper = np.append(sums["beyond"][:2], cells[2:, at] * rows / cells[:2, at].sum())
            cells = np.insert(cells, at + 1, upper, axis=1)
            cells[:, at] -= upper
            edges = np.insert(edges, at + 1, threshold)
            blocks = np.insert(blocks, at + 1, blocks[:, at], axis=1)
        used = cells[:2].sum(0) > 0
        events, non_events, risks, logits = cells[:, used]
        counts, rows = np.concatenate([events, non_events]), events + non_events
        grouping = Grouping(counts, sums.get("pairs"), blocks[:, used].ravel())
        return cls(edges[used], events, non_events, risks / rows, logits / rows, grouping)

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


def lost_auroc(sums: Mapping[str, Floats]) -> float:
    """What blocks take from the AUROC. It is exact for one site."""
    outcomes = count_outcomes(sums)
    return float(sums["lost_ranks"] * outcomes.sum() / max(1, outcomes.prod()))


def is_coarse(sums: Mapping[str, Floats]) -> bool:
    """Whether the blocks mix such different risks that they cannot show how the model ranks."""
    return abs(lost_auroc(sums)) > _MOST_LOST


@dataclass(frozen=True)
class Headcount:
    """The people behind a histogram of risks. Each count is of so many people or more."""

    by_outcome: Floats
    below: Floats  # each of some thresholds, and last in all

    @classmethod
    def of(cls, sums: Mapping[str, Floats], thresholds: Floats = MAIN_THRESHOLDS) -> "Headcount":
        running = np.append(0, sums["people"].cumsum())
        below = running[np.searchsorted(RISK_EDGES, np.append(thresholds, np.inf))]
        return cls(sums["people_by_outcome"], below)


class Risks(Query):
    name = "risks"
    wording = "a histogram of the test rows' risks by outcome"
    split: ClassVar[Split] = "test"
    floored = "cells"

    calibrator: Calibrator
    positive: int = Field(ge=0)
    grouped: bool = False
    threshold: float | None = Field(default=None, ge=0, le=1)  # at which rows are flagged

    def compute(self, predictions: Predictions) -> Arrays:
        return self._sum_over(Neighbours(predictions, by_subgroup=self.split == "test"))(
            slice(None)
        )

    def _sum_over(self, neighbours: Neighbours) -> Callable[[Mask | slice], Arrays]:
        """A function that sums any rows which make up whole blocks."""
        predictions, index = neighbours.predictions, neighbours.of_class(self.positive).index
        risks = self.calibrator(predictions.logits)[:, self.positive]
        events, groups = predictions.labels == self.positive, find_groups(predictions, self.grouped)

        def sum_rows(rows: Mask | slice) -> Arrays:
            own = None if index is None else Blocks(np.unique(index[rows], return_inverse=True)[1])
            own_groups = None if groups is None else groups[rows]
            people, floor = neighbours.people[rows], predictions.floor
            return sum_risks(
                risks[rows], events[rows], own_groups, own, people, floor, self.threshold
            )

        return sum_rows

    def check_parameters(self, classes: int, inputs: int) -> None:
        super().check_parameters(classes, inputs)
        if self.positive >= classes:
            raise ValueError(f"there is no class {self.positive} among {classes}")

    def shapes(self, classes: int) -> Shapes:
        return risk_shapes(self.grouped) | ({} if self.threshold is None else {"beyond": (3,)})

    def is_possible(self, answer: Arrays) -> bool:
        if self.threshold is not None:
            beyond, whole = answer["beyond"][:2], answer["cells"][:2, _cell_of(self.threshold)]
            if not (are_counts(beyond) and (beyond <= whole).all()):
                return False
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
        """Under a floor, a level is made of the same whole blocks as the overall histogram."""
        sum_rows = self._sum_over(neighbours := Neighbours(predictions, by_subgroup=True))
        sums: Arrays = {"rows": np.array(float(len(predictions.labels)))}
        for place, level in enumerate(self.levels):
            sums |= add_prefix(str(place), sum_rows(neighbours.in_subgroup(self.column, level)))
        return sums

    def by_level(self, sums: Arrays) -> dict[str, Arrays]:
        return {level: select_prefix(str(place), sums) for place, level in enumerate(self.levels)}

    def shapes(self, classes: int) -> Shapes:
        shapes: Shapes = {}
        for place in range(len(self.levels)):
            shapes |= add_prefix(str(place), risk_shapes(self.grouped))
        return shapes | {"rows": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"]) and all(map(_are_risks, self.by_level(answer).values()))


def _are_risks(sums: Arrays) -> bool:
    rows, (risks, logits) = sums["cells"][:2].sum(0), sums["cells"][2:]
    bounded = (risks >= 0) & (risks <= rows * 1.001) & (abs(logits) <= rows * 16.001)
    are_pairs = "pairs" not in sums or are_pair_counts(sums["pairs"], rows.sum())
    return are_counts(sums["cells"][:2]) and bool(bounded.all()) and are_pairs
