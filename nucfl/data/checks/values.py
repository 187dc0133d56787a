"""Checks for a layout that was read without error, but probably not as it was meant."""

import math
import re
from collections.abc import Iterator

import numpy as np

from nucfl.config.data import PIXELS
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.checks import ParsedSource
from nucfl.data.findings import Finding, Stop
from nucfl.data.schema import naming
from nucfl.data.tables.header import HEAD_ROWS


def check_header(source: ParsedSource) -> Iterator[Finding]:
    """If `data.label` names a class, a patient's row is taken for the header, and would leave."""
    table = source.table
    if not table or table.rows_above is None or not (label := table.find(source.options.label)):
        return
    numbers = [float(cells.name) for cells in table.columns if naming.is_number(cells.name)]
    # Positions, years and wavelengths are numbers too, but they run in one direction.
    counted = numbers == list(range(len(numbers))) or len(numbers) > 4
    series = counted and len(set(np.sign(np.diff(numbers)))) < 2
    # Each column votes on whether its heading is one more of its values.
    against, votes_for = table.rows_above, 0
    for cells in table.columns[:200]:
        texts = cells.texts.str.lower()
        digits = cells.matches("|".join([r"[-+0-9.,e ]*", *map(re.escape, naming.MISSING_NUMBER)]))
        if re.fullmatch(r"[-+]?[0-9][0-9.,e/: -]*", cells.name):
            against += not series
        elif cells.name and (texts == cells.heading.lower()).any():
            against += 1
        elif cells.name:
            votes_for += digits[cells.index].mean() > 0.5 or 2 * len(texts) <= len(table)
    recurs = (label.texts.str.lower() == label.heading.lower()).any()
    if against > votes_for and (recurs or table.rows_above or votes_for == 0):
        problem = (
            f"has {label.heading!r} in a row of data, not in a header. Set data.label to the name "
            "of the column of classes, and data.columns if there is no header."
        )
        prefix = f"{table.origin} "
        yield Stop(problem, "missing-column", "data.label", prefix=prefix, is_root_cause=True)


def check_hidden_header(source: ParsedSource) -> Iterator[Finding]:
    """Under data.columns, a header could pass for a row, and hide what columns hold."""
    table = source.table
    if not table or table.rows_above is not None:
        return
    # Each cell of the top rows votes on whether it is a heading. The settings have no say in it.
    votes, top = [], []
    for cells in table.columns[:200]:
        texts = cells.spellings.str.lower()
        rows = np.bincount(cells.index, minlength=len(texts))
        is_blank = np.array(texts.isin([*naming.MISSING, *naming.MISSING_NUMBER]), dtype=bool)
        is_word = ~is_blank & ~naming.matches(texts, r"[-+0-9.,e/: ]+")
        stands_out = (10 * rows[is_word].sum() <= max(10, len(table))) | (
            (rows == 1) & cells.has_few_values
        )
        vote = np.select([is_blank, is_word & stands_out, ~is_word | (rows > 1)], [0, 1, -1])
        votes.append(vote[cells.index[:HEAD_ROWS]])
        top.append(texts.to_numpy()[cells.index[:HEAD_ROWS]])
    for row in np.flatnonzero(np.sum(votes, 0) > 0):
        # A row that says "refused" throughout is no header.
        if 2 * len({column[row] for column in top}) > len(top):
            problem = (
                f"has a header in row {table.lines[row]}, which data.columns contradicts. Remove "
                "data.columns, or give it the same names. If that row is data, add a header."
            )
            prefix = f"{table.origin} "
            yield Stop(problem, "bad-setting", "data.columns", prefix=prefix, is_root_cause=True)
            return


def check_array_scales(source: ParsedSource) -> Iterator[Finding]:
    """Rows with two axes are scaled as one grey image, which drowns a sensor with small values."""
    x = source.dataset.x
    sides = [side for side in x.shape[1:] if side > 1]
    is_grey = x.ndim == 3 or (x.ndim == 4 and 1 in (x.shape[1], x.shape[3]))
    if len(sides) != 2 or not is_grey or x.dtype == np.uint8 or len(x) < FEWEST_PEOPLE:
        return
    step = math.ceil(math.prod(x.shape) / 10**6)
    sample = np.asarray(x[::step], dtype=np.float64).reshape(-1, *sides)
    lines = [line for axis in (1, 2) for line in np.moveaxis(sample, axis, 0)]
    # The edge of a picture hardly varies either, but that is because it is mostly one value.
    spreads = [line.std() for line in lines if 2 * (line == np.median(line)).sum() < line.size]
    if spreads and sample.std() >= 10 * min(spreads):
        yield Stop(
            f"has rows of shape {x.shape[1:]}, which would be scaled as one grey image. Their "
            "lines are on very different scales, so the small ones would be lost. If they are "
            "sensors, save x.reshape(len(x), -1) instead, in which each value is scaled by itself.",
            "bad-values",
            "data.confirm",
            prefix=f"{source.dataset.origin} ",
            subject=PIXELS,
        )
