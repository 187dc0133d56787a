"""All the metrics of a finished model, measured on the test rows of any federation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from nucfl import core
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import binned_ece, compute_metrics
from nucfl.evaluation import baselines, risk_metrics
from nucfl.evaluation.assessment import COMPARED, Assessment, count_correct
from nucfl.evaluation.baselines import Baseline
from nucfl.evaluation.bins import ece_uncertainty
from nucfl.evaluation.classes import (
    BaseRate,
    ClassMetrics,
    compare_with_base_rate,
    describe_classes,
    withhold_classes,
)
from nucfl.evaluation.publishing import RiskSums, publish_metrics, publish_sites
from nucfl.evaluation.risk_histogram import (
    Headcount,
    HoldoutRisks,
    Risks,
    SubgroupRisks,
    count_outcomes,
)
from nucfl.evaluation.scores import EDGES, at_or_above
from nucfl.evaluation.survival import SurvivalMetrics
from nucfl.evaluation.thresholds import Rule, Thresholds


def summarise_bins(sums: core.Arrays) -> dict[str, Any]:
    """One stage's metrics, their uncertainty and, where it was counted, error against coverage."""
    result: dict[str, Any] = compute_metrics(sums) | ece_uncertainty(sums["top"], sums.get("pairs"))
    if hidden := result["ece"] - binned_ece(sums["top"]):  # by blocks that predict as one
        low, high = result["ece_interval"]
        result["ece_interval"] = [low, min(1.0, high + hidden)]
    if "risk" in sums:
        occupied = sums["risk"][0] > 0
        accepted, errors = at_or_above(sums["risk"])[:, occupied].astype(int).tolist()
        threshold = EDGES[occupied].tolist()
        result["risk_curve"] = {"threshold": threshold, "accepted": accepted, "errors": errors}
    return result


Measurement = dict[str, Any]  # accuracy, ECE and the like, with intervals and the bins behind them


def beyond_noise(metrics: Measurement) -> bool:
    """Whether the ECE is above what 95% of perfectly calibrated models would show."""
    return bool(metrics["ece"] > metrics["noise_ceiling"] + 1e-12)


class MeasuredDecision(BaseModel):
    count: int
    accepted: float | None
    error: float | None
    covered: float | None
    set_size: float | None


class Metrics(BaseModel):
    """Every field but `raw` describes the model with its calibrator."""

    raw: Measurement
    calibrated: Measurement | None = None
    by_class: list[ClassMetrics] = Field(default_factory=list)
    base_rate: BaseRate | None = None
    clinical: risk_metrics.ClinicalMetrics | None = None
    risk_of: str | None = None  # the class whose risk is judged, even if `clinical` is withheld
    # Where it is withheld, how the mean risk is off, if that is by more than chance.
    withheld_risk: Literal["too low", "too high"] | None = None
    baselines: dict[str, Baseline] = Field(default_factory=dict)  # the simplest first
    measured: MeasuredDecision | None = None
    # With a time to an event, all the above is about the risk by the horizon.
    survival: SurvivalMetrics | None = None
    # With several findings, `raw` and `calibrated` are means over those of each.
    findings: dict[str, "Metrics | None"] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)  # about one finding
    changed_predictions: int | None = 0  # None where it may be too few people to show
    sites: tuple[str, ...] = Field(default=(), exclude=True)  # those whose rows they are from

    @property
    def final(self) -> Measurement:
        return self.calibrated or self.raw

    @property
    def is_risk(self) -> bool:
        return self.risk_of is not None or self.clinical is not None


