"""Sharing one data set's rows among simulated sites. Every row is used once; no site is empty."""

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
    owner = np.empty(len(labels), dtype=np.int64)
    for members in by_group(labels):
        cuts = np.rint(np.cumsum(rng.dirichlet(concentration))[:-1] * len(members))
        owner[rng.permutation(members)] = np.searchsorted(cuts, np.arange(len(members)), "right")
    _top_up(owner, labels, clients)
    return by_group(owner)


def _top_up(owner: Indices, labels: Indices, clients: int) -> None:
    """Fill the smallest sites from the largest. Drawing again may never end at a small alpha."""
    least = max(1, min(_SMALLEST_SITE, len(owner) // (2 * clients)))
    sizes = np.bincount(owner, minlength=clients)
    for small in np.flatnonzero(sizes < least):
        while sizes[small] < least:
            large = sizes.argmax()
            count = min(least - sizes[small], sizes[large] - least)
            held = np.flatnonzero(owner == large)
            # Rows of one class where possible, so that the filled site is as skewed as the rest.
            owner[held[np.argsort(labels[held], kind="stable")[:count]]] = small
            sizes[[small, large]] += count, -count


def natural(groups: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
    """Whole groups, dealt at random to `clients` sites."""
    present, index = np.unique_inverse(groups)
    return by_group((rng.permutation(len(present)) % clients)[index])


def by_group(groups: Indices) -> list[Indices]:
    """The rows of each group that occurs, in the groups' order."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
