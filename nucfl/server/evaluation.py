"""The final evaluation: of the whole federation, and of each site."""

from contextlib import suppress

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics
from nucfl.calibration.pool import StoredPredictions
from nucfl.calibration.query import Arrays, Federation, Total, UnansweredError, select_prefix
from nucfl.calibration.statistics.assessment import Assessment, summarise
from nucfl.calibration.statistics.bins import HoldoutBins
from nucfl.calibration.thresholds import Thresholds
from nucfl.config.sections import Config
from nucfl.runs.records import MeasuredDecision, Measurement, Summary
from nucfl.server.model import ServerModel

# With more sites than this, nobody reads each one's interval, and they take seconds to compute.
_SITES_IN_DETAIL = 100


def evaluate(
    summary: Summary,
    federation: Federation,
    model: ServerModel,
    config: Config,
    calibrator: Calibrator,
) -> tuple[str, ...]:
    """Fill in the summary's measurements, and return the sites whose rows they are from."""
    thresholds = summary.decision or Thresholds()
    query = Assessment(
        bins=config.evaluation.bins,
        calibrator=calibrator,
        accept_threshold=thresholds.accept_threshold or 0.0,
        set_threshold=thresholds.set_threshold or 0.0,
    )

    def measure(sums: Arrays) -> Measurement:
        bins = {name: value for name, value in sums.items() if name != "risk"}
        return summarise(bins) if len(summary.sites) <= _SITES_IN_DETAIL else compute_metrics(bins)

    def record_site(name: str, sums: Arrays) -> None:
        site = summary.sites[name]
        site.rows, site.raw = "test", measure(select_prefix("raw", sums))
        site.calibrated = measure(select_prefix("calibrated", sums)) if summary.posthoc else None

    total = None
    if model.test:
        total = Total(query.compute(StoredPredictions(*model.predict(model.test))), ())
    if not model.test and config.data.test:
        with suppress(UnansweredError):  # the note below says so
            total = federation.sum(query, record_site)
    elif config.data.holdout:
        # These rows fitted the calibrator, so they can only judge the model without it.
        for name, sums in federation.each(HoldoutBins(bins=query.bins)):
            summary.sites[name].rows, summary.sites[name].raw = "holdout", measure(sums)
    if total is None:
        federation.note(
            "Nothing was evaluated: the server has no test set, and no site sent sums over test "
            "rows. Set data.test_source, or data.test and the sites' share."
        )
        return ()

    summary.evaluated_on = "server" if model.test else "sites"
    summary.raw = summarise(select_prefix("raw", total.sums))
    if summary.posthoc:
        summary.calibrated = summarise(select_prefix("calibrated", total.sums))
        summary.posthoc.changed_predictions = int(total.sums["changed"])
    if summary.decision:
        summary.decision.measured = _measure_decision(summary.decision, total.sums)
    return total.sites


def _measure_decision(thresholds: Thresholds, sums: Arrays) -> MeasuredDecision:
    count, accepted = int(sums["raw/top"][0].sum()), float(sums["accepted"])
    accepts, sets = thresholds.accept_threshold is not None, thresholds.set_threshold is not None
    return MeasuredDecision(
        count=count,
        accepted=accepted / count if accepts else None,
        error=float(sums["accepted_errors"]) / accepted if accepts and accepted else None,
        covered=float(sums["covered"]) / count if sets else None,
        set_size=float(sums["members"]) / count if sets else None,
    )
