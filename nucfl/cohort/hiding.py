"""Which cells to withhold, so that no sum or difference of the rest is about too few people.

A cell is safe if each view of it has nobody or enough people. Three rules then close a table.

1. Along a block, one large cell is withheld beside the unsafe ones.
2. Across sites, an overall cell less the sites that show it is a sum over those that do not. So
   some of those must hold enough people in it, and must withhold every cell that another site
   does. Any count that the margins then give has one of their large cells in it.
3. Across outcomes, each withholds the same cells.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats
from nucfl.cohort.layout import STAGES, Block, Layout, Mask
from nucfl.cohort.tally import Tally
from nucfl.core import Arrays

Numbers = NDArray[np.int64] | Floats


def grade(holders: Numbers, floors: Numbers, floor: int) -> Floats:
    """A lower bound that tells no count: 0, 1 for too few, the floor, and then its doublings."""
    doubled = floor * 2.0 ** np.floor(np.log2(np.maximum(holders, 1) / floor))
    small = np.where(holders >= floors, floors, holders > 0)
    return np.where(holders >= floor, doubled, small)


def close_block(block: Block, held: Mask, enough: Mask, sizes: Numbers, also: Mask) -> Mask:
    """The first rule. `held` and `enough` are by cell and view, and `also` are withheld anyway."""
    hidden = (held & ~enough).any(1) | also
    if not hidden.any():
        return hidden
    is_large = np.asarray(enough[:, held[hidden].any(0)].all(1) & ~(held & ~enough).any(1))
    if block.kind == "events":  # those of the other splits may be published elsewhere
        is_large &= np.array(STAGES) == "train"
    if block.is_whole or not is_large.any():
        return np.ones_like(hidden)
    if not (is_large & hidden).any():
        # Of a flag, it is the rows that have it which a reader wants.
        smallest = np.argmin(np.where(is_large, sizes, np.inf))
        hidden[0 if block.is_flag and is_large[0] else smallest] = True
    return hidden if (held.any(1) & ~hidden).any() else np.ones_like(hidden)


def _close(layout: Layout, held: Mask, enough: Mask, sizes: Numbers, also: Mask) -> Mask:
    hidden: Mask = (held & ~enough).any(1) | also
    for block in layout.blocks:
        if hidden[cells := block.cells].any():
            hidden[cells] = close_block(
                block, held[cells], enough[cells], sizes[cells], also[cells]
            )
    return hidden


def follow_margins(layout: Layout, hidden: Mask) -> Mask:
    """Every block adds up to the size, and the splits' events add up to an outcome."""
    if hidden[layout["outcome"].cells].any():
        hidden[layout["events"].cells] = True
    return hidden | hidden[layout["size"].cells]


def hide_own(tally: Tally) -> Mask:
    """The cells that a site withholds whatever the server says."""
    layout, holders = tally.layout, tally.holders[0]
    hidden = _close(
        layout, holders > 0, holders >= layout.floors, holders[:, 0], tally.outliers[0, :, 0]
    )
    return follow_margins(layout, hidden)


def in_whole_blocks(layout: Layout, hidden: Mask) -> Mask:
    whole = np.zeros_like(hidden)
    for block in layout.blocks:
        whole[block.cells] = hidden[block.cells].all()
    return whole


def hide_overall(layout: Layout, bounds: Arrays) -> Mask:
    """By group and cell, from the sum of the sites' `CohortBounds`."""
    held, enough = bounds["held"] > 0, bounds["least"] >= layout.floors
    is_wild, sizes = bounds["wild"] > 0, bounds["least"][0, :, 0]
    hidden = np.ones((layout.groups, layout.size), bool)
    hidden[0] = follow_margins(layout, _close(layout, held[0], enough[0], sizes, is_wild[0]))
    if layout.outcomes and not hidden[0, layout["outcome"].cells].any():
        views = (np.hstack(list(own[1:])) for own in (held, enough))
        common = _close(layout, next(views), next(views), sizes, hidden[0] | is_wild.any(0))
        for block in (layout["size"], *layout.inputs):
            hidden[1:, block.cells] = common[block.cells]
        hidden[1:] |= common[layout["size"].cells]
    return hidden


@dataclass
class Complements:
    """What the sites withhold beyond their own unsafe cells, under the second rule."""

    by_site: dict[str, Mask] = field(default_factory=dict)
    # For each cell that no site has enough of: what every site with anyone in it withholds.
    by_cell: dict[int, Mask] = field(default_factory=dict)

    def add(self, site: str, cells: Mask) -> None:
        self.by_site[site] = self.by_site.get(site, cells) | cells


def choose_complements(
    layout: Layout,
    bounds: Arrays,
    overall: Mask,
    offers: Mapping[str, Arrays],
    rows: Mapping[str, int],
) -> Complements:
    """`overall` are the total's withheld cells, and `rows` has the size of each site in it."""
    chosen, names = Complements(), sorted(offers, key=lambda name: (rows[name], name))
    if not names:
        return chosen
    hides, large = (np.array([offers[n][key] > 0 for n in names]) for key in ("hides", "large"))
    sizes, held = np.array([rows[name] for name in names]), bounds["held"][0] > 0
    is_spent = np.zeros(len(names), bool)  # it withholds its size, and so everything
    for block in (block for block in layout.blocks if not overall[block.cells].all()):
        cells, pooled = block.cells, bounds["pooled"][block.cells]
        is_whole = hides[:, cells].all(1)
        # Sites that withhold the whole block are in `pooled`, and the others' people are unknown.
        views = (pooled > 0) | held[cells] & hides[~is_whole, cells].T.any(1, keepdims=True)
        if (views.any(1) & overall[cells]).any():  # these are known only as one sum
            merged = held[cells][overall[cells]].any(0)
            is_large = (bounds["least"][0] >= layout.floors)[cells][:, merged].all(1)
            views[overall[cells]] = False
            views[np.argmax(is_large & overall[cells])] = merged
        spread = np.zeros(layout.size, bool)
        spread[cells] = views.any(1) | hides[:, cells].any(0) | pooled.any()
        spread |= block.kind == "size"
        in_pool = is_spent.copy()
        if bounds["far"][cells].any():  # an outlier needs many people around it
            pool = sum(rows.values()) - sizes[~(is_whole | in_pool)].sum()
            for site in np.flatnonzero(~(is_whole | in_pool))[::-1]:
                if 2 * pool < sum(rows.values()):
                    in_pool[site], pool = True, pool + sizes[site]
        lacking = (views & (pooled < layout.floors[cells])).any(1) & ~large[in_pool, cells].any(0)
        while (gains := large[:, cells][:, lacking].sum(1)).any():
            # Of the sites that serve best, the smallest that already withholds something goes.
            in_pool[site := np.argmax(2 * gains + hides[:, cells].any(1))] = True
            lacking &= ~large[site, cells]
        for site in np.flatnonzero(in_pool):
            chosen.add(names[site], spread)
        chosen.by_cell |= {cells.start + int(cell): spread for cell in np.flatnonzero(lacking)}
        is_spent = in_pool if block.kind == "size" else is_spent
    return chosen
