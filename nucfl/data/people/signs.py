"""A sign of whose each row is, and how several signs are joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nucfl.data.schema.naming import MISSING, MISSING_NUMBER, hash_ids

Ids = NDArray[np.int64]  # one a row. They are hashes, equal at every site, and never leave one
BLANK = -1  # the id of a row about which a sign says nothing
FEW_VALUES = 10  # so few may name kinds of thing, and not people

# A named sign is data.group's. A strong one groups the rows unasked, and a weak one stops to ask.
# All count for the floors, which is the only use of a faint one and of the operator's own.
Strength = Literal["named", "own", "strong", "weak", "faint"]


@dataclass(frozen=True, eq=False)
class Sign:
    name: str  # as data.group or data.confirm would name it
    words: str  # what the rows of one person share, as in "a value of mrn"
    ids: Ids
    strength: Strength
    columns: tuple[int, ...] = ()  # as in a Finding

    @cached_property
    def count(self) -> int:
        return len(np.unique(self.ids[self.ids != BLANK]))

    @property
    def repeats(self) -> bool:
        return bool(self.count < np.count_nonzero(self.ids != BLANK))


def read_ids(texts: Sequence[str]) -> Ids:
    """A text that stands for a missing value names nobody."""
    is_blank = [text.lower() in MISSING or text.lower() in MISSING_NUMBER for text in texts]
    return np.where(is_blank, BLANK, hash_ids(texts))


def join(owners: Ids, ids: Ids) -> Ids:
    """Rows that share an owner or an id, directly or through other rows, get one owner.

    That is the least of theirs, so a patient whom nothing joins to another keeps the id that other
    sites know them by. Negative owners stand for single rows, and are taken last.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    known = ids != BLANK
    distinct, nodes = np.unique_inverse(owners.view(np.uint64))
    others = len(distinct) + np.unique_inverse(ids[known])[1]
    size = int(others.max(initial=len(distinct))) + 1
    graph = coo_array((np.ones(len(others), bool), (nodes[known], others)), shape=(size, size))
    components = connected_components(graph, directed=False)[1][: len(distinct)]
    _, first, index = np.unique(components, return_index=True, return_inverse=True)
    return np.asarray(distinct[first][index][nodes].view(np.int64))


def count(ids: NDArray[Any]) -> int:
    return len(np.unique(ids))


def as_groups(owners: Ids) -> Ids:
    return owners & np.iinfo(np.int64).max
