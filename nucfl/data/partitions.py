"""Partitions of one data set among simulated sites. Each row is used once, and no site is empty."""

import re
from dataclasses import replace

import numpy as np

from nucfl.config.data import DEFAULT_CLIENTS, Data
from nucfl.data.dataset import Dataset
from nucfl.data.storage import Indices
from nucfl.errors import InputError
from nucfl.runtime.seeds import derive_rng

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


def partition(source: Dataset, data: Data, seed: int) -> dict[str, Dataset]:
    rng = derive_rng(seed, "partition")
    clients = data.clients or DEFAULT_CLIENTS
    if data.partition == "natural" or data.site_column:
        if source.site_ids is None:
            raise InputError(
                f"{source.origin} does not say whose each row is, which a natural partition needs: "
                "data.site_column in a table, `writer` in an .npz, or writers.npz in an idx folder."
            )
        present = np.unique(source.site_ids)
        if data.clients is None:
            shares = by_group(source.site_ids)
            if data.site_column:
                names = [re.sub(r"[/\\]", "-", source.site_names[group]) for group in present]
                if len(set(names)) == len(names):
                    return {n: source.take(rows) for n, rows in zip(names, shares, strict=True)}
        elif clients > len(present):
            raise InputError(
                f"data.clients = {clients}, but the rows come from only {len(present)} writers or "
                "sites. Lower it, or leave it out to get one site for each."
            )
        else:
            shares = natural(source.site_ids, clients, rng)
    else:
        shares = _deal(source, data, clients, rng)
    source = replace(source, site_ids=None, site_names=())
    return {f"site-{number}": source.take(rows) for number, rows in enumerate(shares)}


def _deal(source: Dataset, data: Data, clients: int, rng: np.random.Generator) -> list[Indices]:
    """Deal rows, or else whole groups, at random. A group counts under its commonest label."""
    group, labels = None, source.y
    if source.groups is not None:
        group = np.unique_inverse(source.groups).inverse_indices
        labels = commonest_labels(group, source.y)
    if clients > len(labels):
        raise InputError(
            f"data.clients = {clients}, but there are only {len(labels)} "
            f"{'rows' if group is None else 'groups'} to share. "
            f"Lower data.clients{' or raise data.limit' if data.limit else ''}."
        )
    if data.partition == "iid":
        shares = iid(len(labels), clients, rng)
    else:
        shares = dirichlet(labels, clients, data.alpha, rng)
    if group is None:
        return shares
    members = by_group(group)
    return [np.concatenate([members[number] for number in share]) for share in shares]
