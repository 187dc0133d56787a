"""Fitting the post-hoc method, from the server's holdout or from what the sites may send."""

from collections.abc import Callable
from dataclasses import replace

from nucfl.calibration.pool import Pool
from nucfl.calibration.posthoc import posthoc_method
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.posthoc.samples import pool_donations
from nucfl.config.sections import Config
from nucfl.core.request import Federation, UnansweredError
from nucfl.server.federation import SiteFederation


def fit_posthoc(
    federation: SiteFederation, config: Config, from_sites: Callable[[SiteFederation], Fit | None]
) -> Fit | None:
    """None if no method is asked for or, with a note, if nothing can fit it."""
    if config.posthoc.method == "none":
        return None
    model = federation.model
    try:
        if model.holdout:
            return _fit_pool(Pool.of(*model.predict(model.holdout), federation.note), (), config)
        return from_sites(federation)
    except UnansweredError as cause:
        federation.note(f"The model is delivered uncalibrated, because {cause}.")
        return None


def fit_from_sites(federation: Federation, config: Config) -> Fit | None:
    if config.posthoc.source == "donated":
        return _fit_pool(*pool_donations(federation), config)
    return posthoc_method(config.posthoc.method).fit(federation, config)


def _fit_pool(pool: Pool, sites: tuple[str, ...], config: Config) -> Fit | None:
    fit = posthoc_method(config.posthoc.method).fit(pool, config)
    return fit and replace(fit, sites=sites)
