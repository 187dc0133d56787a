"""From finished runs to rows: means, deviations and paired differences."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

from nucfl.compare.at_site import measure_at_site
from nucfl.compare.store import jobs_of
from nucfl.compare.sweep import Cell
from nucfl.runs.folder import RunFolder


@dataclass(frozen=True)
class Outcome:
    setting: str
    method: str
    variant: str  # empty for the model as trained
    seed: int
    metrics: Mapping[str, Any]
    folder: Path


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # the 95% t interval; None with one pair


@dataclass(frozen=True)
class Row:
    method: str
    variant: str
    outcomes: Sequence[Outcome]
    against: "Row | None"

    @property
    def name(self) -> str:
        return f"{self.method} + {self.variant}" if self.variant else self.method

    def values(self, metric: str) -> dict[int, float]:
        by_seed = {outcome.seed: outcome.metrics.get(metric) for outcome in self.outcomes}
        return {seed: value for seed, value in by_seed.items() if value is not None}

    def mean(self, metric: str) -> float | None:
        values = self.values(metric).values()
        return statistics.fmean(values) if values else None

    def deviation(self, metric: str) -> float | None:
        values = self.values(metric).values()
        return statistics.stdev(values) if len(values) > 1 else None

    def difference(self, metric: str) -> Difference | None:
        """Seed by seed, since a seed fixes the partition and the first weights."""
        theirs = self.against.values(metric) if self.against else {}
        gaps = [ours - theirs[seed] for seed, ours in self.values(metric).items() if seed in theirs]
        if len(gaps) < 2:
            return Difference(gaps[0], None) if gaps else None
        error = statistics.stdev(gaps) / math.sqrt(len(gaps))
        mean, margin = statistics.fmean(gaps), float(stdtrit(len(gaps) - 1, 0.975)) * error
        return Difference(mean, (mean - margin, mean + margin))


@dataclass(frozen=True)
class Table:
    setting: str
    rows: Sequence[Row]


def outcomes_of(cell: Cell, out: Path) -> list[Outcome]:
    trained, *variants = jobs_of(cell, out)
    if not trained.finished:
        return []
    outcomes = []
    for job in [trained, *(job for job in variants if job.finished)]:
        summary = RunFolder(job.folder).summary()
        measured = summary.calibrated if job.variant else summary.raw
        if cell.site:
            measured = measure_at_site(job.folder, summary, cell.site, cell.role)
        if measured:
            metrics = {
                **measured,
                "mean_beta": summary.mean_beta,
                "temperature": summary.temperature,
            }
            names = cell.setting, cell.method, job.variant or ""
            outcomes.append(Outcome(*names, cell.seed, metrics, job.folder))
    return outcomes


def build_tables(cells: Sequence[Cell], outcomes: Sequence[Outcome]) -> list[Table]:
    """One table a setting: every method as trained, then every method with each variant.

    A row is set against the first method with the same variant, so that a post-hoc gain is not
    credited to a training method. Where there is no such other row, it is set against the first.
    """
    found = defaultdict(list)
    for outcome in outcomes:
        found[outcome.setting, outcome.method, outcome.variant].append(outcome)
    layout: dict[str, dict[str, dict[str, None]]] = {}
    for cell in cells:
        for variant in ("", *cell.variants):
            layout.setdefault(cell.setting, {}).setdefault(variant, {})[cell.method] = None
    baseline, tables = cells[0].method, []
    for setting, variants in layout.items():
        rows: dict[tuple[str, str], Row] = {}
        for variant, methods in variants.items():
            for method in methods:
                against = rows.get((baseline, variant)) or rows.get((baseline, ""))
                own = found[setting, method, variant]
                rows[method, variant] = Row(method, variant, own, against)
        tables.append(Table(setting, list(rows.values())))
    return tables
