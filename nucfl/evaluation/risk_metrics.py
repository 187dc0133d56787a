"""The calibration, discrimination and clinical utility of predicted risks, from one histogram.

Calibration is mean, weak and moderate in the terms of Van Calster et al. (2016). The interval of
the AUROC is that of DeLong, DeLong and Clarke-Pearson (1988).
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from nucfl.calibration.merging import choose_withheld
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.evaluation.intervals import Interval, Z, binomial_p_value, wilson_interval
from nucfl.evaluation.risk_histogram import (
    ALL_THRESHOLDS,
    MAIN_THRESHOLDS,
    WIDEST_LOGIT,
    RiskHistogram,
    count_outcomes,
    is_coarse,
    lost_auroc,
)

_MOST_POINTS = 10
_ROWS_PER_POINT = 20
# With fewer events or non-events than this, metrics are noise and may point to a person.
FEWEST_OUTCOMES = 10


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


class OperatingPoint(BaseModel):
    """What follows from acting on every row whose risk is at or above a threshold."""

    threshold: float
    flagged: float
    sensitivity: float | None
    sensitivity_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    ppv: float | None
    ppv_interval: Interval | None
    npv: float | None
    npv_interval: Interval | None
    # Net benefit is true positives per row, less false ones weighted by the odds (Vickers and
    # Elkin 2006). Acting on no row has a net benefit of 0.
    net_benefit: float
    net_benefit_interval: Interval
    net_benefit_of_all: float


class RiskMetrics(Agreement):
    """Where `withheld`, only observed against expected is filled in."""

    # All of these are None if the rows hold one outcome. Coarse blocks give only the AUROC's
    # interval, and no thresholds.
    auroc: float | None = None
    auroc_interval: Interval | None = None
    # Rows in one cell count as tied. The AUROC of the rows themselves is at most this far away, or
    # about this far where sites made blocks of them.
    auroc_binning_error: float | None = None
    slope: float | None = None  # also None if the risks separate the two outcomes
    slope_interval: Interval | None = None
    intercept: float | None = None  # with the slope held at 1
    intercept_interval: Interval | None = None

    withheld: bool = False
    brier: float | None = None  # the usual one for two classes, from 0 to 1
    log_loss: float | None = None
    curve: list[Agreement] = Field(default_factory=list)
    thresholds: list[OperatingPoint] = Field(default_factory=list)


class ClinicalMetrics(RiskMetrics):
    """The risk of the class `positive`: overall, by site and by subgroup."""

    positive: str
    named: bool  # whether evaluation.positive names it; if not, it is the second of two classes
    at_threshold: OperatingPoint | None = None  # at the risk from which rows are flagged
    sites: dict[str, RiskMetrics | None] = Field(default_factory=dict)
    site_rows: Literal["test", "holdout"] = "test"
    subgroups: dict[str, dict[str, RiskMetrics | None]] = Field(default_factory=dict)


def measure_agreement(histogram: RiskHistogram, cells: Mask | None = None) -> Agreement:
    cells = np.ones(len(histogram.edges), bool) if cells is None else cells
    rows, observed = float(histogram.rows @ cells), float(histogram.events @ cells)
    expected = float(histogram.rows * histogram.risks @ cells)
    inflation = histogram.grouping.inflation(histogram.is_event.astype(float), np.tile(cells, 2))
    low, high = wilson_interval(observed, rows, inflation)
    # Under this, the ratio is too large to mean anything and may overflow.
    has_ratio = expected > 1e-9
    ratio_interval = (low * rows / expected, high * rows / expected) if has_ratio else None
    spread = _spread_if_right(histogram, cells)
    return Agreement(
        rows=round(rows),
        observed=round(observed),
        expected=expected,
        prevalence=observed / rows,
        prevalence_interval=(low, high),
        mean_risk=expected / rows,
        observed_to_expected=observed / expected if has_ratio else None,
        observed_to_expected_interval=ratio_interval,
        p_value=binomial_p_value(observed, rows, expected / rows, spread),
    )


def _spread_if_right(histogram: RiskHistogram, cells: Mask) -> float:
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


def measure_curve(histogram: RiskHistogram, merged: Labels | None = None) -> list[Agreement]:
    """Up to ten bands of about equal size. Cells with one number in `merged` stay together."""
    merged = np.arange(len(histogram.rows)) if merged is None else merged
    rows = np.bincount(merged, histogram.rows)
    total = rows.sum()
    points = np.clip(total // _ROWS_PER_POINT, 1, _MOST_POINTS)
    band = ((np.cumsum(rows) - rows / 2) * points // total)[merged]
    return [measure_agreement(histogram, band == each) for each in np.unique(band)]


def _add_recalibration(result: RiskMetrics, histogram: RiskHistogram) -> None:
    logits = histogram.logits
    of_events, of_others = logits[histogram.events > 0], logits[histogram.non_events > 0]
    ones = np.ones_like(logits)
    result.intercept, result.intercept_interval = _fit_last(histogram, ones[:, None], logits)
    if of_events.min() < of_others.max() and of_others.min() < of_events.max():
        centred = logits - np.average(logits, weights=histogram.rows)
        design = np.column_stack([ones, centred])
        result.slope, result.slope_interval = _fit_last(histogram, design, np.zeros_like(logits))


def _fit_last(histogram: RiskHistogram, design: Floats, offset: Floats) -> tuple[float, Interval]:
    """Fit a logistic regression to the cells, for its last coefficient and Wald interval."""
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


def _add_discrimination(result: RiskMetrics, histogram: RiskHistogram) -> None:
    from scipy.special import expit, logit

    events, non_events = histogram.events, histogram.non_events
    positives, negatives = events.sum(), non_events.sum()
    # For an event in each cell, the share of non-events below it; and the reverse.
    below = (np.cumsum(non_events) - non_events / 2) / negatives
    above = 1 - (np.cumsum(events) - events / 2) / positives
    result.auroc = auroc = float(events @ below / positives)
    result.auroc_binning_error = tied = float(events @ non_events / (2 * positives * negatives))
    if min(positives, negatives) < 2:
        return

    influence = np.concatenate([(below - auroc) / positives, (above - auroc) / negatives])
    inflation = histogram.grouping.inflation(influence)
    if 0 < auroc < 1:
        variance = events @ (below - auroc) ** 2 / (positives * (positives - 1))
        variance += non_events @ (above - auroc) ** 2 / (negatives * (negatives - 1))
        margin = Z * np.sqrt(variance * inflation) / (auroc * (1 - auroc))
        low, high = expit(logit(auroc) + np.array([-margin, margin])).tolist()
    else:
        # DeLong's variance is 0. But this many separate pairs all fell the same way.
        bound = 0.025 ** float(inflation / min(positives, negatives))
        low, high = (bound, 1.0) if auroc else (0.0, 1 - bound)
    result.auroc_interval = max(0.0, min(low, auroc - tied)), min(1.0, max(high, auroc + tied))


def _restore_ranks(result: RiskMetrics, shift: float, sites: float) -> None:
    """Give the AUROC back what the blocks took from it, which for one site is known exactly.

    Where many sites' blocks interleave, their order recovers up to half of that by itself. The
    share that is added falls to a half likewise, so that it errs towards too low an AUROC.
    """
    assert result.auroc is not None and result.auroc_binning_error is not None
    result.auroc = min(1.0, max(0.0, result.auroc + shift * (1 + 1 / max(sites, 1)) / 2))
    result.auroc_binning_error += abs(shift)
    if result.auroc_interval:
        low, high = result.auroc_interval
        result.auroc_interval = max(0.0, min(low, low + shift)), min(1.0, max(high, high + shift))


def measure_operating_point(histogram: RiskHistogram, threshold: float) -> OperatingPoint:
    """`threshold` is one of the edges that the histogram's cells can have."""
    event, flagged = histogram.is_event, np.tile(histogram.edges >= threshold, 2)
    rows, odds = histogram.rows.sum(), threshold / (1 - threshold)
    estimates = {
        "sensitivity": histogram.share(flagged, event),
        "specificity": histogram.share(~flagged, ~event),
        "ppv": histogram.share(event, flagged),
        "npv": histogram.share(~event, ~flagged),
        "net_benefit": _net_benefit(histogram, flagged, odds),
    }
    fields: dict[str, Any] = {"threshold": threshold, "flagged": histogram.count(flagged) / rows}
    for name, (estimate, interval) in estimates.items():
        fields |= {name: estimate, f"{name}_interval": interval}
    of_all = (histogram.count(event) - odds * histogram.count(~event)) / rows
    return OperatingPoint(**fields, net_benefit_of_all=of_all)


