"""The final evaluation of a run: of the whole federation, and of each site."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics
from nucfl.calibration.query import Pool, Predictions
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, UnansweredError, select_prefix
from nucfl.data.schema.names import in_order
from nucfl.evaluation.bins import HoldoutBins
from nucfl.evaluation.evaluator import Evaluator, Measurement, Metrics, summarise_bins
from nucfl.evaluation.thresholds import Thresholds
from nucfl.tasks.task import Subgroups

if TYPE_CHECKING:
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
        return summarise_bins(own) if in_detail else compute_metrics(own)

    def record_test(name: str, sums: Arrays) -> None:
        site = summary.sites[name]
        site.rows, site.raw = "test", measure(select_prefix("raw", sums))
        site.calibrated = measure(select_prefix("calibrated", sums)) if summary.posthoc else None

    def record_holdout(name: str, sums: Arrays) -> None:
        # These rows fitted the calibrator, so they can only judge the model without it.
        summary.sites[name].rows, summary.sites[name].raw = "holdout", measure(sums)

    metrics = _evaluate_on_server(server_rows, federation, evaluator) if server_rows else None
    with suppress(UnansweredError):  # the note below, or the report, says so
        if not server_rows and config.data.test:
            metrics = evaluator.evaluate(federation, record_test)
        elif config.data.holdout:
            federation.sum(HoldoutBins(bins=bins, grouped=thresholds.grouped), record_holdout)
            if metrics and metrics.clinical:
                metrics.clinical.sites = evaluator.measure_holdout_risks(federation)
                metrics.clinical.site_rows = "holdout"
    if metrics is None:
        federation.note(
            "Nothing was evaluated: the server has no test set, and no site sent sums over test "
            "rows. Set data.test_source, or data.test and the sites' share."
        )
        return ()
    summary.evaluated_on = "server" if server_rows else "sites"
    summary.record(metrics)
    return () if server_rows else metrics.sites


def find_subgroups(rows: Predictions) -> Subgroups:
    return {column: in_order(values.tolist()) for column, values in rows.side_columns.items()}


def _evaluate_on_server(rows: Predictions, federation: Federation, evaluator: Evaluator) -> Metrics:
    if evaluator.thresholds.grouped and rows.groups is None:
        federation.note(
            "The server's test set has no groups (data.group), so its intervals take every row "
            "as independent."
        )
    pool = Pool(lambda _: rows, len(evaluator.classes), federation.note)
    return replace(evaluator, subgroups=find_subgroups(rows)).evaluate(pool)