@dataclass(frozen=True)
class Evaluator:
    calibrator: Calibrator
    thresholds: Thresholds  # or a model's card
    classes: Sequence[str]
    bins: int = 20
    subgroups: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each column's levels
    sites_in_detail: bool = True

    @property
    def positive(self) -> int | None:
        """The class whose risk is measured. If none is named, it is the second of two."""
        named = self.thresholds.positive
        return 1 if named is None and len(self.classes) == 2 else named

    @property
    def risk_of(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    def evaluate(
        self,
        federation: core.Federation,
        observe: Callable[[str, core.Arrays], object] | None = None,
    ) -> Metrics:
        """Show `observe` each site's Assessment. Raise UnansweredError if none has test rows."""
        rule = Rule.model_validate(self.thresholds.thresholds())
        total = federation.sum(Assessment(**self._risk_fields, bins=self.bins, rule=rule), observe)
        sums, floor = total.sums, federation.floor
        clinical, risks = self._measure_risks(federation)
        is_calibrated = self.calibrator.method != "none"
        metrics = Metrics(
            raw=summarise_bins(core.select_prefix("raw", sums)),
            calibrated=summarise_bins(core.select_prefix("calibrated", sums))
            if is_calibrated
            else None,
            clinical=clinical,
            risk_of=self.risk_of,
            measured=_measure_decision(rule, sums),
            changed_predictions=int(sums["changed"]),
            sites=total.sites,
        )
        self._add_classes(metrics, sums, rule, federation)
        if floor > 1:
            publish_metrics(metrics, sums, risks, self.thresholds, floor, federation.note)
            keeps_classes = self.calibrator.method in ("none", "temperature")
            if sums["changed_people"] < floor and not keeps_classes:
                metrics.changed_predictions = None
        self._add_baselines(metrics, sums, risks, floor)
        return metrics

    def measure_holdout_risks(
        self, federation: core.Federation
    ) -> dict[str, risk_metrics.RiskMetrics | None]:
        """Measure each site's risks on its calibration split, for sites with no test rows."""
        try:
            risks, sites = self._sum_risks(federation, HoldoutRisks)
        except core.UnansweredError:
            return {}  # the report says that no site shared metrics
        floor = federation.floor
        return publish_sites(sites, risks, floor, federation.note) if floor > 1 else sites

    def _add_baselines(
        self, metrics: Metrics, sums: core.Arrays, risks: RiskSums | None, floor: int
    ) -> None:
        """The prevalence's log loss shows the classes' counts, so it is withheld along with any."""
        found, counts = metrics.baselines, np.array([each.rows for each in metrics.by_class], float)
        if metrics.clinical and risks:
            # A floor blurs the pairs of rare cases in one group, but the sums by class keep them.
            rows, pairs = sums["classes/rows"], sums["classes/pairs"]
            rare = int(rows.argmin()) if len(rows) == 2 else self.positive
            least = pairs[rare] / max(rows[rare], 1) if floor > 1 else 1.0
            found[baselines.PREVALENCE] = baselines.compare_with_prevalence(risks.overall, least)
        elif self.positive is None and counts.sum() == metrics.raw["count"]:
            found[baselines.PREVALENCE] = baselines.compare_with_class_mix(
                counts, metrics.final["nll"]
            )
        for name in COMPARED if metrics.calibrated else [baselines.REGRESSION]:
            if (gains := sums[f"gains/{name}"])[0]:
                found[name] = baselines.measure_baseline(gains)

    def _add_classes(
        self, metrics: Metrics, sums: core.Arrays, rule: Rule, federation: core.Federation
    ) -> None:
        labels, rows = sums["raw/by_class"][2].sum(1), metrics.raw["count"]
        shown = withhold_classes(core.select_prefix("classes", sums), federation.floor, rows)
        accepts, correct = rule.accept_threshold is not None, count_correct(sums, "calibrated")
        by_class = describe_classes(shown, self.classes, accepts, rule.has_sets)
        metrics.base_rate = compare_with_base_rate(shown, self.classes, labels, correct)
        if shown["rows"].sum() < rows:
            # A class with no rows here would be taken for one that nobody has.
            by_class = [each for each in by_class if each.rows]
            federation.note(
                "The metrics by class leave out some rows: a class of too few people, at a site or "
                "in all, is withheld along with the next smallest."
            )
        metrics.by_class = by_class

    def _sum_risks(
        self, federation: core.Federation, kind: type[Risks], threshold: float | None = None
    ) -> tuple[RiskSums, dict[str, risk_metrics.RiskMetrics | None]]:
        """Return the total, and the metrics of each site whose own sums the server can see."""
        by_site: dict[str, risk_metrics.RiskMetrics | None] = {}
        heads = {}

        def record(site: str, sums: core.Arrays) -> None:
            by_site[site] = risk_metrics.measure_site_risks(sums, self.sites_in_detail)
            heads[site] = Headcount.of(sums)

        query = kind(**self._risk_fields, threshold=threshold)
        return RiskSums(federation.sum(query, record).sums, heads), by_site

    @property
    def _risk_fields(self) -> dict[str, Any]:
        grouped = self.thresholds.grouped
        return {"calibrator": self.calibrator, "positive": self.positive, "grouped": grouped}

    def _measure_risks(
        self, federation: core.Federation
    ) -> tuple[risk_metrics.ClinicalMetrics | None, RiskSums | None]:
        if self.positive is None:
            return None, None
        threshold = self.thresholds.flags_from(len(self.classes))
        try:
            risks, by_site = self._sum_risks(federation, Risks, threshold)
        except core.UnansweredError as cause:
            federation.note(f"The risks are not evaluated, because {cause}.")
            return None, None
        name, named = self.classes[self.positive], self.thresholds.positive is not None
        clinical = risk_metrics.measure_overall_risks(risks.overall, name, named, threshold)
        clinical.sites = by_site if len(by_site) > 1 else {}
        for column, levels in self.subgroups.items():
            query = SubgroupRisks(**self._risk_fields, column=column, levels=list(levels))
            by_level: dict[str, core.Arrays] = {}
            with suppress(core.UnansweredError):  # the note below counts the rows that are missing
                by_level = query.by_level(federation.sum(query).sums)
            clinical.subgroups[column] = risk_metrics.measure_subgroups(by_level)
            risks.subgroups[column] = {level: Headcount.of(own) for level, own in by_level.items()}
            lacking = clinical.rows - sum(count_outcomes(own).sum() for own in by_level.values())
            if lacking > 0:
                count = f"{lacking:,.0f}" if lacking >= federation.floor else "a few"
                federation.note(
                    f"The metrics by {column} lack {count} of the {clinical.rows:,} test rows, "
                    "which their sites withheld (see --min-rows)."
                )
        return clinical, risks


def _measure_decision(rule: Rule, sums: core.Arrays) -> MeasuredDecision:
    count = float(sums["raw/top"][0].sum())
    accepted, errors, covered, members = (
        float(sums[name]) for name in ("accepted", "accepted_errors", "covered", "members")
    )
    return MeasuredDecision(
        count=round(count),
        accepted=accepted / count if rule.accept_threshold is not None else None,
        error=errors / accepted if accepted else None,
        covered=covered / count if rule.has_sets else None,
        set_size=members / count if rule.has_sets else None,
    )
