"""The result of cross-validation, with a random-effects summary of the sites' measures.

The variance between sites is found by REML, and the interval is Hartung and Knapp's. Each measure
is pooled on the scale that Snell and others (2018) recommend.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from nucfl.calibration.metrics import Floats
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.intervals import Interval, Z
from nucfl.evaluation.risk_metrics import RiskMetrics

Scale = Literal["plain", "log", "logit"]
# With fewer sites, the variance between them is too vague to place a new one.
FEWEST_TO_PREDICT = 5


class Estimate(BaseModel):
    estimate: float
    interval: Interval  # 95%


@dataclass(frozen=True)
class SiteEstimates:
    """One measure at each site, as a task gives it."""

    title: str
    scale: Scale
    ideal: float | None
    sites: Mapping[str, Estimate]


class RandomEffects(Estimate):
    """The measure at an average site."""

    tau: float  # its deviation between sites, on its scale
    i_squared: float  # the share of the sites' spread that is not chance
    new_site_interval: Interval | None  # 95% of sites like these lie in it


class PooledMeasure(BaseModel):
    title: str
    scale: Scale
    ideal: float | None
    sites: dict[str, Estimate]
    summary: RandomEffects | None  # None with under two sites


class Validation(BaseModel):
    """Every figure is from predictions that were made by a fit without that row's fold."""

    folds: int | Literal["sites"]
    rows: int = 0
    accuracy: float | None = None
    log_loss: float | None = None
    risk: RiskMetrics | None = None  # of all the rows together
    measures: dict[str, PooledMeasure] = Field(default_factory=dict)

    def record(self, metrics: Metrics, by_site: Mapping[str, SiteEstimates]) -> None:
        final = metrics.final
        self.rows, self.accuracy, self.log_loss = final["count"], final["accuracy"], final["nll"]
        if metrics.clinical:
            fields = set(RiskMetrics.model_fields) - {"curve", "thresholds"}
            self.risk = RiskMetrics(**{name: getattr(metrics.clinical, name) for name in fields})
        self.measures = {
            name: PooledMeasure(**vars(own), summary=pool_estimates(own))
            for name, own in by_site.items()
            if own.sites
        }


def to_scale(values: Floats, scale: Scale) -> Floats:
    from scipy.special import logit

    with np.errstate(divide="ignore"):
        return np.asarray({"plain": np.asarray, "log": np.log, "logit": logit}[scale](values))


def from_scale(values: Floats, scale: Scale) -> Floats:
    from scipy.special import expit

    return np.asarray({"plain": np.asarray, "log": np.exp, "logit": expit}[scale](values))


def pool_estimates(measure: SiteEstimates) -> RandomEffects | None:
    """Each site's error is read from its interval, which already allows for groups and floors."""
    from scipy.special import stdtrit

    listed = [[own.estimate, *own.interval] for own in measure.sites.values()]
    # A perfect score has no finite place on its scale, but must not drop out of the summary.
    limits = {"plain": (-np.inf, np.inf), "log": (1e-3, np.inf), "logit": (1e-3, 1 - 1e-3)}
    table = to_scale(np.reshape(listed, (-1, 3)).clip(*limits[measure.scale]), measure.scale)
    if (sites := len(table)) < 2:
        return None
    values, variances = table[:, 0], np.square((table[:, 2] - table[:, 1]) / (2 * Z)).clip(1e-12)
    between = _estimate_between(values, variances)
    weights = 1 / (variances + between)
    mean = weights @ values / weights.sum()
    error = np.sqrt(max(1, weights @ (values - mean) ** 2 / (sites - 1)) / weights.sum())

    def around(margin: float) -> Interval:
        low, high = from_scale(mean + np.array([-margin, margin]), measure.scale).tolist()
        return low, high

    own = 1 / variances
    typical = (sites - 1) * own.sum() / (own.sum() ** 2 - own @ own)
    spread = np.sqrt(between + error**2)
    return RandomEffects(
        estimate=float(from_scale(mean, measure.scale)),
        interval=around(stdtrit(sites - 1, 0.975) * error),
        tau=np.sqrt(between),
        i_squared=between / (between + typical),
        new_site_interval=around(stdtrit(sites - 2, 0.975) * spread)
        if sites >= FEWEST_TO_PREDICT
        else None,
    )


def _estimate_between(values: Floats, variances: Floats) -> float:
    from scipy.optimize import minimize_scalar

    def deviance(tau: float) -> float:
        weights = 1 / (variances + tau**2)
        gaps = values - weights @ values / weights.sum()
        return float(np.log(weights.sum()) - np.log(weights).sum() + weights @ gaps**2)

    widest = 2 * np.ptp(values) + 1e-9
    tau = minimize_scalar(deviance, bounds=(0, widest), options={"xatol": 1e-9}).x
    return 0.0 if deviance(0) <= deviance(tau) else float(tau**2)
