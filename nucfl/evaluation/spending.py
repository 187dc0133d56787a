"""Tests of labelled rows that stay valid however often they are run, by spending their level.

Each look has a share of the level, and the shares add up to 1. A look divides its share among
windows of the latest rows, so that both a late change and a slow one are found. That is a union
bound, so it holds whatever the looks have in common: rows, people, or labels that were corrected.

A window is tested by empirical likelihood (Owen 1988), with a person as the unit. It assumes no
model of the outcomes, and reads the rows in no order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nucfl.calibration.metrics import Floats, Labels
from nucfl.evaluation.reference import Estimate

# No person brings more rows to a test than this share of people have.
_USUAL_PEOPLE = 0.98


def share_of_look(number: int) -> float:
    """The share of a level that look `number`, from 1, spends. The first 12 take 71% in all."""
    return 5 / ((number + 4) * (number + 5))


def list_spans(looks: int) -> list[int]:
    """How many of the latest looks each window holds: 1, 2, 4 and so on, and all."""
    return sorted({min(2**power, looks) for power in range(looks.bit_length() + 1)} - {0})


@dataclass(frozen=True)
class Window:
    outcomes: Floats  # a row of `Task.record_outcomes` for each labelled row
    people: Labels

    @cached_property
    def groups(self) -> Labels | None:
        """Each row's person, numbered from 0, or None if nobody has two rows."""
        names, index = np.unique_inverse(self.people)
        return index if len(names) < len(index) else None

    def thin(self) -> "Window":
        """Keep only an even spread of the rows of a person who has unusually many.

        One such person would otherwise set the mean and the ranks that judge all the others.
        """
        if self.groups is None:
            return self
        sizes = np.bincount(self.groups)
        most = np.quantile(sizes, _USUAL_PEOPLE, method="lower")
        order = np.lexsort((self.outcomes[:, 0], self.groups))
        ranks = np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
        steps = np.minimum(1, most / sizes).repeat(sizes)
        kept = order[np.floor((ranks + 1) * steps + 0.5) > np.floor(ranks * steps + 0.5)]
        return Window(self.outcomes[kept], self.people[kept])

    def p_value(self, excess: "Excess") -> float:
        """The chance of values like these, if their true mean is at most 0."""
        from scipy.optimize import brentq
        from scipy.special import ndtr

        values, worst = excess.values, excess.worst
        if self.groups is not None:
            values = np.bincount(self.groups, values).astype(np.float64)
            worst *= np.bincount(self.groups).max()
        if values.sum() <= 0:
            return 1.0

        def slope(stake: float) -> float:
            return float((values / (1 + stake * values)).sum())

        # The stake must survive the worst outcome that was possible, though none may have occurred.
        # That keeps a few rows, which happen to agree, from being taken for proof.
        stake = 0.999 / max(worst, 1e-3)
        if slope(stake) < 0:
            stake = brentq(slope, 0, stake, rtol=1e-3)
        return float(ndtr(-math.sqrt(2 * max(0.0, np.log1p(stake * values).sum()))))


class Excess(NamedTuple):
    """A value for each row, whose mean is above 0 only if a measure is beyond one of its limits."""

    side: int  # -1 for the lower limit, and 1 for the upper
    values: Floats
    worst: float  # no outcome could have given a row a value under minus this


Limits = tuple[float | None, float | None]


class Measure(ABC):
    """Something that `nucfl monitor` shows and tests. A `Task` lists those of a model."""

    key: str  # in monitor.json, and in the reference's `measures`
    name: str
    is_share: bool = False  # it is shown as a percentage
    needs_training: bool = False  # a correction of the probabilities may not mend it
    meanings: tuple[str, str]  # what it means to be too low, and too high

    @abstractmethod
    def estimate(self, window: Window) -> Estimate | None:
        """None where the rows are too few or too alike to give it."""

    @abstractmethod
    def limits(self, window: Window) -> Limits:
        """The true values that raise no alarm, which may depend on these rows' predictions."""

    @abstractmethod
    def excesses(self, window: Window) -> Iterator[Excess]:
        """One for each limit that these rows can test."""

    def find_departure(self, windows: Sequence[Window], level: float) -> tuple[int, int] | None:
        """The place of the window that is most surely beyond a limit, and that limit's side.

        The first window has half of `level`, and the others share the rest.
        """
        others, found = len(windows) - 1, []
        for place, window in enumerate(map(Window.thin, windows)):
            share = 1.0 if not others else 0.5 / (others if place else 1)
            excesses = list(self.excesses(window))
            for excess in excesses:
                if (p_value := window.p_value(excess)) <= level * share / len(excesses):
                    found.append((p_value, place, excess.side))
        return min(found)[1:] if found else None
