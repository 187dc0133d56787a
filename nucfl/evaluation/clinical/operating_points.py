"""What follows from acting on every row whose risk is at or above a threshold."""

import numpy as np
from pydantic import BaseModel

from nucfl.calibration.proportions import Interval, Z
from nucfl.evaluation.clinical.histogram import Flags, RiskHistogram


class OperatingPoint(BaseModel):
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
    # True positives for each row, less false ones weighted by the threshold's odds (Vickers and
    # Elkin 2006). Acting on no row has a net benefit of 0.
    net_benefit: float
    net_benefit_interval: Interval
    net_benefit_of_all: float


def measure_operating_point(histogram: RiskHistogram, threshold: float) -> OperatingPoint:
    """`threshold` is one of RISK_EDGES."""
    event, flagged = histogram.is_event, np.tile(histogram.edges >= threshold, 2)
    shares = {
        "sensitivity": histogram.share(flagged, event),
        "specificity": histogram.share(~flagged, ~event),
        "ppv": histogram.share(event, flagged),
        "npv": histogram.share(~event, ~flagged),
    }
    rows, odds = histogram.rows.sum(), threshold / (1 - threshold)
    benefit, interval = _net_benefit(histogram, flagged, odds)
    return OperatingPoint.model_validate(
        {
            "threshold": threshold,
            "flagged": histogram.count(flagged) / rows,
            **{name: share for name, (share, _) in shares.items()},
            **{f"{name}_interval": bounds for name, (_, bounds) in shares.items()},
            "net_benefit": benefit,
            "net_benefit_interval": interval,
            "net_benefit_of_all": (histogram.count(event) - odds * histogram.count(~event)) / rows,
        }
    )


def _net_benefit(histogram: RiskHistogram, flagged: Flags, odds: float) -> tuple[float, Interval]:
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
