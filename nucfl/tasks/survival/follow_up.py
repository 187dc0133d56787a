"""Agreeing on the horizon and on the intervals, from coarse counts of the sites' follow-up."""

import re
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from pydantic import Field

from nucfl.calibration.blocks import identify_people
from nucfl.calibration.metrics import Floats
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes, Split, UnansweredError, are_counts
from nucfl.data.dictionary.names import units_of
from nucfl.data.findings import is_confirmed
from nucfl.data.schema.naming import column_key
from nucfl.errors import InputError, listing
from nucfl.tasks.survival.censoring import LEAST_FOLLOWED

_DAYS = (1, 3, 7, 14, 30, 90, 180, 365, 730, 1095, 1825, 3650)
_DECADES = 10.0 ** np.arange(-3, 10)
# The horizons that people choose, by the unit that the column's name or data.units shows.
_ROUND = {
    "year|yr": (0.25, 0.5, 1, 2, 3, 5, 10, 15, 20),
    "month|mos?(?![a-z])": (1, 3, 6, 12, 24, 36, 60, 120),
    "week|wk": (1, 2, 4, 8, 12, 26, 52, 104, 260),
    "hour|hr": (1, 3, 6, 12, 24, 48, 72, 168, 720),
    "day": _DAYS,
    "": (*_DAYS, *(t for t in np.outer(_DECADES, [1, 2, 5]).ravel() if not 10 < t < 10_000)),
}
_STEPS = np.unique(
    np.concatenate([np.outer(_DECADES, [1, 1.5, 2, 3, 4, 5, 7]).ravel(), *_ROUND.values()]).round(6)
)
_INTERVALS, _FEWEST_EVENTS, _FEWEST_FOLLOWED = 10, 20, 10
_SHORTER, _HIGHER = 5, 2  # the factors on follow-up and on risk that together show another unit


