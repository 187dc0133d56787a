"""AUROC, with the interval of DeLong, DeLong and Clarke-Pearson (1988)."""

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.proportions import Interval, Z
from nucfl.evaluation.clinical.histogram import RiskHistogram


class Discrimination(BaseModel):
    auroc: float | None = None
    auroc_interval: Interval | None = None
    # Rows in one cell count as tied. The AUROC of the rows themselves is at most this far away.
    auroc_binning_error: float | None = None


def measure_discrimination(histogram: RiskHistogram) -> Discrimination:
    from scipy.special import expit, logit

    events, non_events = histogram.events, histogram.non_events
    positives, negatives = events.sum(), non_events.sum()
    if not positives or not negatives:
        return Discrimination()
    # For an event in each cell, the share of non-events below it; and the reverse.
    below = (np.cumsum(non_events) - non_events / 2) / negatives
    above = 1 - (np.cumsum(events) - events / 2) / positives
    auroc = float(events @ below / positives)
    tied = float(events @ non_events / (2 * positives * negatives))
    if min(positives, negatives) < 2:
        return Discrimination(auroc=auroc, auroc_binning_error=tied)

    influence = np.concatenate([(below - auroc) / positives, (above - auroc) / negatives])
    inflation = histogram.grouping.inflation(influence)
    if 0 < auroc < 1:
        variance = events @ (below - auroc) ** 2 / (positives * (positives - 1))
        variance += non_events @ (above - auroc) ** 2 / (negatives * (negatives - 1))
        margin = Z * np.sqrt(variance * inflation) / (auroc * (1 - auroc))
        low, high = expit(logit(auroc) + np.array([-margin, margin]))
    else:
        # DeLong's variance is 0. But this many separate pairs all fell the same way.
        bound = 0.025 ** (inflation / min(positives, negatives))
        low, high = (bound, 1.0) if auroc else (0.0, 1 - bound)
    return Discrimination(
        auroc=auroc,
        auroc_interval=(max(0.0, min(low, auroc - tied)), min(1.0, max(high, auroc + tied))),
        auroc_binning_error=tied,
    )
