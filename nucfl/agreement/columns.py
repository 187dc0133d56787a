"""Whether a column has one unit and one coding, judged from histograms by class.

Classes are compared with themselves, since sites honestly differ in their mix of them.
"""

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels
from nucfl.drift.shifts import CHANCE_DEVIATION, ERRORS, HONEST_CHANCE

# Each small whole number has a cell of its own. Other cells are a third of an octave wide, which
# parts any two units in use, and needs no knowledge of the column.
_CODES = np.arange(-1.0, 11)
_STEPS = 2.0 ** (np.arange(-36, 72) / 3)
_EDGES = np.unique([*-_STEPS[::3], *_STEPS, *_CODES, *np.nextafter(_CODES, np.inf)])
CELLS = len(_EDGES) + 1
_IS_CODE = np.isin(np.insert(_EDGES, 0, np.nan), _CODES)
# Each cell's low and high, with few digits. A whole number's own cell ends just above it.
ENDS = np.where(np.isin(_EDGES, np.nextafter(_CODES, np.inf)), _EDGES + 1e-4, _EDGES)
ENDS = np.array([-np.inf, *(float(f"{edge:.6g}") for edge in ENDS), np.inf])
ENDS = np.column_stack([ENDS[:-1], ENDS[1:]])
_POSITIONS = np.cumsum(np.isin(np.insert(_EDGES, 0, np.nan), [*-_STEPS, *_STEPS]))  # on that scale

_OCTAVE, _FEWEST_APART = 3, 4
_EXPECTED_PEOPLE = 10  # so many would not all be absent by chance, or be hidden by a floor


def find_cells(values: Floats) -> Labels:
    return np.searchsorted(_EDGES, values, side="right")


def count_numbers(values: Floats, floor: int) -> Floats:
    """One class's histogram. Each block of `floor` neighbours is counted at its mean."""
    if len(values) < floor or _IS_CODE[find_cells(values)].mean() > 0.99:
        return count_codes(find_cells(values), floor)
    ordered = np.sort(values)
    # A wild value would otherwise show in the mean of its block.
    ordered = ordered.clip(*sorted(ordered[[floor - 1, -floor]]))[len(values) % floor // 2 :]
    means = ordered[: len(values) // floor * floor].reshape(-1, floor).mean(1)
    return np.bincount(find_cells(means), minlength=CELLS).astype(np.float64) * floor


def count_codes(cells: Labels, floor: int) -> Floats:
    return (np.bincount(cells, minlength=CELLS)[:CELLS] // floor * floor).astype(np.float64)


def are_codes(*histograms: Floats) -> bool:
    return not any(own[..., ~_IS_CODE].any() for own in histograms)


def typical_value(histograms: Floats) -> float:
    """The median, to the width of a cell."""
    below = histograms.sum(0).cumsum()
    cell = int(np.searchsorted(below, below[-1] / 2).clip(1, CELLS - 2))
    return float(f"{_EDGES[cell - 1 : cell + 1].mean().round(9):.2g}")


def list_codes(histograms: Floats) -> list[int]:
    return [int(_EDGES[cell - 1]) for cell in np.flatnonzero(histograms.sum(0))]


def measure_chance(own: Floats, others: Floats) -> tuple[Floats, Floats]:
    """The chance that a value of `own` exceeds one of `others`, and the people that it rests on.

    The last two axes are the classes and the cells.
    """
    n, m = own.sum(-1), others.sum(-1)
    wins = (own * (others.cumsum(-1) - others / 2)).sum(-1)
    people = (n * m / (n + m).clip(1)).sum(-1)
    return (wins / (n + m).clip(1)).sum(-1) / people.clip(1e-9), people


def measure_gap(own: Floats, others: Floats, is_text: bool) -> Floats:
    """Above 0 if the two differ by more than honest sites do, beyond chance."""
    if is_text or are_codes(own, others):
        return np.minimum(
            *(_measure_novelty(a, b, is_text) for a, b in ((own, others), (others, own)))
        )
    chance, people = measure_chance(own, others)
    angle = np.arcsin(np.sqrt(np.maximum(chance, 1 - chance).clip(0, 1)))
    lowest = angle - ERRORS * CHANCE_DEVIATION / np.sqrt(people.clip(1e-9))
    # A chance cannot pass 1, so it takes the distance to show that a small site is far away.
    is_apart = (people >= _FEWEST_APART) & (_measure_distance(own, others) >= _OCTAVE)
    return np.asarray(np.where(is_apart, np.pi / 2, lowest) - np.arcsin(np.sqrt(HONEST_CHANCE)))


def _measure_distance(own: Floats, others: Floats) -> Floats:
    """The steps between two ranges, or under 1 if they meet."""
    held = (np.where(side.any(-2), _POSITIONS, np.nan) for side in (own, others))
    (low, high), (other_low, other_high) = (
        (np.fmin.reduce(each, -1), np.fmax.reduce(each, -1)) for each in held
    )
    return np.asarray(np.fmax(low - other_high, other_low - high))


def _measure_novelty(own: Floats, others: Floats, is_text: bool) -> Floats:
    """Above 0 if `own` uses codes that the others never do. Another coding shows both ways."""
    novel = (own * (others.sum(-2, keepdims=True) == 0)).sum(-1)
    expected = (novel / own.sum(-1).clip(1) * others.sum(-1)).sum(-1)
    gap = np.minimum(expected, 2 * novel.sum(-1)) / _EXPECTED_PEOPLE - 1
    if not is_text:
        return np.asarray(gap)
    # A category of its own only gains a weight of its own, so it takes most of a column to matter.
    # Names that are local to each site, such as wards, outnumber any one site's.
    kinds, other_kinds = ((side.sum(-2) > 0).sum(-1) for side in (own, others))
    is_recoded = (2 * novel.sum(-1) > own.sum((-2, -1))) & (kinds > 1) & (kinds < other_kinds + 2)
    return np.where(is_recoded, gap, -1.0)


def find_majority(by_site: Floats, is_text: bool) -> Floats | None:
    """If the sites fall into two groups, the summed histograms of the larger."""
    sites = by_site[by_site.any((1, 2))]
    total, pooled = sites.sum(0), sites.sum(1)
    if len(sites) < 2:
        return None
    has_codes = is_text or are_codes(total)
    groups = (pooled[:, pooled.any(0)] > 0).T if has_codes else _list_cuts(pooled)
    parts = np.tensordot(groups, sites, 1)
    gaps = measure_gap(parts, total - parts, is_text)
    if not (gaps > 0).any():
        return None
    group, part = groups[gaps.argmax()], parts[gaps.argmax()]
    is_larger = (2 * group.sum(), 2 * part.sum()) > (len(sites), total.sum())
    return np.asarray(part if is_larger else total - part)


def _list_cuts(pooled: Floats) -> NDArray[np.bool_]:
    """The sites below each jump in their medians that is wider than the larger side's own range.

    Where sites differ all along a range, as microphones do, no two ends of it are two units.
    """
    medians = _POSITIONS[(2 * pooled.cumsum(1) < pooled.sum(1, keepdims=True)).sum(1)]
    ordered = np.sort(medians)
    ranges = ordered[:-1] - ordered[0], ordered[-1] - ordered[1:]
    is_lower_larger = 2 * np.arange(1, len(ordered)) > len(ordered)
    is_jump = np.diff(ordered) > np.where(is_lower_larger, *ranges)
    return np.asarray(medians <= ordered[:-1][is_jump, None])
