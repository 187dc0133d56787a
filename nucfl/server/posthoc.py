"""Fitting the post-hoc method, from the server's holdout or from what the sites may send."""

from dataclasses import replace

from nucfl.calibration.pool import Pool
from nucfl.calibration.posthoc import posthoc_method
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.posthoc.noised_temperature import fit_noised_temperature
from nucfl.calibration.query import Federation, UnansweredError
from nucfl.calibration.statistics.samples import pool_donations
from nucfl.config.sections import Config
from nucfl.server.model import ServerModel


def fit_posthoc(federation: Federation, model: ServerModel, config: Config) -> Fit | None:
    """None if no method is asked for or, with a note, if nothing can fit it."""
    if config.posthoc.method == "none":
        return None
    method = posthoc_method(config.posthoc.method)
    sites: tuple[str, ...] | None = None
    try:
        if model.holdout:
            federation, sites = Pool.of(*model.predict(model.holdout), federation.note), ()
        elif config.privacy.epsilon:
            return fit_noised_temperature(federation, config)
        elif config.posthoc.source == "donated":
            federation, sites = pool_donations(federation)
        fit = method.fit(federation, config)
    except UnansweredError as cause:
        federation.note(f"The model is delivered uncalibrated, because {cause}.")
        return None
    return fit if sites is None else replace(fit, sites=sites)
