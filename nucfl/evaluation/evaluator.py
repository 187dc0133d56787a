"""All the metrics of a finished model, measured on the test rows of any federation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from nucfl import core
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, compute_metrics
from nucfl.calibration.query import Predictions
from nucfl.evaluation import risk_metrics
from nucfl.evaluation.bins import EvaluationBins, ece_uncertainty
from nucfl.evaluation.classes import (
    CLASS_SUMS,
    BaseRate,
    ClassMetrics,
    are_class_sums,
    compare_with_base_rate,
    describe_classes,
    sum_by_class,
)
from nucfl.evaluation.risk_histogram import HoldoutRisks, Risks, SubgroupRisks, count_outcomes
from nucfl.evaluation.thresholds import EDGES, Rule, Thresholds, at_or_above, histograms

_STAGES = ("raw", "calibrated")
_COUNTS = ("changed", "members")


class Assessment(EvaluationBins):
    """The sums over test rows at the end of a run, before and after the calibrator."""

    name = "assessment"
    wording = "summed bins and histograms of the test rows"

    calibrator: Calibrator
    rule: Rule = Rule()

    def compute(self, predictions: Predictions) -> core.Arrays:
        labels = predictions.labels
        raw = self.calibrator.uncalibrated(predictions.logits)
        probs = self.calibrator(predictions.logits)
        predicted, members = probs.argmax(1), self.rule.members(probs)
        covered, groups = members[np.arange(len(labels)), labels], predictions.groups
        accepted, classes = self.rule.accepts(probs), probs.shape[1]
        by_class = sum_by_class(predicted, labels, accepted, covered, classes, groups)
        sums = core.add_prefix("classes", by_class)
        sums["changed"] = np.array(float((predicted != raw.argmax(1)).sum()))
        sums["members"] = np.array(float(members.sum()))
        before = self._sum_stage(raw, predictions)
        after = before if probs is raw else self._sum_stage(probs, predictions)
        return sums | core.add_prefix("raw", before) | core.add_prefix("calibrated", after)

    def _sum_stage(self, probs: Floats, predictions: Predictions) -> core.Arrays:
        risk = histograms(probs, predictions.labels)[:2]
        return self._sum_bins(probs, predictions) | {"risk": risk}

    def shapes(self, classes: int) -> core.Shapes:
        stage = super().shapes(classes) | {"risk": (2, len(EDGES))}
        staged = core.add_prefix("raw", stage) | core.add_prefix("calibrated", stage)
        by_class = core.add_prefix("classes", dict.fromkeys(CLASS_SUMS, (classes,)))
        return staged | by_class | dict.fromkeys(_COUNTS, ())

    def is_possible(self, answer: core.Arrays) -> bool:
        counts = [*_COUNTS, *(f"{stage}/risk" for stage in _STAGES)]
        are_bins, by_class = super().is_possible, core.select_prefix("classes", answer)
        return (
            all(map(core.are_counts, [*(answer[name] for name in counts), *by_class.values()]))
            and all(are_bins(core.select_prefix(stage, answer)) for stage in _STAGES)
            and are_class_sums(by_class, answer["raw/top"][0].sum())
        )


def summarise_bins(sums: core.Arrays) -> dict[str, Any]:
    """One stage's metrics, their uncertainty and, where it was counted, error against coverage."""
    result: dict[str, Any] = compute_metrics(sums) | ece_uncertainty(sums["top"], sums.get("pairs"))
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
    measured: MeasuredDecision | None = None
    changed_predictions: int = 0
    sites: tuple[str, ...] = Field(default=(), exclude=True)  # those whose rows they are from

    @property
    def final(self) -> Measurement:
        return self.calibrated or self.raw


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

    def evaluate(
        self,
        federation: core.Federation,
        observe: Callable[[str, core.Arrays], object] | None = None,
    ) -> Metrics:
        """Show `observe` each site's Assessment. Raise UnansweredError if none has test rows."""
        rule, grouped = Rule.model_validate(self.thresholds.thresholds()), self.thresholds.grouped
        query = Assessment(bins=self.bins, grouped=grouped, calibrator=self.calibrator, rule=rule)
        total = federation.sum(query, observe)
        sums, by_class = total.sums, core.select_prefix("classes", total.sums)
        accepts, calibrated = rule.accept_threshold is not None, self.calibrator.method != "none"
        return Metrics(
            raw=summarise_bins(core.select_prefix("raw", sums)),
            calibrated=summarise_bins(core.select_prefix("calibrated", sums))
            if calibrated
            else None,
            by_class=describe_classes(by_class, self.classes, accepts, rule.has_sets),
            base_rate=compare_with_base_rate(by_class, self.classes),
            clinical=self._measure_risks(federation),
            measured=_measure_decision(rule, by_class, float(sums["members"])),
            changed_predictions=int(sums["changed"]),
            sites=total.sites,
        )

    def measure_holdout_risks(
        self, federation: core.Federation
    ) -> dict[str, risk_metrics.RiskMetrics]:
        """Measure each site's risks on its calibration split, for sites with no test rows."""
        try:
            return self._sum_risks(federation, HoldoutRisks)[1]
        except core.UnansweredError:
            return {}  # the report says that no site shared metrics

    def _sum_risks(
        self, federation: core.Federation, kind: type[Risks]
    ) -> tuple[core.Arrays, dict[str, risk_metrics.RiskMetrics]]:
        """Return the total, and the metrics of each site whose own sums the server can see."""
        by_site = {}

        def record(site: str, sums: core.Arrays) -> None:
            by_site[site] = risk_metrics.measure_site_risks(sums, self.sites_in_detail)

        return federation.sum(kind(**self._risk_fields), record).sums, by_site

    @property
    def _risk_fields(self) -> dict[str, Any]:
        grouped = self.thresholds.grouped
        return {"calibrator": self.calibrator, "positive": self.positive, "grouped": grouped}

    def _measure_risks(self, federation: core.Federation) -> risk_metrics.ClinicalMetrics | None:
        if self.positive is None:
            return None
        try:
            sums, by_site = self._sum_risks(federation, Risks)
        except core.UnansweredError as cause:
            federation.note(f"The risks are not evaluated, because {cause}.")
            return None
        name, named = self.classes[self.positive], self.thresholds.positive is not None
        clinical = risk_metrics.measure_overall_risks(
            sums, name, named, self.thresholds.risk_threshold
        )
        clinical.sites = by_site if len(by_site) > 1 else {}
        for column, levels in self.subgroups.items():
            query = SubgroupRisks(**self._risk_fields, column=column, levels=list(levels))
            by_level: dict[str, core.Arrays] = {}
            with suppress(core.UnansweredError):  # the note below counts the rows that are missing
                by_level = query.by_level(federation.sum(query).sums)
            clinical.subgroups[column] = risk_metrics.measure_subgroups(by_level)
            found = sum(count_outcomes(own).sum() for own in by_level.values())
            if found < clinical.rows:
                federation.note(
                    f"The metrics by {column} lack {clinical.rows - found:,.0f} of the "
                    f"{clinical.rows:,} test rows, which their sites withheld (see --min-rows)."
                )
        return clinical


def _measure_decision(rule: Rule, by_class: core.Arrays, members: float) -> MeasuredDecision:
    count, accepted, errors, covered = (
        float(by_class[name].sum()) for name in ("rows", "accepted", "accepted_errors", "covered")
    )
    return MeasuredDecision(
        count=round(count),
        accepted=accepted / count if rule.accept_threshold is not None else None,
        error=errors / accepted if accepted else None,
        covered=covered / count if rule.has_sets else None,
        set_size=members / count if rule.has_sets else None,
    )
