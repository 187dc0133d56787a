"""splits.csv, which says where each row went. It holds no value or id, and is in no message."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nucfl.client.rows import SiteRows
from nucfl.cohort.layout import STAGES
from nucfl.cohort.tally import list_stages
from nucfl.config.sections import Config
from nucfl.data.splits import SiteData
from nucfl.runtime.files import escape_formula


class Line(NamedTuple):
    site: str
    row: int  # from 1, among the rows that were read from the source
    split: str  # a step of the flow: one of STAGES, "guard" or "limit"
    fold: str = ""


def trace_rows(rows: SiteRows) -> Iterator[Line]:
    """A line for each row that data.limit kept."""
    used, folds = _list_places(rows.data), [] if rows.folds is None else rows.folds.tolist()
    stages = list_stages(rows.data, rows.plan.config).tolist()
    folds += [""] * (len(used) - len(folds))  # only the training rows, which come first, have one
    for place, stage, fold in zip(used, stages, folds, strict=True):
        yield Line(rows.name, place + 1, STAGES[stage], fold)
    for place in set(_list_places(rows.held)) - set(used):
        yield Line(rows.name, place + 1, "guard")


def _list_places(data: SiteData) -> list[int]:
    parts = data.train, data.holdout, data.test
    return [place for part in parts if part.places is not None for place in part.places.tolist()]


def list_limited(site: str, source_rows: int, kept: Iterable[Line]) -> list[Line]:
    """The lines of the source's other rows."""
    others = set(range(1, source_rows + 1)) - {line.row for line in kept}
    return [Line(site, row, "limit") for row in others]


def write_splits(lines: Iterable[Line], config: Config) -> str:
    width = len(Line._fields) - (not config.evaluation.folds)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(Line._fields[:width])
    writer.writerows(
        (escape_formula(site), row, split, escape_formula(fold))[:width]
        for site, row, split, fold in lines
    )
    return text.getvalue()
