"""Inputs that give the outcome away, because they were recorded after it or were made from it."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.checks import ParsedSource
from nucfl.data.checks.features import Features, find_people
from nucfl.data.findings import Finding, Remedy, Stop
from nucfl.data.schema.floors import common_values
from nucfl.runtime.seeds import derive_rng

_FEWEST_ROWS = 50
_FEWEST_IF_PERFECT = 20
_MOST_ROWS = 20_000
_MOST_EXAMINED = 40
_MOST_LEVELS = 10
_NEARLY_ALL = 0.98
# With more strong inputs than this the task is just easy, as it can be with pixels or genes.
_MOST_STRONG = 4


class _Limits(NamedTuple):
    """What honest inputs do not reach, with 95% confidence."""

    accuracy: float  # balanced, for one class against the rest
    rows: int  # the effective number behind that accuracy
    ratio: float  # the likelihood ratio of values that rule a class out
    chance: float  # that shuffled labels are separated perfectly, by any input at any site


# A flag or a category that agrees with the outcome is a copy of it. A measurement can be good at
# telling classes apart, as a petal's length is, so it takes far more evidence.
_OF_LEVELS = _Limits(accuracy=0.9, rows=0, ratio=50, chance=1e-4)
_OF_MEASUREMENTS = _Limits(accuracy=0.97, rows=200, ratio=200, chance=1e-10)

Counts = NDArray[Any]


class _Trial(NamedTuple):
    classes: list[str]
    tries: int  # the inputs and sites that could have shown a leak by chance
    people_per_row: float


class _Leak(NamedTuple):
    words: str
    is_copy: bool = False
    accuracy: float = 0.5
    is_bounded: bool = True  # false if only its being perfect speaks for it


def check_leakage(source: ParsedSource) -> Iterator[Finding]:
    if not source.options.trains:  # a given model's inputs were chosen before it saw these rows
        return
    if len(source.dataset.classes) < 2 or not (features := Features.of(source)):
        return
    leaks: dict[int, str] = {}
    for name, own in _list_outcomes(features):
        for part in (own, *own.by_site()):
            for place, leak in find_leaks(part).items():
                leaks.setdefault(place, f"gives {name} away{part.where}: {leak.words}.")
    for place, words in leaks.items():
        feature = features.inputs[place]
        column = f"a column, {feature}," if feature.columns else f"an input, number {feature.name},"
        key, advice, remedies = "data.confirm", "take it out of the arrays", []
        if source.options.inputs:
            key, advice = "data.inputs", "take it out of data.inputs"
        elif feature.columns:
            key, advice = "data.ignore", "list it in data.ignore"
            remedies = [Remedy("ignore", [feature.name])]
        yield Stop(
            f"has {column} that {words} If it is not known when a prediction is made, {advice}.",
            "bad-values",
            key,
            feature.columns,
            remedies,
            f"{source.dataset.origin} ",
            subject=feature.name,
        )


def _list_outcomes(features: Features) -> Iterator[tuple[str, Features]]:
    """The rows, or each finding with the rows for which it is known."""
    dataset = features.source.dataset
    if not (dataset.outcome and dataset.outcome.findings and dataset.outcomes is not None):
        yield "the outcome", features
        return
    for name, values in zip(dataset.outcome.findings, dataset.outcomes.T, strict=True):
        source, known = copy(features.source), np.flatnonzero(~np.isnan(values))
        source.dataset = replace(dataset, y=(values == 1).astype(np.int64))
        yield name, replace(features, source=source, x=features.x[known], rows=known)


def find_leaks(features: Features) -> dict[int, _Leak]:
    dataset, rows = features.source.dataset, _sample(features)
    present, y = np.unique_inverse(dataset.y[features.rows[rows]])
    if len(rows) < _FEWEST_IF_PERFECT or len(present) < 2:
        return {}
    x, classes, leaks = features.x[rows], [dataset.classes[k] for k in present], {}
    people, sites = find_people(features.source), len(dataset.site_names) if features.site else 1
    share = 1 if people is None else len(np.unique(people[features.rows[rows]])) / len(rows)
    trial = _Trial(classes, len(features.inputs) * sites, share)
    agreement, few = _measure_agreement(x, y), max(_MOST_LEVELS, len(classes) + 2)
    beyond_chance = np.count_nonzero(agreement > 3 / np.sqrt(len(y) * (len(classes) - 1)))
    likeliest = np.argsort(-agreement, stable=True)[:beyond_chance].tolist()
    for place in islice(filter(features.is_open, likeliest), _MOST_EXAMINED):
        has_levels = _has_levels(features, place, x, few)
        if leak := _examine(x[:, place].astype(np.float64), has_levels, y, trial):
            # A pixel may take only a few values at a small site, but more than a copy would.
            is_graded = has_levels and not _has_levels(features, place, x, len(classes) + 1)
            leaks[place] = leak._replace(is_copy=False) if is_graded else leak
    strong = {*np.flatnonzero(agreement > 0.5).tolist(), *leaks}
    strong -= {place for place in strong if _has_levels(features, place, x, len(classes) + 1)}
    is_easy = len(strong) > min(_MOST_STRONG, max(1, len(features.inputs) / 2))
    is_easy |= len(leaks) == _MOST_EXAMINED
    # In few rows an honest measurement can be perfect too, but then others are good as well.
    is_alone = strong <= leaks.keys() and 2 * len(strong) < max(3, len(features.inputs))
    return {
        place: leak
        for place, leak in sorted(leaks.items())
        if leak.is_copy or (not is_easy and (leak.is_bounded or is_alone))
    }


def _has_levels(features: Features, place: int, x: NDArray[Any], most: int) -> bool:
    is_category = features.inputs[place].kind == "category"
    return is_category or len(np.unique(x[:, place])) <= most


def _sample(features: Features) -> NDArray[np.int64]:
    """One row of each person, in random order, with only the large classes thinned."""
    dataset = features.source.dataset
    rows = derive_rng(0, "checks").permutation(len(features.rows))
    if (people := find_people(features.source)) is not None:
        people, y = people[features.rows[rows]], dataset.y[features.rows[rows]]
        firsts = np.sort(np.unique(people, return_index=True)[1])
        if len(firsts) >= 2 * _FEWEST_ROWS:
            rows = rows[firsts]
        else:
            # Few people with many rows each can still show a copy. Under 20 may do so by chance.
            common = common_values(y, people, FEWEST_PEOPLE)
            rows = rows[np.isin(y, common) & (len(firsts) >= _FEWEST_IF_PERFECT)]
    if len(rows) <= (most := features.sample_size(_MOST_ROWS)):
        return rows
    y = dataset.y[features.rows[rows]]
    sizes = np.bincount(y)
    kept = most / np.count_nonzero(sizes) / np.maximum(sizes, 1)
    return rows[derive_rng(1, "checks").random(len(rows)) < kept[y]]


def _measure_agreement(x: NDArray[Any], y: NDArray[np.int64]) -> NDArray[np.float64]:
    """How often neighbours in each column's order share a class: 0 by chance, and 1 if always.

    It is taken of all columns at once, and sees numbers, categories and missing values alike.
    """
    weights, scores = (1 / np.bincount(y)).astype(np.float32), []
    for columns in np.array_split(x.T, 1 + x.size // 2**22):
        ordered = y[np.argsort(columns, axis=1, stable=True)]
        scores.append(((ordered[:, 1:] == ordered[:, :-1]) * weights[ordered[:, 1:]]).sum(1))
    return (np.concatenate(scores).astype(np.float64) - 1) / (len(weights) - 1)


def _examine(
    column: NDArray[np.float64], has_levels: bool, y: NDArray[np.int64], trial: _Trial
) -> _Leak | None:
    classes = trial.classes

    def tabulate(levels: NDArray[Any], labels: NDArray[np.int64]) -> Counts:
        cells = levels.astype(np.int64) * len(classes) + labels
        size = (levels.max() + 1) * len(classes)
        return np.bincount(cells, minlength=size).reshape(-1, len(classes))

    is_blank = np.isnan(column)
    if is_blank.any() and (leak := _judge(tabulate(is_blank, y), trial, "its being empty")):
        return leak
    values, levels = np.unique_inverse(column[~is_blank])
    y = y[~is_blank]
    if len(values) < 2 or len(values) * len(classes) > 2**22:
        return None
    if has_levels:
        return _judge(tabulate(levels, y), trial, "its value")
    # A measurement can hold a flag: a copy with jitter, or a dose that is 0 for the untreated.
    gaps = np.diff(values)
    low, high = np.split(values, [gaps.argmax() + 1])
    is_split = min(len(low), len(high)) >= 20 and gaps.max() > 8 * max(low.std(), high.std())
    if is_split or (len(classes) == 2 and len(values) > 2 * _MOST_LEVELS):
        flag = levels > gaps.argmax() if is_split else levels == np.bincount(levels).argmax()
        leak = _judge(tabulate(flag, y), trial, "its value")
        if leak and leak.accuracy >= _NEARLY_ALL:
            return leak._replace(is_copy=is_split or leak.accuracy == 1)
    return _judge(tabulate(levels, y), trial, "its value", is_ordered=True)


def _judge(table: Counts, trial: _Trial, what: str, is_ordered: bool = False) -> _Leak | None:
    """`table` holds the rows of each level, and then of each class."""
    classes, sizes, total = trial.classes, table.sum(0), table.sum()
    judged = np.flatnonzero(np.minimum(sizes, total - sizes) >= FEWEST_PEOPLE)
    if total < _FEWEST_IF_PERFECT or not len(judged):
        return None
    own, rest = table[:, judged], table.sum(1, keepdims=True) - table[:, judged]
    n_own, n_rest, limits = own.sum(0), rest.sum(0), _OF_MEASUREMENTS if is_ordered else _OF_LEVELS
    if is_ordered:
        # Each row now stands for the values up to a cut, or for those beyond it.
        own, rest = (np.r_[c.cumsum(0), c.sum(0) - c.cumsum(0)] for c in (own, rest))
        accuracy = (1 + (own / n_own - rest / n_rest).max(0)) / 2
    else:
        # Each row is judged by the other rows of its level, or rare levels would always be right.
        hits = (own * ((own - 1) / n_own > rest / n_rest)).sum(0) / n_own
        accuracy = (hits + (rest * ((rest - 1) / n_rest >= own / n_own)).sum(0) / n_rest) / 2
    rows = 4 / (1 / n_own + 1 / n_rest)
    # Chance all but never gives a perfect copy, even of a rare outcome.
    rows = np.where((accuracy == 1) & (not is_ordered), total, rows)
    bound = np.where(rows >= limits.rows, 1 - _upper_rate((1 - accuracy) * rows, rows), 0)
    telling, best = (bound >= limits.accuracy) & (total >= _FEWEST_ROWS), bound.argmax()
    # Of all the ways to choose a class's rows, only so many are one side of a cut, or whole levels.
    ways = np.array([math.lgamma(n + 1) + math.lgamma(total - n + 1) for n in n_own])
    ways = trial.people_per_row * (math.lgamma(total + 1) - ways)
    chance = np.log(2) * (1 if is_ordered else len(table) - 1) + np.log(trial.tries) - ways
    is_perfect = (accuracy == 1) & (chance < np.log(limits.chance))
    # Among several classes it is no surprise if an input marks out one, unless it does just that.
    is_flag = len(table) <= len(classes) <= _MOST_LEVELS
    marks_one = telling.any() and accuracy[best] >= _NEARLY_ALL and (is_ordered or is_flag)
    if (telling | is_perfect).mean() > 0.5 or marks_one:
        best = best if telling.any() else is_perfect.argmax()
        words = f"{what} alone tells the class {classes[judged[best]]} from the rest"
        words += f", with a balanced accuracy of {accuracy[best]:.0%}"
        return _Leak(words, not is_ordered, accuracy[best], telling.mean() > 0.5 or marks_one)
    if len(classes) > 2 or total < _FEWEST_ROWS:
        return None
    # A later event can rule an outcome out, as being alive at a year rules out death in hospital.
    # The values must take in a third of the other class, and all but none of this one.
    covers = (3 * rest >= n_rest) & (500 * own / n_own <= rest / n_rest)
    ratios = np.zeros(own.shape)
    ratios[covers] = (rest / n_rest)[covers] / _upper_rate(
        own[covers], np.broadcast_to(n_own, own.shape)[covers]
    )
    if ratios.max() < limits.ratio:
        return None
    level, best = np.unravel_index(ratios.argmax(), ratios.shape)
    words = f"{what} rules out the class {classes[judged[best]]} in {rest[level, best]:,} rows"
    return _Leak(f"{words}, with {own[level, best] or 'no'} exceptions")


def _upper_rate(events: Counts, rows: Counts) -> NDArray[np.float64]:
    """Clopper and Pearson's upper bound on a rate, at 95%."""
    from scipy.special import betaincinv

    return np.asarray(betaincinv(events + 1, np.maximum(rows - events, 1e-9), 0.95))
