"""What a real site keeps for itself: its table with nothing hidden, and where each row went."""

import numpy as np

from nucfl.client.rows import SiteRows
from nucfl.cohort import figures
from nucfl.cohort.layout import Layout
from nucfl.cohort.splits import list_limited, trace_rows, write_splits
from nucfl.cohort.tally import Tally
from nucfl.data.splits import SiteData, people_of, pool
from nucfl.runs.cohort import Cohort, Count
from nucfl.runs.model import SiteSummary


def describe_own_rows(summary: SiteSummary, rows: SiteRows) -> None:
    summary.cohort = tabulate_own(rows)
    if source_rows := rows.held.train.source_rows:
        lines = list(trace_rows(rows))
        lines += list_limited(rows.name, source_rows, lines)
        summary.splits = write_splits(sorted(lines), rows.plan.config)


def tabulate_own(rows: SiteRows) -> Cohort:
    data, config, schema = rows.data, rows.plan.config, rows.plan.agreed
    if schema.columns:  # its own schema names every category, however rare
        own = pool([data.train, data.holdout, data.test]).describe()
        kept = {"columns": own.columns, "moments": own.moments, "shape": own.shape}
        schema = schema.model_copy(update=kept)
    layout = Layout(schema, config, floor=1)
    tally, nothing = Tally(rows, layout), np.zeros(layout.size, bool)
    steps = figures.list_steps(config, data.train.groups is not None, not len(data.train))
    cohort = figures.start_table(layout, config)
    cohort.overall = figures.read_column(layout, figures.list_own_figures(tally, nothing), steps)
    for name, sums in zip(layout.outcomes, tally.values[1:], strict=True):
        if sums[0, 0]:
            column = figures.read_total(layout, sums, nothing, np.zeros(layout.size))
            group = cohort.by_outcome[name] = figures.read_column(layout, column)
            group.outcome = {}
    (rows_before, people_before), (rows_now, people_now) = map(_count, (rows.held, data))
    guard = Count(rows=rows_before - rows_now, people=people_before - people_now)
    limit = figures.count_limited(data.train.limited, 1) if config.data.limit else None
    figures.set_read(cohort.overall, limit, guard if guard.rows else None)
    return cohort


def _count(data: SiteData) -> tuple[int, int]:
    people = people_of(data.train, data.holdout, data.test)
    return len(people), len(np.unique(people))
