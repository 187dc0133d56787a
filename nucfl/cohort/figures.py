"""From cells to the stored table.

A column is two arrays by cell: its values, and which are shown. The cells of a number's moments
hold whether it has a mean, then the mean, then the SD.
"""

import math
from collections.abc import Sequence

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.cohort.layout import MOST_INPUTS, MOST_LEVELS, STAGES, Block, Layout, Mask
from nucfl.cohort.tally import Tally
from nucfl.config.sections import Config
from nucfl.data.dataset import Limited
from nucfl.data.dictionary.names import units_of
from nucfl.errors import listing
from nucfl.runs.cohort import Cohort, CohortGroup, CohortInput, Count, InputFigures

Column = tuple[Floats, Mask]
_NO_MEAN, _EXACT, _ROUNDED = range(3)
_ROWS_WORTH = 4  # a site's rounded mean is no finer than so many rows' part in it


def start_table(layout: Layout, config: Config) -> Cohort:
    """Its headings, with no figure yet."""
    schema, units = layout.schema, units_of(config.read_options())
    event = None if layout.event is None else schema.classes[layout.event]
    label = config.data.labels[0]
    cohort = Cohort(label=label, event=event, is_folded=bool(config.evaluation.folds))
    for block in layout.inputs:
        name = schema.columns[block.place].name
        is_number = block.kind == "moments"
        cohort.inputs[name] = CohortInput(
            kind="number" if is_number else "flag" if block.is_flag else "category",
            unit=units.get(name),
        )
    if len(schema.columns) > MOST_INPUTS:
        cohort.notes.append(f"Only the first {MOST_INPUTS} inputs are described.")
    if many := [column.name for column in schema.columns if len(column.categories) > MOST_LEVELS]:
        cohort.notes.append(f"The categories of {listing(many)} are too many to list.")
    return cohort


def list_own_figures(tally: Tally, hidden: Mask) -> Column:
    layout, values, shown = tally.layout, tally.values[0].copy(), ~hidden
    for block in layout.inputs:
        if block.kind == "moments" and block.place in tally.moments:
            mean, sd = tally.moments[block.place]
            # An exact mean of whole numbers would show how many they are, and so how many lack one.
            error = _ROWS_WORTH * sd / values[0, 0] if hidden[block.cells.start - 1] else None
            _put_moments((values, shown), block, mean, sd, error)
    values[layout["events"].cells.start :, 1] = 0
    return values * shown[:, None], shown


def read_total(layout: Layout, sums: Floats, hidden: Mask, held: Floats) -> Column:
    """`sums` are one group's in `CohortTotal`, and `held` counts the sites in each cell."""
    values, shown = sums.copy(), ~hidden
    for block in layout.inputs:
        count, total, squares = values[block.cells, 0] if block.kind == "moments" else (0, 0, 0)
        if count < 1:
            continue
        (centre, spread), shift, error = layout.scale(block), total / count, None
        variance = max(squares - total * shift, 0) / max(count - 1, 1)
        if hidden[before := block.cells.start - 1] and (sites := held[before]):
            unseen = (layout.floor - 1) * sites * values[0, 0] / values[0, 1]
            of_variance = abs(variance - 1) + 2 * shift**2
            bias = unseen * max(abs(shift), of_variance / 2 / max(math.sqrt(variance), 0.1))
            error = spread * (bias + 3 * math.sqrt(sites)) / count
        mean, sd = centre + spread * shift, spread * math.sqrt(variance)
        _put_moments((values, shown), block, mean, sd, error)
    return values, shown


