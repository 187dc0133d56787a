"""Whether the sites' labels mean the same: by their names, and by how the classes differ.

The second is an analysis of variance by site and class. Each site centres its own rows, so that a
difference between the sites is never taken for one between the classes.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri

from nucfl.calibration.metrics import Floats, Labels
from nucfl.core import Arrays
from nucfl.data.schema.naming import is_number

_FALSE_STOPS = 1e-3  # at a site whose inputs say nothing of its labels. Elsewhere it is far lower
_FEWEST_PEOPLE = 5  # in a class that is compared
_RARE_ODDS, _ALIKE_ODDS = 2.0, 0.7  # log odds: under 12%, and within a factor of two


def sum_classes(x: Floats, labels: Labels, classes: int, floor: int) -> Arrays:
    """Each class's summed distance from the site's mean, and how many pairs compare two classes.

    The inputs lie within 1 of 0, so the rounding is coarser than any one person's part.
    """
    is_label = labels[:, None] == np.arange(classes)
    is_label &= is_label.sum(0) >= max(floor, _FEWEST_PEOPLE)
    counts, sums = is_label.sum(0), is_label.T @ x
    distances = sums - np.outer(counts / max(counts.sum(), 1), sums.sum(0))
    sizes = counts // floor * floor
    shares, steps = sizes / max(sizes.sum(), 1), np.sqrt(sizes.clip(4))[:, None]
    rounded = np.rint(distances / steps) * steps
    rounded -= np.outer(shares, rounded.sum(0))  # distances from a mean must still add up to 0
    return {"distances": rounded, "pairs": np.rint(np.outer(sizes, shares))}


def _solve(sums: Arrays) -> tuple[Floats, Floats]:
    """Each class's effect, and their covariance as a multiple of one row's."""
    # The ridge leaves two classes that no site compares with an error too wide to judge by.
    covariance = np.linalg.inv(np.diag(sums["pairs"].sum(1) + 1e-3) - sums["pairs"])
    return covariance @ sums["distances"], covariance


def _between(products: Floats) -> Floats:
    """From products of the classes' vectors, those of each pair's difference."""
    return np.asarray(np.add.outer(*[products.diagonal()] * 2) - products - products.T)


def measure_agreement(x: Floats, labels: Labels, others: Arrays) -> Floats:
    """For each pair of classes, how far they differ here as elsewhere, in standard errors."""
    effects, covariance = _solve(others)
    is_label = labels[:, None] == np.arange(len(effects))
    counts = is_label.sum(0)
    means = is_label.T @ x / counts.clip(1)[:, None]
    residuals = x - means[labels]
    along_effects, along_means = (
        _between(scores.T @ scores / len(x))
        for scores in (residuals @ effects.T, residuals @ means.T)
    )
    variance = along_effects * np.add.outer(*[1 / counts.clip(1)] * 2)
    variance += along_means * _between(covariance)
    is_known = np.outer(*[counts >= _FEWEST_PEOPLE] * 2) & (variance > 1e-12)
    return np.where(is_known, _between(means @ effects.T) / np.sqrt(variance.clip(1e-12)), 0.0)


def find_swapped(x: Floats, labels: Labels, others: Arrays) -> tuple[int, int] | None:
    """Two classes that differ here in the opposite way, beyond chance."""
    scores = measure_agreement(x, labels, others)
    if scores.min() < ndtri(_FALSE_STOPS / math.comb(len(scores), 2)):
        first, second = sorted(divmod(int(scores.argmin()), len(scores)))
        return first, second
    counts = np.bincount(labels, minlength=2)
    # Where the inputs say little, a swapped rare outcome shows only in being the rule.
    if others["rare_odds"] and scores[0, 1] < 2 and counts.min() >= 2 * _FEWEST_PEOPLE:
        is_mirrored = abs(math.log(counts[1] / counts[0]) + others["rare_odds"]) < _ALIKE_ODDS
        return (0, 1) if is_mirrored else None
    return None


def find_rare_odds(by_site: Mapping[str, Arrays]) -> float:
    """The log odds of two classes, if half of the sites agree that one is rare, or else 0."""
    sizes = sorted((own["pairs"].sum(1) for own in by_site.values()), key=sum, reverse=True)
    odds = np.array([math.log(own[1] / own[0]) for own in sizes if len(own) == 2 and own.all()])
    agreeing = (abs(odds - odds[:, None]) < _ALIKE_ODDS).sum(1) * (abs(odds) > _RARE_ODDS)
    is_shared = len(odds) and 2 * agreeing.max() >= len(by_site)
    return round(float(odds[agreeing.argmax()]), 1) if is_shared else 0.0


def list_dissenters(by_site: Mapping[str, Arrays]) -> list[str]:
    """The sites that oppose most others, however slightly, on the two most disputed classes."""
    if not by_site:
        return []
    distances, pairs = (
        np.array([own[k] for own in by_site.values()]) for k in ("distances", "pairs")
    )
    sizes = pairs.sum(2, keepdims=True)
    means = distances / sizes.clip(1)
    others = (distances.sum(0) - distances) / (sizes.sum(0) - sizes).clip(1)
    agreement = np.min(pairs * [_between(own) for own in means @ others.mT], axis=0)
    first, second = divmod(int(agreement.argmin()), len(agreement))
    people = pairs[:, first, second]
    directions = (means[:, first] - means[:, second]) * (people[:, None] > 0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-9)
    sides = np.sign(np.linalg.eigh(directions @ directions.T).eigenvectors[:, -1].round(9))
    usual = np.sign(sides.sum() or sides @ people or sides[0])
    return [site for site, side in zip(by_site, sides, strict=True) if side * usual < 0]


def find_other_names(by_site: Mapping[str, Sequence[str]]) -> tuple[list[str], list[str]]:
    """The classes that most sites have, and the sites that seem to call them something else."""
    held = {site: tuple(own) for site, own in sorted(by_site.items()) if own}
    counts = Counter(own for own in held.values() if len(own) > 1)
    if not counts:
        return [], []
    [(usual, times)] = counts.most_common(1)
    odd = [site for site, own in held.items() if set(own) - set(usual)]
    are_as_many = all(len(held[site]) == len(usual) for site in odd)
    # Sites may honestly hold different classes out of many, but then few hold just the same ones.
    if len(usual) == 2:
        is_usual = 2 * times > len(held) or are_as_many
    else:
        is_usual = are_as_many and times > 1 and 2 * times >= len(held)
    is_usual |= are_as_many and all(_is_renaming(held[site], usual) for site in odd)
    return list(usual), odd * is_usual


def _is_renaming(own: Sequence[str], usual: Sequence[str]) -> bool:
    """Whether as many classes have wholly other names, or are counted from another number."""
    if all(map(is_number, (*own, *usual))):
        return len({float(a) - float(b) for a, b in zip(own, usual, strict=True)}) == 1
    return not set(own) & set(usual)
