"""What the table asks of the sites, with the sites' half, in the order in which it is asked."""

from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from nucfl.client.gate import Job, SiteRequest
from nucfl.client.rows import SiteRows
from nucfl.cohort.figures import list_own_figures
from nucfl.cohort.hiding import follow_margins, grade, hide_own, in_whole_blocks
from nucfl.cohort.layout import VIEWS, Layout, Mask
from nucfl.cohort.tally import Tally
from nucfl.core import Answer, Arrays, Shapes, are_counts, published_floor
from nucfl.errors import Fault, InputError
from nucfl.runtime.seeds import derive_rng

# A site answers several requests from one tally.
_TALLIES: WeakKeyDictionary[SiteRows, tuple[tuple[int, int], Tally, Mask]] = WeakKeyDictionary()


class _CohortRequest(SiteRequest):
    split = "all"
    floored = "cells"
    most_answers = 1

    floor: PositiveInt  # the fewest people behind a published figure
    groups: PositiveInt
    cells: PositiveInt

    def answer(self, job: Job) -> Answer:
        rows, floors = job.rows(), (max(self.floor, published_floor(job.floor)), job.floor)
        if rows not in _TALLIES or _TALLIES[rows][0] != floors:
            tally = Tally(rows, Layout(rows.plan.agreed, rows.plan.config, *floors))
            _TALLIES[rows] = floors, tally, hide_own(tally)
        _, tally, hidden = _TALLIES[rows]
        is_listed = all(cell < self.cells for cell in self._list_cells())
        if (self.groups, self.cells) != (tally.layout.groups, tally.layout.size) or not is_listed:
            problem = "The server asks for a table of the cohort that is not of the plan's schema."
            raise InputError(problem, public=Fault("bad-request"))
        if self.is_update and self.floor == 1 < job.floor:
            return Answer(withheld="the server would keep its total to no floor")
        return Answer(self._compute(tally, hidden.copy(), rows))

    def _list_cells(self) -> list[int]:
        """The cells that its parameters name."""
        return []

    def _compute(self, tally: Tally, hidden: Mask, rows: SiteRows) -> Arrays:
        raise NotImplementedError

    def _mark(self, cells: list[int]) -> Mask:
        return np.isin(np.arange(self.cells), cells)


class _PooledRequest(_CohortRequest):
    """The floor applies to its total, so a small site counts too."""

    is_update = True
    sent: ClassVar = "pooled"
    subject = "cohort"


