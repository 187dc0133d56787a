"""Partitions of one data set among simulated sites. Each row is used once, and no site is empty."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_SMALLEST_SITE = 10


def iid(rows: int, clients: int, rng: np.random.Generator) -> list[Indices]:
    return np.array_split(rng.permutation(rows), clients)


def dirichlet(
    labels: Indices, clients: int, alpha: float, rng: np.random.Generator
) -> list[Indices]:
    """Each class is cut among the sites in shares drawn from Dirichlet(alpha, ..., alpha)."""
    # Past these bounds the shares no longer change, and the draw would under- or overflow.
    concentration = np.full(clients, np.clip(alpha, 1e-9, 1e12))
    site_ids = np.empty(len(labels), dtype=np.int64)
    for members in by_group(labels):
        cuts = np.rint(np.cumsum(rng.dirichlet(concentration))[:-1] * len(members))
        site_ids[rng.permutation(members)] = np.searchsorted(cuts, np.arange(len(members)), "right")
    _top_up(site_ids, labels, clients)
    return by_group(site_ids)


def _top_up(site_ids: Indices, labels: Indices, clients: int) -> None:
    """Fill the smallest sites from the largest. Drawing again may never end at a small alpha."""
    least = max(1, min(_SMALLEST_SITE, len(site_ids) // (2 * clients)))
    sizes = np.bincount(site_ids, minlength=clients)
    for small in np.flatnonzero(sizes < least):
        while sizes[small] < least:
            large = sizes.argmax()
            count = min(least - sizes[small], sizes[large] - least)
            held = np.flatnonzero(site_ids == large)
            # Rows of one class where possible, so that the filled site is as skewed as the rest.
            site_ids[held[np.argsort(labels[held], kind="stable")[:count]]] = small
            sizes[[small, large]] += count, -count


def natural(groups: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
    """Whole groups, dealt at random to `clients` sites."""
    present, index = np.unique_inverse(groups)
    return by_group((rng.permutation(len(present)) % clients)[index])


def by_group(groups: Indices) -> list[Indices]:
    """The rows of each group that occurs, in the groups' order."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def commonest_labels(group: Indices, labels: Indices) -> Indices:
    """For groups that are numbered from 0, the label that most of each one's rows have."""
    pairs, counts = np.unique(np.column_stack([group, labels]), axis=0, return_counts=True)
    commonest = np.zeros(group.max() + 1, dtype=np.int64)
    for number, label in pairs[np.argsort(counts, kind="stable")].tolist():
        commonest[number] = label
    return commonest
