"""Whose a new file's rows are, as far as that could make a few people look like many."""

from collections.abc import Sequence

import numpy as np

from nucfl.calibration.metrics import Floats, Labels
from nucfl.config.data import NO_GROUP, ReadOptions
from nucfl.data.dataset import NewDataset
from nucfl.data.people.columns import column_sign, names_person, rate
from nucfl.data.people.signs import BLANK
from nucfl.data.schema.naming import column_key
from nucfl.drift.expected import Expected
from nucfl.drift.sample import FEWEST_COMPARED, Sample

_ROWS_EACH = 5
_NARROW = 1 / 4  # of the reference's deviation
_COMMON = 0.9


def find_people(rows: NewDataset, options: ReadOptions) -> Labels:
    """A doubtful sign is taken here, since that can only make a stop rarer."""
    people = np.arange(len(rows)) if rows.groups is None else rows.groups
    if rows.groups is not None or options.group == NO_GROUP:
        return people
    group = options.named_group and column_key(options.named_group)
    for cells in rows.unused:
        if cells.name == group or names_person(cells.name) or rate(cells):
            ids = column_sign(cells, "named").ids
            ids = np.where(ids == BLANK, -2 - np.arange(len(ids)), ids)
            people = min(people, ids, key=lambda own: len(np.unique(own)))
    return people


def is_of_few(sample: Sample, inputs: Sequence[Expected]) -> bool:
    """Whether rows with no id are a few patients' all the same, as a bedside monitor's are.

    Then a trait such as age has far fewer values than it would, and another goes with it; or most
    measurements hardly vary.
    """
    traits = [own for own in inputs if _tells_people_apart(own, sample.x[:, own.place])]
    measured = [(own, sample.x[:, own.place]) for own in traits if own.is_dense]
    narrow = [np.nanstd(values) < _NARROW * own.deviation for own, values in measured]
    if sum(narrow) > max(1, len(narrow) / 2):
        return True
    for own, values in measured:
        distinct = np.unique(values)
        step = 0.1 if (np.nan_to_num(distinct) % 1).any() else 1
        if len(distinct) < min(FEWEST_COMPARED, len(values) / _ROWS_EACH, own.deviation / step):
            others = (sample.x[:, other.place] for other in traits if other is not own)
            if any(_count_pairs(values, other) == len(distinct) for other in others):
                return True
    return False


def _count_pairs(first: Floats, second: Floats) -> int:
    return len(np.unique(np.nan_to_num(np.column_stack([first, second])), axis=0))


def _tells_people_apart(own: Expected, values: Floats) -> bool:
    """A column that has itself shifted shows nothing of whose the rows are."""
    if 2 * (np.isnan(values) | own.is_outside(values)).sum() > len(values):
        return False
    if own.column:
        return max(own.categories.values(), default=0) < _COMMON
    return own.is_dense or (own.flag is not None and own.deviation**2 > _COMMON * (1 - _COMMON))
