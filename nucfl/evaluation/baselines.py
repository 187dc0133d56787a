"""Simpler models than the finished one, and its lead over each in log loss on the same rows."""

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.metrics import Floats, Labels
from nucfl.evaluation.intervals import Interval
from nucfl.evaluation.risk_histogram import WIDEST_LOGIT, RiskHistogram, is_coarse

PREVALENCE, REGRESSION, UNCALIBRATED = "prevalence", "regression", "uncalibrated"
GAIN_SUMS = 5  # the length of `sum_gains`
# A few rows may lack the rare, large losses that offset the gains, so they get no interval.
_FEWEST_GROUPS = 30


class Baseline(BaseModel):
    """Where a risk is measured, these are log losses of that risk, and otherwise of all classes."""

    log_loss: float
    gain: float  # by how much the finished model's is lower
    gain_interval: Interval | None = None  # 95%


def row_losses(probs: Floats, labels: Labels, positive: int | None) -> Floats:
    """Each row's log loss. That of a risk has the same bound as in the histogram of risks."""
    if positive is None:
        given, least = probs[np.arange(len(labels)), labels], np.finfo(np.float64).tiny
    else:
        given = np.where(labels == positive, probs[:, positive], 1 - probs[:, positive])
        least = 1 / (1 + np.exp(WIDEST_LOGIT))
    return np.asarray(-np.log(np.maximum(given, least)))


def sum_gains(baseline: Floats, model: Floats, groups: Labels | None) -> Floats:
    """From each row's two losses: the rows, the groups, the baseline's loss, the model's gain, and
    the squares of the groups' gains.

    Each is a sum over everyone. A product with the groups' sizes would narrow the interval a
    little, but where one person alone has two rows it would give that person's gain away.
    """
    gains = baseline - model
    if groups is not None:
        gains = np.asarray(np.bincount(np.unique_inverse(groups)[1], gains), np.float64)
    return np.array([len(baseline), len(gains), baseline.sum(), gains.sum(), gains @ gains])


def measure_baseline(sums: Floats) -> Baseline:
    """`sums` are those of `sum_gains`. The interval is the paired t interval over groups."""
    rows, groups, loss, gain, squares = sums.tolist()
    baseline = Baseline(log_loss=loss / rows, gain=gain / rows)
    if groups >= _FEWEST_GROUPS:
        variance = max(0.0, squares - gain**2 / groups) * groups / (groups - 1) / rows**2
        baseline.gain_interval = _t_interval(baseline.gain, variance, groups - 1)
    return baseline


def compare_with_prevalence(sums: Mapping[str, Floats], least_inflation: float = 1.0) -> Baseline:
    """Give every row these rows' own share of cases. `sums` are those of `sum_risks`.

    The gain is exact, and its variance is that over the histogram's cells. The rarer outcome has
    the large losses, so it sets the degrees of freedom.
    """
    histogram = RiskHistogram.from_sums(sums)
    outcomes = np.array([histogram.events.sum(), histogram.non_events.sum()])
    rows = float(outcomes.sum())
    baseline = compare_with_class_mix(outcomes, float(sums["losses"][1]) / rows)
    if outcomes.min() >= 2:
        losses = np.logaddexp(0, np.concatenate([-histogram.logits, histogram.logits]))
        gains = np.repeat(-np.log(outcomes / rows), len(histogram.logits)) - losses
        counts = histogram.grouping.counts
        variance = counts @ (gains - counts @ gains / rows) ** 2 / (rows * (rows - 1))
        if is_coarse(sums):  # a log-likelihood ratio's variance is about twice its mean
            variance = max(variance, 2 * abs(baseline.gain) / rows)
        variance *= max(least_inflation, histogram.grouping.inflation(gains))
        baseline.gain_interval = _t_interval(baseline.gain, variance, outcomes.min() - 1)
    return baseline


def compare_with_class_mix(counts: Floats, log_loss: float) -> Baseline:
    """Give every row each class's share of `counts`. The model has `log_loss` on those rows."""
    shares = counts[counts > 0] / counts.sum()
    entropy = float(shares @ np.log(1 / shares))
    return Baseline(log_loss=entropy, gain=entropy - log_loss)


def _t_interval(estimate: float, variance: float, freedom: float) -> Interval:
    from scipy.special import stdtrit

    margin = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return estimate - margin, estimate + margin