class FollowUp(Query):
    """At each of some round times: the events so far, and the people who are followed so long.

    Each count is of whole blocks of `floor` people, so it says only that so many lie beyond.
    """

    name = "follow-up"
    wording = "how many of its people have had the event, or are still followed, at round times"
    split: ClassVar[Split] = "train"
    reads = "outcomes"
    floored = "cells"
    blurred = None

    horizon: float | None = Field(default=None, gt=0)

    @property
    def steps(self) -> Floats:
        return np.union1d(_STEPS, [self.horizon] if self.horizon else [])

    def compute(self, predictions: Predictions) -> Arrays:
        assert predictions.outcomes is not None
        firsts = np.unique(identify_people(predictions), return_index=True)[1]
        times, events = predictions.outcomes[firsts].T
        counts = {
            "events": np.searchsorted(np.sort(times[events == 1]), self.steps, side="right"),
            "followed": len(times) - np.searchsorted(np.sort(times), self.steps),
            "everyone": np.array(len(times)),
        }
        floor = predictions.floor
        return {name: np.asarray(own // floor * floor, np.float64) for name, own in counts.items()}

    def shapes(self, classes: int) -> Shapes:
        return {"events": self.steps.shape, "followed": self.steps.shape, "everyone": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return all(map(are_counts, answer.values()))


def agree_on_times(federation: Federation, config: Config) -> tuple[list[float], float]:
    """The ends of the intervals, and the horizon, which is one of them."""
    horizon, name, by_site = config.evaluation.horizon, config.data.time, dict[str, Arrays]()
    query = FollowUp(horizon=horizon)
    try:
        total = federation.sum(query, by_site.__setitem__).sums
    except UnansweredError as cause:
        if horizon is None:
            raise InputError(
                f"Set evaluation.horizon. None can be chosen, because {cause}."
            ) from cause
        return (horizon * np.array([0.125, 0.25, 0.5, 1])).tolist(), horizon
    _check_units(by_site, config, query.steps, federation.floor)
    if horizon is None:
        horizon = _choose_horizon(total, query.steps, config)
        federation.note(
            f"The horizon is {horizon:g} ({name}), the longest round time by which most "
            "patients' outcomes are known. evaluation.horizon sets another."
        )
    at = int(np.searchsorted(query.steps, horizon))
    short = [site for site, own in by_site.items() if _falls_short(own, at)]
    if not total["followed"][at] or (short and len(short) == len(by_site)):
        reached = query.steps[total["followed"] > LEAST_FOLLOWED * total["everyone"]].max(initial=0)
        raise InputError(
            f"evaluation.horizon is {horizon:g}, but no site follows enough of its patients so "
            f"long. One in ten is followed to {reached:g} ({name}). Lower it, in that unit."
        )
    if named := [site for site in short if _falls_short(by_site[site], at, federation.floor // 2)]:
        federation.note(
            f"Too few patients at {listing(named)} are followed to {horizon:g} ({name}). They "
            "train the model, but are left out of the figures for that horizon."
        )
    return _choose_grid(total, query.steps, at), horizon


def _falls_short(counts: Arrays, at: int, hidden: int = 0) -> bool:
    """The blocks may have `hidden` so many of those who are followed."""
    return bool(
        counts["followed"][at] + hidden
        < LEAST_FOLLOWED * (counts["everyone"] - counts["events"][at])
    )


def _choose_horizon(total: Arrays, steps: Floats, config: Config) -> float:
    name = column_key(config.data.time or "")
    words = f"{name} {units_of(config.read_options()).get(name, '')}".lower()
    rounded = next(
        times for unit, times in _ROUND.items() if re.search(f"(?<![a-z])({unit})", words)
    )
    followed, everyone = total["followed"], total["everyone"]
    # Without censoring every outcome is known for ever, so some people must also be left.
    is_reached = (2 * (total["events"] + followed) >= everyone) & (
        followed >= max(_FEWEST_FOLLOWED, LEAST_FOLLOWED * everyone)
    )
    if not len(fitting := steps[is_reached & np.isin(steps, np.round(rounded, 6))]):
        raise InputError(
            f"Too few patients are followed to any round time in {config.data.time}. Check that "
            "column, or set evaluation.horizon."
        )
    return float(fitting[-1])


def _choose_grid(total: Arrays, steps: Floats, at: int) -> list[float]:
    """Intervals with about equal numbers of events. Those past the horizon add what they know."""
    events, followed = total["events"], total["followed"]
    least, ends, so_far = max(_FEWEST_EVENTS, events[-1] / _INTERVALS), [], 0.0
    for place, count in enumerate(events.tolist()):
        has_room = events[at] - count >= least / 2
        if place > at:
            has_room = followed[place] >= max(_FEWEST_EVENTS, total["everyone"] / 20)
        if place == at or (has_room and count - so_far >= least):
            ends.append(float(steps[place]))
            so_far = count
    return ends


def _check_units(sites: Mapping[str, Arrays], config: Config, steps: Floats, floor: int) -> None:
    """Another unit makes a site's follow-up look far shorter, and its early risk far higher.

    Honestly shorter follow-up has only the first, and sicker patients mostly only the second.
    """
    name, names = config.data.time or "", list(sites)
    if len(sites) < 2 or is_confirmed(name, config.read_options()):
        return
    events, followed, everyone = (
        np.array([own[key] for own in sites.values()]) for key in ("events", "followed", "everyone")
    )
    # The first step that nine in ten of a site's people do not reach.
    ends = (followed <= everyone[:, None] / 10).argmax(1)
    # Both bounds allow for the blocks and for two standard errors.
    least = (events - 2 * np.sqrt(events)) / (everyone[:, None] + floor)
    most = (events + floor + 2 * np.sqrt(events + floor)) / (events + followed).clip(1)
    is_higher = least[np.arange(len(ends)), ends] > _HIGHER * most[:, ends]
    if (pairs := np.argwhere(is_higher & (steps[ends, None] >= _SHORTER * steps[ends]))).size:
        other, site = pairs[0]
        raise InputError(
            f"{name} seems to be in another unit at {names[site]}, where follow-up ends by about "
            f"{steps[ends[site]]:g}, than at {names[other]}, where it goes on to about "
            f"{steps[ends[other]]:g} and events come far later. Convert it with that site's "
            f"data.map.{name}.factor. If the times are right as they are, say so under [data]: "
            f'confirm = ["{name}"]'
        )