class CohortBounds(_PooledRequest):
    """Lower bounds on each cell's people, from which the server tells what it may ask for."""

    name = "cohort-bounds"
    wording = (
        "for the table of the cohort, whether each cell holds nobody, too few people or enough, "
        "and whether a number has an outlier"
    )

    def shapes(self, classes: int) -> Shapes:
        by_group: Shapes = dict.fromkeys(("held", "least"), (self.groups, self.cells, VIEWS))
        by_group["wild"] = (self.groups, self.cells)
        return by_group | {"pooled": (self.cells, VIEWS), "far": (self.cells,), "offers": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return all(map(are_counts, answer.values()))

    def _compute(self, tally: Tally, hidden: Mask, rows: SiteRows) -> Arrays:
        layout, holders = tally.layout, tally.holders.copy()
        # A site of nearly one outcome could be subtracted from that outcome's column.
        people = holders[:, layout["size"].cells, :1]
        holders[1:] = np.minimum(holders[1:], (people[1:].sum(0) - people[1:]).clip(1))
        least = grade(holders, layout.floors, layout.floor)
        pooled = least[0] * in_whole_blocks(layout, hidden)[:, None]
        # An outlier's own site cannot hide it, so that site counts as too few.
        pooled[tally.outliers[0, :, 0]] = pooled[tally.outliers[0, :, 0]].clip(0, 1)
        sums = {"held": holders > 0, "least": least, "pooled": pooled}
        sums |= {"far": tally.outliers[0, :, 1], "wild": tally.outliers[..., 2]}
        sums["offers"] = ~hidden[layout["size"].cells.start]
        return {name: np.array(own, np.float64) for name, own in sums.items()}


class CohortOffer(_CohortRequest):
    name = "cohort-offer"
    wording = (
        "for the table of the cohort, which of its own cells it withholds, and which are large"
    )
    sent: ClassVar = "alone"

    # For each cell, the views in which any site has anyone, as bits.
    views: list[NonNegativeInt] = Field(default_factory=list)

    def check_parameters(self, classes: int, inputs: int) -> None:
        if len(self.views) != self.cells:
            raise ValueError(f"it has {self.cells} cells")

    def shapes(self, classes: int) -> Shapes:
        return dict.fromkeys(("hides", "large"), (self.cells,))

    def _compute(self, tally: Tally, hidden: Mask, rows: SiteRows) -> Arrays:
        if hidden[tally.layout["size"].cells.start]:
            return {}
        is_held = np.array(self.views)[:, None] >> np.arange(VIEWS) & 1
        is_large = (tally.holders[0] >= tally.layout.floors * is_held).all(1)
        is_large &= ~tally.outliers[0, :, 0]
        return {"hides": hidden.astype(np.float64), "large": is_large.astype(np.float64)}


class CohortTotal(_PooledRequest):
    name = "cohort-total"
    wording = (
        "for the table of the cohort, its part of the overall counts and sums of each input and "
        "split, also by outcome"
    )

    hidden: list[NonNegativeInt]  # the cells that the total must leave out
    hidden_by_outcome: list[NonNegativeInt]

    def shapes(self, classes: int) -> Shapes:
        return {"values": (self.groups, self.cells, 2)}

    def _list_cells(self) -> list[int]:
        return self.hidden + self.hidden_by_outcome

    def _compute(self, tally: Tally, hidden: Mask, rows: SiteRows) -> Arrays:
        layout, values = tally.layout, tally.values.copy()
        for group, own in enumerate(values):
            left_out = self._mark(self.hidden_by_outcome if group else self.hidden)
            for block in layout.inputs:
                # The cell before a number's moments counts the rows that lack it.
                if block.kind == "moments" and left_out[before := block.cells.start - 1]:
                    missing, people = own[before]
                    unseen = missing % layout.floor if people >= layout.floor else missing
                    # These rows stand in at one spread from the centre. Without noise, sums of
                    # whole numbers would still show how many they are.
                    rng = derive_rng(0, rows.secret, "cohort", group, block.place)
                    own[block.cells, 0] += [unseen, 0, unseen]
                    own[block.cells, 0][1:] += rng.normal(size=2) * (missing > 0)
            own[left_out] = 0
        # Only a size and the splits are given in people.
        values[:, layout["events"].cells.start :, 1] = 0
        return {"values": values}


class CohortColumn(_CohortRequest):
    name = "cohort-column"
    wording = (
        "for the table of the cohort, its own counts of each outcome, category, missing value and "
        "split, and each number's mean and SD"
    )
    sent: ClassVar = "alone"

    # What to withhold beside its unsafe cells: by site, and for a site with anyone in a cell.
    by_site: dict[str, list[NonNegativeInt]] = Field(default_factory=dict)
    by_cell: dict[NonNegativeInt, list[NonNegativeInt]] = Field(default_factory=dict)

    def shapes(self, classes: int) -> Shapes:
        return {"values": (self.cells, 2), "shown": (self.cells,)}

    def _list_cells(self) -> list[int]:
        return list(self.by_cell)

    def _compute(self, tally: Tally, hidden: Mask, rows: SiteRows) -> Arrays:
        held = (cells for cell, cells in self.by_cell.items() if tally.holders[0, cell].any())
        hidden |= self._mark([cell for cells in held for cell in cells])
        hidden = follow_margins(tally.layout, hidden | self._mark(self.by_site.get(rows.name, [])))
        if hidden.all():
            return {}
        values, shown = list_own_figures(tally, hidden)
        return {"values": values, "shown": shown.astype(np.float64)}


REQUESTS = (CohortBounds, CohortOffer, CohortTotal, CohortColumn)
