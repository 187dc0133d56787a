"""How a given model does before anything is fitted to it, for which every row is a fair test."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.merging import Cuts, choose_withheld
from nucfl.calibration.query import Predictions, StoredPredictions
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Split, UnansweredError, add_answers
from nucfl.evaluation import baselines, risk_metrics
from nucfl.evaluation.evaluator import Evaluator, Metrics
from nucfl.evaluation.intervals import Z
from nucfl.evaluation.publishing import RiskSums, publish_risks
from nucfl.evaluation.risk_histogram import Headcount, HoldoutRisks, Risks, SubgroupRisks
from nucfl.evaluation.thresholds import Thresholds
from nucfl.tasks.classification import own_model
from nucfl.tasks.classification.evaluation import evaluate_rows
from nucfl.tasks.task import Subgroups

if TYPE_CHECKING:
    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Summary

_STANDARD_ERRORS = 3.7  # a site whose model is a coin lies so far under 0.5 once in 10,000


def measure_rows(
    rows: Predictions, classes: list[str], thresholds: Thresholds, bins: int = 20
) -> Metrics:
    """For rows in memory. Their notes would repeat those of the finished model's metrics."""
    plain = Thresholds(positive=thresholds.positive, grouped=thresholds.grouped)
    return evaluate_rows(Evaluator(Calibrator(), plain, classes, bins), rows, lambda _: None)


def measure_at_sites(
    summary: Summary, sites: Federation, config: Config, plain: Thresholds, subgroups: Subgroups
) -> Metrics | None:
    """A risk is measured on the test and calibration rows together, and all else on the first.

    The two splits keep their own blocks, so that no other cut through the rows leaves a site.
    """
    after, positive = summary.metrics, Evaluator(Calibrator(), plain, summary.classes).positive
    if after is None or not (summary.posthoc or config.data.holdout):
        return after
    metrics = Metrics(raw=after.raw, risk_of=after.risk_of)
    if positive is None:
        return metrics
    fields: dict[str, Any] = {
        "calibrator": Calibrator(),
        "positive": positive,
        "grouped": plain.grouped,
    }
    tested, held = dict[str, Arrays](), dict[str, Arrays]()
    try:
        totals = [sites.sum(Risks(**fields), tested.__setitem__).sums]
    except UnansweredError:  # the finished model's metrics have said why
        return metrics
    with suppress(UnansweredError):
        totals += [sites.sum(HoldoutRisks(**fields), held.__setitem__).sums]
    # Less the test rows' counts, which are published too, these would leave the holdout's.
    if totals[1:] and Headcount.of(totals[1]).by_outcome.min() < sites.floor > 1:
        totals, held = totals[:1], {}
    by_site = {
        name: reduce(add_answers, (own[name] for own in (tested, held) if name in own))
        for name in sorted({*tested, *held})
    }
    risks = RiskSums(reduce(add_answers, totals), {n: Headcount.of(s) for n, s in by_site.items()})
    name, named = summary.classes[positive], plain.positive is not None
    clinical = risk_metrics.measure_overall_risks(risks.overall, name, named)
    if len(by_site) > 1:
        clinical.sites = {n: risk_metrics.measure_site_risks(own) for n, own in by_site.items()}
    metrics.clinical = clinical
    if sites.floor > 1:
        cuts = Cuts(risks.below(1.1), sites.floor)
        clinical.thresholds = [
            p for p in clinical.thresholds if cuts.admit(risks.below(p.threshold))
        ]
        metrics.clinical = publish_risks(clinical, risks, cuts, (), sites.floor, lambda _: None)
        if held and after.clinical:
            _withhold_after(after.clinical, clinical, held, totals[1], sites.floor)
    if metrics.clinical:
        prevalence = baselines.compare_with_prevalence(risks.overall, 1.0)
        metrics.baselines = {baselines.PREVALENCE: prevalence}
        for column, levels in subgroups.items():
            shown = after.clinical.subgroups.get(column, {}) if after.clinical else {}
            query = SubgroupRisks(**fields, column=column, levels=list(levels))
            with suppress(UnansweredError):
                found = risk_metrics.measure_subgroups(query.by_level(sites.sum(query).sums))
                # These are the same people as after recalibration, so the same levels may show.
                clinical.subgroups[column] = {
                    level: (own and shown.get(level) and _without_cuts(own)) or None
                    for level, own in found.items()
                }
    return metrics


def _without_cuts(metrics: risk_metrics.RiskMetrics) -> risk_metrics.RiskMetrics:
    return metrics.model_copy(update={"curve": [], "thresholds": []})


def _withhold_after(
    after: risk_metrics.ClinicalMetrics,
    given: risk_metrics.ClinicalMetrics,
    held: dict[str, Arrays],
    total: Arrays,
    floor: int,
) -> None:
    """A site in both tables shows its holdout by subtraction. The validation is the one to keep."""
    both = [name for name in held if after.sites.get(name) and given.sites.get(name)]
    sizes = [Headcount.of(held[name]).by_outcome for name in both]
    sizes.append(np.maximum(0, Headcount.of(total).by_outcome - np.sum(sizes, 0)))
    for place in choose_withheld(np.reshape(sizes, (-1, 2)), floor):
        if place < len(both):
            after.sites[both[place]] = None


def find_reversed(metrics: Metrics) -> list[str]:
    """Each place, with its evidence, where cases get the lower risks beyond all chance."""
    if not (clinical := metrics.clinical):
        return []
    places = {"overall": clinical, **{f"at {name}": own for name, own in clinical.sites.items()}}
    return [
        f"AUROC {own.auroc:.2f} {place}"
        for place, own in places.items()
        if own and own.auroc is not None and own.auroc_interval
        if own.auroc + _STANDARD_ERRORS * (own.auroc_interval[1] - own.auroc) / Z < 0.5
    ]


def fit_own_model(
    name: str, card: Card, splits: Mapping[Split, Predictions], in_detail: bool, with_given: bool
) -> tuple[Card, SiteSummary]:
    """Every row fits the correction, unless some must check the guarantees.

    The held-out rows have fitted the federation's recalibration, so they judge nothing, like
    training rows. Each test row is judged by a correction that was fitted without it.
    """
    roles, none = dict(splits), splits["train"]
    if not card.wanted and len(splits["test"].labels):
        roles |= {"train": splits["calibration"], "calibration": splits["test"], "test": none}
    own, summary = own_model.fit_own_model(name, card, roles, in_detail)
    summary.rows = {split: len(rows.labels) for split, rows in splits.items()}
    if with_given:
        parts = [rows for rows in splits.values() if len(rows.labels)]
        summary.given = measure_rows(_join(parts), card.data_schema.classes, card)
    return own, summary


def _join(parts: list[Predictions]) -> StoredPredictions:
    groups = [rows.groups for rows in parts if rows.groups is not None]
    return StoredPredictions(
        np.concatenate([rows.logits for rows in parts]),
        np.concatenate([rows.labels for rows in parts]),
        np.concatenate(groups) if groups else None,
        {
            k: np.concatenate([rows.side_columns[k] for rows in parts])
            for k in parts[0].side_columns
        },
    )
