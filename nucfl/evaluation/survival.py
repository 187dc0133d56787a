"""What is measured of a time to an event, beside the risk by the horizon."""

from pydantic import BaseModel, Field

from nucfl.evaluation.reference import Estimate


class Curve(BaseModel):
    """The Kaplan-Meier share who have had the event, by each of some times."""

    times: list[float]
    risks: list[float]
    intervals: list[tuple[float, float]] = Field(default_factory=list)  # 95%, by Greenwood


class SurvivalMetrics(BaseModel):
    # Harrell's, over all follow-up. Only two people of one site make a pair.
    c_index: Estimate | None = None
    site_c_indices: dict[str, Estimate] = Field(default_factory=dict)
    # These are of the training rows.
    curve: Curve | None = None
    site_curves: dict[str, Curve] = Field(default_factory=dict)
