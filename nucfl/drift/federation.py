"""The federation's reference, from sums that the sites have sent for other purposes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.data.schema.features import Moments
from nucfl.data.schema.floors import FEWEST_PUBLISHED
from nucfl.data.schema.schema import Schema
from nucfl.drift.reference import MOST_WITH_CELLS, InputFigures, InputReference
from nucfl.drift.sample import bound_share

# Where the floors may have moved this share of the people, as among many tiny sites, a histogram
# would make the column look narrower than it is.
_MOST_HIDDEN = 0.3


class Cells(NamedTuple):
    """One input's people in the sites' summed profile: by category, or else between `ends`."""

    counts: Floats
    ends: Floats | None = None
    is_scale: bool = False


def list_sparse(names: Sequence[str], moments: Sequence[Moments], rows: int) -> list[str]:
    """The columns that are mostly empty at one site, beyond chance."""
    gaps = (1 - (own.count + own.withheld) / max(rows, 1) for own in moments)
    are_sparse = (gap > 0.5 and bound_share(gap, rows, 2)[0] > 0.5 for gap in gaps)
    found = [name for name, is_sparse in zip(names, are_sparse, strict=True) if is_sparse]
    return found if rows >= FEWEST_PUBLISHED else []


def describe_federation(
    schema: Schema, profile: Mapping[int, Cells], sites: int, rows: int, sparse: Sequence[str]
) -> InputReference:
    """`profile` is by input, and would count `rows` but for gaps, groups and floors."""
    floor, inputs, names = max(FEWEST_PUBLISHED, schema.min_rows), {}, schema.input_names
    moved = (max(schema.min_rows, 1) - 1) * sites  # the most people whom one floor a site affects
    present = [min(1, (m.count + m.withheld) / max(schema.rows, 1)) for m in schema.moments]
    people = None
    if schema.is_grouped and profile:
        people = rows = int(max(cells.counts.sum() for cells in profile.values()))
    for place, (counts, ends, is_scale) in profile.items():
        hidden, figures = max(0, rows * present[place] - counts.sum()), None
        if ends is None:
            categories = schema.columns[place].categories
            figures = InputFigures.of_categories(categories, counts, floor, hidden)
        elif len(names) <= MOST_WITH_CELLS:
            if names[place] in schema.missing_zeros:  # that was decided after the profile was made
                counts = np.where(ends[:, 0] == 0, 0, counts)
            # Each block of neighbours in a class was counted at its mean.
            hidden += 0 if is_scale else moved * len(schema.classes)
            figures = InputFigures.of_cells(ends, counts, floor, is_scale, hidden)
        if figures and (ends is None or (figures.hidden or 0) < _MOST_HIDDEN):
            inputs[names[place]] = figures
    return InputReference(
        inputs=inputs,
        people=people and people // floor * floor,
        hidden_gaps=round(min(1, moved / max(schema.rows, 1)), 2),
        sparse=[name for name in names if name in sparse],
    )
