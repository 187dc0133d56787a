"""The final evaluation: of the whole federation, and of each site."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics
from nucfl.calibration.pool import Pool
from nucfl.config.sections import Config
from nucfl.core.request import Arrays, UnansweredError, select_prefix
from nucfl.data.schema.names import in_order
from nucfl.errors import InputError
from nucfl.evaluation.bins import HoldoutBins
from nucfl.evaluation.evaluator import Evaluator, Measurement, Metrics, summarise
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runs.model import read_guarantees
from nucfl.runs.records import Summary
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation

# With more sites than this, nobody reads each one's interval, and they take seconds to compute.
_SITES_IN_DETAIL = 100


def check_evaluation(config: Config, classes: Sequence[str]) -> None:
    """Refuse, before any training, what does not suit these classes."""
    is_named = read_guarantees(config, classes).positive is not None
    if config.evaluation.subgroups and not is_named and len(classes) > 2:
        raise InputError(
            "evaluation.subgroups reports the risk of one class. Name it in evaluation.positive."
        )


def evaluate(
    summary: Summary,
    federation: SiteFederation,
    external: ExternalSites,
    config: Config,
    calibrator: Calibrator,
    thresholds: Thresholds,
) -> tuple[str, ...]:
    """Fill in the summary's measurements, and return the sites whose rows they are from."""
    model, in_detail = federation.model, len(summary.sites) <= _SITES_IN_DETAIL
    bins = config.evaluation.bins
    levels = federation.roster.subgroups
    evaluator = Evaluator(calibrator, thresholds, summary.classes, bins, levels, in_detail)
    summary.external = external.evaluate(federation, evaluator)

    def measure(sums: Arrays) -> Measurement:
        own = {name: value for name, value in sums.items() if name != "risk"}
        return summarise(own) if in_detail else compute_metrics(own)

    def record_test(name: str, sums: Arrays) -> None:
        site = summary.sites[name]
        site.rows, site.raw = "test", measure(select_prefix("raw", sums))
        site.calibrated = measure(select_prefix("calibrated", sums)) if summary.posthoc else None

    def record_holdout(name: str, sums: Arrays) -> None:
        # These rows fitted the calibrator, so they can only judge the model without it.
        summary.sites[name].rows, summary.sites[name].raw = "holdout", measure(sums)

    figures = _evaluate_on_server(federation, evaluator) if model.test else None
    with suppress(UnansweredError):  # the note below, or the report, says so
        if not model.test and config.data.test:
            figures = evaluator.evaluate(federation, record_test)
        elif config.data.holdout:
            federation.sum(HoldoutBins(bins=bins, grouped=thresholds.grouped), record_holdout)
            if figures and figures.clinical:
                figures.clinical.sites = evaluator.measure_holdout_risks(federation)
                figures.clinical.site_rows = "holdout"
    if figures is None:
        federation.note(
            "Nothing was evaluated: the server has no test set, and no site sent sums over test "
            "rows. Set data.test_source, or data.test and the sites' share."
        )
        return ()
    summary.evaluated_on = "server" if model.test else "sites"
    summary.record(figures)
    return () if model.test else figures.sites


def _evaluate_on_server(federation: SiteFederation, evaluator: Evaluator) -> Metrics:
    predictions = federation.model.predict_test()
    if evaluator.thresholds.grouped and predictions.groups is None:
        federation.note(
            "The server's test set has no groups (data.group), so its intervals take every row "
            "as independent."
        )
    levels = {name: in_order(own.tolist()) for name, own in predictions.side_columns.items()}
    evaluator = replace(evaluator, subgroups=levels)
    return evaluator.evaluate(Pool(lambda _: predictions, federation.classes, federation.note))
