"""A privacy statement as it is stored. privacy/statement.py writes one."""

from pydantic import BaseModel


class Release(BaseModel):
    what: str
    protection: str  # "none", "masked", "noised" or "noised and masked"


class SiteCost(BaseModel):
    """Enough for any accountant to check a site's epsilon."""

    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    scaling_rho: float  # zCDP, of the training rows' scaling sums
    statistics_rho: float  # zCDP, of all the statistics of any one held-out split


class PrivacyStatement(BaseModel):
    headline: str
    secure_aggregation: bool
    epsilon: float | None = None  # what the run cost each site
    delta: float | None = None  # the largest of any site
    clip: float | None = None
    sent: list[Release]
    not_covered: list[str]
    sites: dict[str, SiteCost] = {}