def add_columns(layout: Layout, columns: Sequence[Column]) -> Column:
    """The overall column where there is no masked sum. It shows what every site shows."""
    by_site = np.array([values for values, _ in columns])
    values, shown = by_site.sum(0), np.all([shown for _, shown in columns], 0)
    for block in layout.inputs:
        if block.kind != "moments":
            continue
        counts, (_, means, sds) = by_site[:, block.cells.start - 2, 0], by_site[:, block.cells, 0].T
        if len(columns) == 1:
            continue
        shown[block.cells] &= shown[block.cells.start - 2]
        if shown[block.cells.start] and (count := counts.sum()):
            mean = counts @ means / count
            squares = (counts - 1) @ np.square(sds) + counts @ np.square(means - mean)
            _put_moments((values, shown), block, mean, math.sqrt(squares / max(count - 1, 1)), None)
    return values, shown


def _put_moments(column: Column, block: Block, mean: float, sd: float, error: float | None) -> None:
    """With an `error`, they are rounded to a power of ten that covers it, if that leaves a use."""
    values, shown = column
    if error is None or not sd:
        values[block.cells, 0] = _EXACT, mean, sd
        return
    digits = -math.ceil(math.log10(max(error, sd / 100)))
    values[block.cells, 0] = _ROUNDED, round(mean, digits), round(sd, digits)
    shown[block.cells] &= 10.0**-digits <= sd / 2


def read_column(layout: Layout, column: Column, steps: Sequence[str] = ()) -> CohortGroup:
    """`steps` are those of the flow that the study has."""
    values, shown = column
    rows, people = (
        [round(n) if is_shown else None for n, is_shown in zip(own, shown.tolist(), strict=True)]
        for own in values.T.tolist()
    )
    group, outcome = CohortGroup(rows=rows[0], people=people[0]), layout["outcome"]
    group.outcome = dict(zip(outcome.levels, rows[outcome.cells], strict=True))
    for block in layout.inputs:
        name = layout.schema.columns[block.place].name
        if block.kind == "counts":
            *counts, other, missing = rows[block.cells]
            named = dict(zip(block.levels, counts, strict=True))
            group.inputs[name] = InputFigures(missing=missing, counts=named, other=other)
            continue
        figures, (state, mean, sd) = group.inputs[name], values[block.cells, 0].tolist()
        figures.other = 0
        if shown[block.cells.start] and state != _NO_MEAN:
            figures.mean, figures.sd, figures.is_rounded = mean, sd, state == _ROUNDED
    if steps:
        limit = layout["limit"].cells.start
        set_read(group, Count(rows=rows[limit], people=people[limit]) if "limit" in steps else None)
    by_stage = (own[layout["splits"].cells] for own in (rows, people))
    for stage, *count, events in zip(STAGES, *by_stage, rows[layout["events"].cells], strict=True):
        if stage in steps:
            events = None if layout.event is None else events
            group.flow[stage] = Count(rows=count[0], people=count[1], events=events)
    return group


def set_read(group: CohortGroup, limit: Count | None, guard: Count | None = None) -> None:
    """Begin the flow with the rows that were read, and those that were left out of them."""
    left_out = {key: own for key, own in (("limit", limit), ("guard", guard)) if own}
    parts = [Count(rows=group.rows, people=group.people), *left_out.values()]
    rows, people = [own.rows for own in parts], [own.people for own in parts]
    read = Count(
        rows=None if None in rows else sum(filter(None, rows)),
        people=None if None in people else sum(filter(None, people)),
    )
    group.flow = {"read": read, **left_out} | {k: v for k, v in group.flow.items() if k in STAGES}


def count_limited(limited: Limited, floor: int) -> Count:
    if any(0 < people < floor for people in (limited.affected, limited.people)):
        return Count(rows=None, people=None)
    return Count(rows=limited.rows, people=limited.people)


def list_steps(config: Config, is_grouped: bool, only_tests: bool) -> list[str]:
    data, has_holdout = config.data, bool(config.data.holdout) and not only_tests
    has_conformal = has_holdout and config.decision.wanted
    steps = {"read": True, "limit": bool(data.limit), "train": not only_tests}
    steps |= {"calibration": has_holdout, "conformal": has_conformal}
    steps |= {"unused": has_conformal and is_grouped, "test": only_tests or bool(data.test)}
    return [step for step, is_taken in steps.items() if is_taken]
