"""Under masks the server cannot compare the sites' columns, so each site checks its own."""

import logging

from nucfl.client.rows import SiteRows
from nucfl.data.checks.comparison import compare_columns
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import align_moments
from nucfl.data.splits import describe

log = logging.getLogger("nucfl")


class ColumnCheck:
    def __init__(self, name: str, min_rows: int) -> None:
        self.warnings: list[str] = []  # for the site's operator alone
        self._name, self._min_rows = name, min_rows
        self._experiment: str | None = None

    def check(self, rows: SiteRows) -> None:
        """Once in a run."""
        if self._experiment == rows.plan.experiment:
            return
        self._experiment, self.warnings = rows.plan.experiment, []
        privacy = rows.plan.config.privacy
        if not privacy.secure_aggregation or privacy.epsilon:  # a noised total would mislead
            return
        total, own = rows.plan.agreed, describe(rows.data, self._min_rows)
        pairs = zip(total.moments, align_moments(total, own, len(total.moments)), strict=True)
        rest = total.model_copy(update={"moments": [_subtract(*pair) for pair in pairs]})
        found = compare_columns(total, {self._name: own, "the other sites": rest})
        self.warnings = [str(finding) for finding in found]
        for warning in self.warnings:
            log.warning("%s", warning)


def _subtract(total: Moments, part: Moments) -> Moments:
    """The total itself if it cannot hold the part, as when the site joined late."""
    if (count := total.count - part.count) <= 0:
        return total
    mean = total.mean + (total.mean - part.mean) * part.count / count
    between = (mean - part.mean) ** 2 * count * part.count / total.count
    if (squares := total.squares - part.squares - between) < -1e-9 * total.squares:
        return total
    # Where the others' values are all alike, only rounding is left.
    squares = squares if squares > 1e-9 * total.squares else 0.0
    mean = mean if abs(mean) > 1e-9 * abs(part.mean) else 0.0
    return total.model_copy(update={"count": count, "mean": mean, "squares": squares})