def _net_benefit(histogram: RiskHistogram, flagged: Mask, odds: float) -> tuple[float, Interval]:
    event = histogram.is_event
    inflation = histogram.grouping.inflation(np.where(flagged, np.where(event, 1.0, -odds), 0.0))
    gains = np.array([1.0, -odds, 0.0])
    kinds = (flagged & event, flagged & ~event, ~flagged)
    counts = np.array([histogram.count(cells) for cells in kinds])
    estimate = float(gains @ counts / counts.sum())
    # As in Agresti and Coull's interval, a few imagined rows of each kind keep it from collapsing
    # when one kind is absent.
    padded = counts / inflation + 1.5
    centre = gains @ padded / padded.sum()
    margin = Z * np.sqrt((gains - centre) ** 2 @ padded) / padded.sum()
    low, high = max(-odds, centre - margin), min(1.0, centre + margin)
    return estimate, (min(estimate, float(low)), max(estimate, float(high)))


def measure_risks(
    sums: Mapping[str, Floats], thresholds: Iterable[float] = MAIN_THRESHOLDS
) -> RiskMetrics:
    """`sums` are those of `sum_risks`, over at least one row."""
    histogram = RiskHistogram.from_sums(sums)
    brier, log_loss = sums["losses"] / histogram.rows.sum()
    metrics = RiskMetrics(**dict(measure_agreement(histogram)), brier=brier, log_loss=log_loss)
    metrics.curve = measure_curve(histogram)
    metrics.thresholds = [measure_operating_point(histogram, float(each)) for each in thresholds]
    if histogram.events.any() and histogram.non_events.any():
        _add_discrimination(metrics, histogram)
        _restore_ranks(metrics, lost_auroc(sums), float(sums["sites"]))
        if is_coarse(sums):
            metrics.auroc, metrics.thresholds = None, []
        else:
            cells = _at_mean_risk(histogram) if sums["lost_ranks"] else histogram
            _add_recalibration(metrics, cells)
    return metrics


