"""What a model did on rows that it had not seen, and how far new rows may differ from that.

A reference copies figures from `Metrics`, so it shows nothing that those do not. A measure of
calibration has an ideal value, and its reference is shrunk towards that by empirical Bayes. So a
vague reference cannot excuse a gross failure, a clear miscalibration is taken as known, and a model
with no reference at all is held to the prior alone.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import BaseModel

from nucfl.evaluation.intervals import Interval, Z, wilson_interval
from nucfl.evaluation.risk_histogram import sum_risks
from nucfl.evaluation.risk_metrics import RiskMetrics, measure_risks

if TYPE_CHECKING:
    from nucfl.evaluation.evaluator import Measurement, Metrics

# A margin allows for this many standard errors of the reference. A measure with no ideal value has
# only its reference to go by, and takes more.
_ERRORS, _ERRORS_ALONE = 2.2, 3.0


class Estimate(BaseModel):
    value: float
    interval: Interval  # 95%

    @classmethod
    def of(cls, value: float | None, interval: Interval | None) -> Self | None:
        if value is None or interval is None or not np.isfinite([value, *interval]).all():
            return None
        return cls(value=value, interval=interval)

    @classmethod
    def around(cls, value: float, se: float) -> Self:
        return cls(value=value, interval=(value - Z * se, value + Z * se))

    @property
    def se(self) -> float:
        return (self.interval[1] - self.interval[0]) / (2 * Z)


@dataclass(frozen=True)
class Prior:
    ideal: float
    deviation: float  # how far from that a sound model's true value usually is
    harmless: float  # a change that is too small to raise an alarm, however sure it is


class Reference(BaseModel):
    """The defaults describe a model that was never measured, such as one of an earlier release."""

    rows: int = 0
    cases: int | None = None  # the rows of the class whose risk the model gives
    measures: dict[str, Estimate] = {}
    # Whether its rows are a mix of several sites', so that any one site's may be unlike them.
    is_mix: bool = True
    between_sites: dict[str, float] = {}  # the deviation of each measure's true value

    @classmethod
    def of(cls, metrics: "Metrics | None", is_mix: bool = False) -> Self:
        reference = cls(is_mix=is_mix)
        # The intervals below would not allow for a private run's noise.
        if metrics is None or "privacy_noise" in metrics.final:
            return reference
        found, reference.rows = {}, metrics.final["count"]
        if risks := metrics.clinical:
            reference.cases, found = risks.observed, _describe_risks(risks)
            sites = [_describe_risks(own) for own in risks.sites.values() if own and is_mix]
            for key in ("intercept", "slope"):
                if (deviation := _vary(own[key] for own in sites)) is not None:
                    reference.between_sites[key] = deviation
        found |= _describe_errors(metrics.final)
        reference.measures = {key: estimate for key, estimate in found.items() if estimate}
        return reference

    def allow(self, key: str, prior: Prior) -> Interval:
        """The true values of a measure that raise no alarm. Nearing the ideal never does."""
        offset, variance = 0.0, prior.deviation**2
        if estimate := self.measures.get(key):
            gap, noise = estimate.value - prior.ideal, estimate.se**2
            signal = max(variance, gap**2 - 3 * noise)
            weight = signal / (signal + noise)
            unknown = prior.deviation / 2 if self.is_mix else 0.0
            between = self.between_sites.get(key, unknown) ** 2
            offset, variance = weight * gap, min(variance, weight * noise + between)
        margin = math.hypot(prior.harmless, _ERRORS * math.sqrt(variance))
        low, high = min(offset - margin, -prior.harmless), max(offset + margin, prior.harmless)
        return prior.ideal + low, prior.ideal + high

    def worst(self, key: str, side: int) -> float | None:
        """The furthest that a share's true value may be, below (-1) or above (1) its estimate."""
        from scipy.special import expit, logit

        if (estimate := self.measures.get(key)) is None:
            return None
        low, high = logit(np.clip(estimate.interval, 1e-4, 1 - 1e-4))
        return float(expit((low + high) / 2 + side * _ERRORS_ALONE * (high - low) / (2 * Z)))


def _describe_risks(risks: RiskMetrics) -> dict[str, Estimate | None]:
    return {
        "observed_to_expected": Estimate.of(
            risks.observed_to_expected, risks.observed_to_expected_interval
        ),
        "intercept": Estimate.of(risks.intercept, risks.intercept_interval)
        or _compare_odds(risks.observed, risks.expected, risks.rows),
        "slope": Estimate.of(risks.slope, risks.slope_interval),
        "auroc": Estimate.of(risks.auroc, risks.auroc_interval),
    }


def _describe_errors(measured: "Measurement") -> dict[str, Estimate | None]:
    """One less the confidence is a risk too: that of the likeliest class being wrong."""
    error, expected = 1 - measured["accuracy"], max(1 - measured["confidence"], 1e-9)
    rows = measured["count"] / (effect := measured.get("design_effect", 1.0))
    low, high = wilson_interval(error * rows, rows)
    found = {
        "error": Estimate.of(error, (low, high)),
        "errors_to_expected": Estimate.of(error / expected, (low / expected, high / expected)),
        "error_odds": _compare_odds(error * rows, expected * rows, rows),
    }
    if bins := measured.get("bins"):
        count, summed, correct = (np.array(bins[k]) for k in ("count", "confidence", "correct"))
        sizes = np.rint([*(count - correct), *correct]).astype(int)
        risks = np.tile(1 - summed / np.maximum(count, 1), 2).clip(0, 1)
        is_wrong = np.repeat([True, False], len(count))
        fit = measure_risks(sum_risks(risks.repeat(sizes), is_wrong.repeat(sizes)), ())
        if slope := Estimate.of(fit.slope, fit.slope_interval):
            found["confidence_slope"] = Estimate.around(slope.value, slope.se * math.sqrt(effect))
    return found


def _compare_odds(observed: float, expected: float, rows: float) -> Estimate:
    """The log of the observed odds over the expected, with half a row added to each count."""
    events, others = observed + 0.5, rows - observed + 0.5
    ratio = events / others * (rows - expected + 0.5) / (expected + 0.5)
    return Estimate.around(math.log(ratio), math.sqrt(1 / events + 1 / others))


def _vary(estimates: Iterable[Estimate | None]) -> float | None:
    """The deviation between sites that chance does not explain (DerSimonian and Laird 1986)."""
    known = [(each.value, each.se**-2) for each in estimates if each]
    if len(known) < 2:
        return None
    values, weights = np.array(known).T
    excess = weights @ (values - np.average(values, weights=weights)) ** 2 - (len(known) - 1)
    return math.sqrt(max(0.0, excess / (weights.sum() - weights @ weights / weights.sum())))
