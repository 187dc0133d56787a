"""From finished runs to rows: means, deviations and paired differences."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

from nucfl.compare.sweep import Cell, Role, jobs_of
from nucfl.config.sections import Evaluation
from nucfl.errors import InputError, suggestion
from nucfl.evaluation.risk_metrics import RiskMetrics
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import read_simulated_sites
from nucfl.runs.records import Summary


@dataclass(frozen=True)
class RunResult:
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
    results: Sequence[RunResult]
    against: "Row | None"

    @property
    def name(self) -> str:
        return f"{self.method} + {self.variant}" if self.variant else self.method

    def values(self, metric: str) -> dict[int, float]:
        by_seed = {result.seed: result.metrics.get(metric) for result in self.results}
        return {seed: value for seed, value in by_seed.items() if value is not None}

    def mean(self, metric: str) -> float | None:
        values = self.values(metric).values()
        return statistics.fmean(values) if values else None

    def deviation(self, metric: str) -> float | None:
        values = self.values(metric).values()
        return statistics.stdev(values) if len(values) > 1 else None

    def difference(self, metric: str) -> Difference | None:
        """Compare seed by seed, since a seed fixes the partition and the first weights."""
        theirs = self.against.values(metric) if self.against else {}
        ours = self.values(metric)
        changes = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        if len(changes) < 2:
            return Difference(changes[0], None) if changes else None
        error = statistics.stdev(changes) / math.sqrt(len(changes))
        mean, margin = statistics.fmean(changes), float(stdtrit(len(changes) - 1, 0.975)) * error
        return Difference(mean, (mean - margin, mean + margin))


@dataclass(frozen=True)
class SettingTable:
    setting: str
    rows: Sequence[Row]

    @property
    def has_risks(self) -> bool:
        """A private run's noised sums give a risk no log loss."""
        return any(
            any(row.values("is_risk").values()) and row.values("log_loss") for row in self.rows
        )


def results_of(cell: Cell, out: Path) -> list[RunResult]:
    trained, *variants = jobs_of(cell, out)
    if cell.weight_from or not trained.finished:  # a weight that is still to come has no run
        return []
    results = []
    for job in [trained, *(job for job in variants if job.finished)]:
        summary = RunFolder(job.folder).summary()
        measured = summary.calibrated if job.variant else summary.raw
        if cell.site:
            measured = measure_at_site(job.folder, summary, cell.site, cell.role)
        elif measured:
            measured = measured | _measure_risk(summary, measured, summary.clinical)
        if measured:
            metrics = {**measured, **summary.model_dump(include={"mean_beta", "temperature"})}
            names = cell.setting, cell.method, job.variant or ""
            results.append(RunResult(*names, cell.seed, metrics, job.folder))
    return results


def build_tables(cells: Sequence[Cell], results: Sequence[RunResult]) -> list[SettingTable]:
    """Build a table for each setting: every method as trained, then with each variant.

    A row is compared with the first method with the same variant, so that a post-hoc gain is not
    credited to a training method. Where there is no such other row, it is compared with the first.
    """
    found = defaultdict(list)
    for result in results:
        found[result.setting, result.method, result.variant].append(result)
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
        tables.append(SettingTable(setting, list(rows.values())))
    return tables


def measure_at_site(run: Path, summary: Summary, site: str, role: Role) -> dict[str, Any] | None:
    """Return the final model's metrics at `site`, or None if the site gave none."""
    names = [*summary.sites, *summary.external]
    name = next(filter(Evaluation(external=[site]).is_external, names), None)
    if name is None:
        raise InputError(f"sites: {run} has no site {site}. {suggestion(site, names)}")
    if role == "alone" and len(summary.sites) > 1:
        raise InputError(f"sites must list every site, or {site} does not train alone.")
    if role in ("member", "alone"):
        metrics = summary.sites[name].calibrated or summary.sites[name].raw
        clinical = summary.clinical
        risks = clinical and (
            clinical.sites.get(name) if summary.sites.keys() - {name} else clinical
        )
    else:
        own = read_simulated_sites(run).get(name) if role == "own" else None
        own_metrics = own.summary.own if own else summary.external.get(name)
        metrics, risks = (own_metrics.final, own_metrics.clinical) if own_metrics else (None, None)
    if metrics is None:
        return None
    return {**metrics, "site": name, **_measure_risk(summary, metrics, risks)}


def _measure_risk(
    summary: Summary, metrics: Mapping[str, Any], risks: RiskMetrics | None
) -> dict[str, float | None]:
    """Among more than two classes, a named class's risk has another log loss than they have."""
    is_risk = bool(summary.metrics and summary.metrics.is_risk)
    log_loss = metrics.get("nll")
    if is_risk and len(summary.classes) > 2:
        log_loss = risks.log_loss if risks else None
    gap = risks.mean_risk - risks.prevalence if risks else None
    auroc = risks.auroc if risks else None
    return {"is_risk": is_risk, "log_loss": log_loss, "auroc": auroc, "risk_gap": gap}