def _at_mean_risk(histogram: RiskHistogram) -> RiskHistogram:
    """A block's events follow its mean risk. By its mean log-odds, right risks look extreme."""
    from scipy.special import logit

    logits = logit(histogram.risks.clip(0, 1)).clip(-WIDEST_LOGIT, WIDEST_LOGIT)
    return replace(histogram, logits=logits)


def measure_overall_risks(
    sums: Mapping[str, Floats], positive: str, named: bool, threshold: float | None = None
) -> ClinicalMetrics:
    metrics = measure_risks(sums, ALL_THRESHOLDS if named else MAIN_THRESHOLDS)
    result = ClinicalMetrics(**dict(metrics), positive=positive, named=named)
    if threshold is not None and not is_coarse(sums):
        result.at_threshold = measure_operating_point(
            RiskHistogram.from_sums(sums, threshold), threshold
        )
    return result


def measure_site_risks(sums: Mapping[str, Floats], in_detail: bool = True) -> RiskMetrics:
    """A site always gets observed against expected, since a wrong mean risk must be seen."""
    if in_detail and count_outcomes(sums).min() >= FEWEST_OUTCOMES:
        return measure_risks(sums)
    return RiskMetrics(**dict(measure_agreement(RiskHistogram.from_sums(sums))), withheld=True)


def measure_subgroups(levels: Mapping[str, Mapping[str, Floats]]) -> dict[str, RiskMetrics | None]:
    """Measure the levels of one column that have rows. None stands for a withheld level."""
    sizes = np.array([count_outcomes(sums) for sums in levels.values()]).reshape(-1, 2)
    withheld = choose_withheld(sizes, FEWEST_OUTCOMES)
    return {
        name: None if place in withheld else measure_risks(sums)
        for place, (name, sums) in enumerate(levels.items())
        if sizes[place].any()
    }
