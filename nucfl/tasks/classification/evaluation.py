"""Judging a finished classifier on labelled rows: at the end of a run, and later in use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Mask, compute_metrics
from nucfl.calibration.query import Pool, Predictions
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, UnansweredError, select_prefix
from nucfl.data.schema.naming import in_order
from nucfl.evaluation.bins import HoldoutBins
from nucfl.evaluation.evaluator import Evaluator, Measurement, Metrics, summarise_bins
from nucfl.evaluation.monitoring import MonitoredGuarantee, plausible_miss_rate
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.sets import rows_for_sets
from nucfl.tasks.task import Subgroups

if TYPE_CHECKING:
    from nucfl.runs.model import Card
    from nucfl.runs.records import Summary

# With more sites than this, nobody reads each one's interval, and they take seconds to compute.
_SITES_IN_DETAIL = 100


def evaluate(
    summary: Summary,
    federation: Federation,
    config: Config,
    calibrator: Calibrator,
    thresholds: Thresholds,
    subgroups: Subgroups,
    server_rows: Predictions | None = None,
) -> tuple[str, ...]:
    bins, in_detail = config.evaluation.bins, len(summary.sites) <= _SITES_IN_DETAIL
    evaluator = Evaluator(calibrator, thresholds, summary.classes, bins, subgroups, in_detail)

    def measure(sums: Arrays) -> Measurement:
        own = {name: value for name, value in sums.items() if name != "risk"}
        metrics = summarise_bins(own) if in_detail else compute_metrics(own)
        return metrics | ({"people": round(own["people"].sum())} if federation.floor > 1 else {})

    def record_test(name: str, sums: Arrays) -> None:
        site = summary.sites[name]
        site.rows, site.raw = "test", measure(select_prefix("raw", sums))
        site.calibrated = measure(select_prefix("calibrated", sums)) if summary.posthoc else None

    def record_holdout(name: str, sums: Arrays) -> None:
        # These rows fitted the calibrator, so they can only judge the model without it.
        summary.sites[name].rows, summary.sites[name].raw = "holdout", measure(sums)

    if server_rows and config.data.named_group and server_rows.groups is None:
        federation.note(
            "The server's test set has no groups (data.group), so its intervals take every row "
            "as independent."
        )
    metrics = evaluate_rows(evaluator, server_rows, federation.note) if server_rows else None
    with suppress(UnansweredError):  # the note below, or the report, says so
        if not server_rows and config.tests_at_sites:
            metrics = evaluator.evaluate(federation, record_test)
        elif config.data.holdout:
            federation.sum(HoldoutBins(bins=bins, grouped=thresholds.grouped), record_holdout)
            if metrics and metrics.clinical:
                metrics.clinical.sites = evaluator.measure_holdout_risks(federation)
                metrics.clinical.site_rows = "holdout"
    if metrics is None:
        federation.note(
            "Nothing was evaluated: the server has no test set, and the sites sent sums over too "
            "few test rows. Set data.test_source, or raise data.test and check the sites' share."
        )
        return ()
    summary.evaluated_on = "server" if server_rows else "sites"
    summary.record(metrics)
    return () if server_rows else metrics.sites


def evaluate_rows(
    evaluator: Evaluator, rows: Predictions, note: Callable[[str], object]
) -> Metrics:
    """Evaluate rows in memory, with a subgroup for each value in their side columns."""
    levels = {column: in_order(values.tolist()) for column, values in rows.side_columns.items()}
    pool = Pool(lambda _: rows, len(evaluator.classes), note)
    if rows.groups is not None:  # a test set may have groups where no site has
        thresholds = evaluator.thresholds.model_copy(update={"grouped": True})
        evaluator = replace(evaluator, thresholds=thresholds)
    return replace(evaluator, subgroups=levels).evaluate(pool)


def list_guarantees(
    card: Card, rows: Predictions, referred: Mask, level: float
) -> list[MonitoredGuarantee]:
    """Each kind of guarantee has `level` to spend. Guarantees by class share it equally."""
    probs, labels, classes = card.calibrator(rows.logits), rows.labels, card.data_schema.classes
    scopes = {"": (np.ones(len(labels), bool), card.rows)}
    if card.per_class and card.class_rows:
        scopes = {f", class {n}": (labels == k, card.class_rows[k]) for k, n in enumerate(classes)}
    each = level / len(scopes)
    accepted, wrong = card.accepts(probs), probs.argmax(1) != labels
    uncovered = ~card.members(probs)[np.arange(len(labels)), labels]

    guarantees = []
    for suffix, (among, count) in scopes.items():
        inside = among & ~referred  # counted as hits, referred rows would hide the others' misses
        if card.max_error and card.accept_threshold is not None and not card.needs_site:
            name, rate = f"Accepted, and wrong{suffix}", card.max_error
            guarantees.append(MonitoredGuarantee(name, rate, rate, each, inside & accepted, wrong))
        # With fewer rows the class is in every set, or their number is too small to be published.
        if card.coverage and card.has_sets and count >= rows_for_sets(card.coverage, 1):
            # Half of the level allows for an unlucky holdout, and half is left for the bet.
            allowed = plausible_miss_rate(card.coverage, count, each / 2)
            name = f"True class not in the set{suffix}"
            guarantees.append(
                MonitoredGuarantee(name, 1 - card.coverage, allowed, each / 2, inside, uncovered)
            )
    if card.sensitivity and card.positive is not None and card.risk_threshold is not None:
        name, rate = f"Not flagged, though {classes[card.positive]}", 1 - card.sensitivity
        cases = (labels == card.positive) & ~referred
        guarantees.append(MonitoredGuarantee(name, rate, rate, level, cases, ~card.flags(probs)))
    return [guarantee for guarantee in guarantees if guarantee.allowed < 1]
