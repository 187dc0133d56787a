"""The final evaluation, which the run's task carries out."""

from functools import partial

from nucfl.calibration.calibrator import Calibrator
from nucfl.config.sections import Config
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runs.records import Summary
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation
from nucfl.tasks import task_of


def evaluate(
    summary: Summary,
    federation: SiteFederation,
    external: ExternalSites,
    config: Config,
    calibrator: Calibrator,
    thresholds: Thresholds,
) -> tuple[str, ...]:
    """Fill in the summary's measurements, and return the sites whose rows they are from."""
    model, subgroups = federation.model, federation.roster.subgroups
    task = task_of(model.schema)
    measure = partial(task.measure, config=config, calibrator=calibrator, thresholds=thresholds)
    summary.external = external.evaluate(federation, measure)
    rows = model.predict_test() if model.test else None
    return task.evaluate(summary, federation, config, calibrator, thresholds, subgroups, rows)
