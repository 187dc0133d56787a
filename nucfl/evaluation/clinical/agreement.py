"""Whether predicted risks agree with outcomes: on average, in slope, and along the curve.

These are mean, weak and moderate calibration in the terms of Van Calster et al. (2016).
"""

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.metrics import Floats
from nucfl.calibration.proportions import Interval, Z, binomial_p_value, wilson_interval
from nucfl.evaluation.clinical.histogram import Flags, RiskHistogram

_MOST_POINTS = 10
_ROWS_PER_POINT = 20


class Agreement(BaseModel):
    """Observed against expected, in some set of rows."""

    rows: int
    observed: int  # events
    expected: float  # the sum of the risks
    prevalence: float
    prevalence_interval: Interval
    mean_risk: float
    observed_to_expected: float | None
    observed_to_expected_interval: Interval | None
    # The chance of so large a gap between the two, if the risks were right.
    p_value: float


class Recalibration(BaseModel):
    """None where the rows hold one outcome only or, for the slope, the risks separate the two."""

    slope: float | None = None
    slope_interval: Interval | None = None
    intercept: float | None = None  # with the slope held at 1
    intercept_interval: Interval | None = None


def measure_agreement(histogram: RiskHistogram, cells: Flags | None = None) -> Agreement:
    cells = np.ones(len(histogram.edges), bool) if cells is None else cells
    rows, observed = float(histogram.rows @ cells), float(histogram.events @ cells)
    expected = float(histogram.rows * histogram.risks @ cells)
    inflation = histogram.grouping.inflation(histogram.is_event.astype(float), np.tile(cells, 2))
    low, high = wilson_interval(observed, rows, inflation)
    # Under this, the ratio is too large to mean anything and may overflow.
    has_ratio = expected > 1e-9
    return Agreement(
        rows=round(rows),
        observed=round(observed),
        expected=expected,
        prevalence=observed / rows,
        prevalence_interval=(low, high),
        mean_risk=expected / rows,
        observed_to_expected=observed / expected if has_ratio else None,
        observed_to_expected_interval=(
            (low * rows / expected, high * rows / expected) if has_ratio else None
        ),
        p_value=binomial_p_value(
            observed, rows, expected / rows, _spread_if_right(histogram, cells)
        ),
    )


def _spread_if_right(histogram: RiskHistogram, cells: Flags) -> float:
    """The variance of the number of events if the risks are right, over the binomial's.

    Risks near 0 and 1 leave less to chance than their mean would. The 1 that is added keeps a
    single surprise among near-certain rows from counting as proof.
    """
    rows, risks = histogram.rows * cells, histogram.risks
    binomial = (rows @ risks) * (rows @ (1 - risks)) / rows.sum()
    variance = rows @ (risks * (1 - risks)) + 1
    residuals = np.concatenate([1 - risks, -risks])
    inflation = histogram.grouping.inflation(residuals, np.tile(cells, 2))
    return inflation * (float(variance / binomial) if variance < binomial else 1.0)


def measure_risk_curve(histogram: RiskHistogram) -> list[Agreement]:
    """Neighbouring cells merged into up to ten bands of about equal size."""
    total = histogram.rows.sum()
    points = np.clip(total // _ROWS_PER_POINT, 1, _MOST_POINTS)
    band = (np.cumsum(histogram.rows) - histogram.rows / 2) * points // total
    return [measure_agreement(histogram, band == each) for each in np.unique(band)]


def measure_recalibration(histogram: RiskHistogram) -> Recalibration:
    logits = histogram.logits
    of_events, of_others = logits[histogram.events > 0], logits[histogram.non_events > 0]
    result = Recalibration()
    if not len(of_events) or not len(of_others):
        return result
    ones = np.ones_like(logits)
    result.intercept, result.intercept_interval = _fit_last(histogram, ones[:, None], logits)
    if of_events.min() < of_others.max() and of_others.min() < of_events.max():
        centred = logits - np.average(logits, weights=histogram.rows)
        design = np.column_stack([ones, centred])
        result.slope, result.slope_interval = _fit_last(histogram, design, np.zeros_like(logits))
    return result


def _fit_last(histogram: RiskHistogram, design: Floats, offset: Floats) -> tuple[float, Interval]:
    """A logistic regression on the cells: its last coefficient, with Wald's interval."""
    from scipy.optimize import minimize
    from scipy.special import expit

    events, rows = histogram.events, histogram.rows

    def loss(weights: Floats) -> tuple[float, Floats]:
        scores = design @ weights + offset
        gradient = design.T @ (rows * expit(scores) - events)
        return float(rows @ np.logaddexp(0, scores) - events @ scores), gradient

    def hessian(weights: Floats) -> Floats:
        scores = design @ weights + offset
        return np.asarray(design.T * (rows * expit(scores) * expit(-scores)) @ design)

    start = np.zeros(design.shape[1])
    weights = minimize(loss, start, method="trust-exact", jac=True, hess=hessian, tol=1e-8).x
    covariance = np.linalg.inv(hessian(weights))[-1]
    residuals = histogram.is_event - np.tile(expit(design @ weights + offset), 2)
    inflation = histogram.grouping.inflation(np.tile(design @ covariance, 2) * residuals)
    estimate, margin = float(weights[-1]), float(Z * np.sqrt(covariance[-1] * inflation))
    return estimate, (estimate - margin, estimate + margin)
