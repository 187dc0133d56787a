"""Rows that belong together, such as one patient's, and must stay on one side of every split."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nucfl.data.schema.names import normalize_value
from nucfl.runtime.seeds import derive_seed

Ids = NDArray[np.int64]


def hash_ids(names: Iterable[str]) -> Ids:
    """Numbers for identifiers, equal at every site however its program wrote them (012, 12.0)."""
    return np.array(
        [derive_seed(0, "group", normalize_value(name)) for name in names], dtype=np.int64
    )


def draw(groups: Ids, seed: int, purpose: str) -> NDArray[np.float64]:
    """A number in [0, 1) for each row, which depends on the seed and the row's group alone."""
    distinct, index = np.unique_inverse(groups)
    draws = [derive_seed(seed, purpose, group) >> 10 for group in distinct.tolist()]
    return np.array(draws, dtype=np.float64)[index] / 2**53


def commonest_labels(group: Ids, labels: Ids) -> Ids:
    """For groups that are numbered from 0, the label that most of each one's rows have."""
    pairs, counts = np.unique(np.column_stack([group, labels]), axis=0, return_counts=True)
    commonest = np.zeros(group.max() + 1, dtype=np.int64)
    for number, label in pairs[np.argsort(counts, kind="stable")].tolist():
        commonest[number] = label
    return commonest
