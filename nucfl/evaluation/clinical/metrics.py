"""All the clinical metrics of one set of rows, and which sets are too small to show."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from pydantic import Field

from nucfl.calibration.metrics import Floats
from nucfl.evaluation.clinical.histogram import ALL_THRESHOLDS, MAIN_THRESHOLDS, RiskHistogram
from nucfl.evaluation.clinical.measures import (
    Agreement,
    Discrimination,
    OperatingPoint,
    Recalibration,
    measure_agreement,
    measure_discrimination,
    measure_operating_point,
    measure_recalibration,
    measure_risk_curve,
)

# With fewer events or non-events than this, metrics are noise and may point to a person.
FEWEST_OUTCOMES = 10


class RiskMetrics(Recalibration, Discrimination, Agreement):
    """Where `withheld`, only observed against expected is filled in."""

    withheld: bool = False
    brier: float | None = None  # the usual one for two classes, from 0 to 1
    log_loss: float | None = None
    curve: list[Agreement] = Field(default_factory=list)
    thresholds: list[OperatingPoint] = Field(default_factory=list)


class ClinicalMetrics(RiskMetrics):
    """The risk of the class `positive`: overall, by site and by subgroup."""

    positive: str
    named: bool  # whether evaluation.positive names it; if not, it is the second of two classes
    at_threshold: OperatingPoint | None = None  # the one that decision.sensitivity chose
    sites: dict[str, RiskMetrics] = Field(default_factory=dict)
    site_rows: Literal["test", "holdout"] = "test"
    subgroups: dict[str, dict[str, RiskMetrics | None]] = Field(default_factory=dict)


def measure_risks(
    sums: Mapping[str, Floats], thresholds: Iterable[float] = MAIN_THRESHOLDS
) -> RiskMetrics:
    """`sums` are those of `sum_risks`, over at least one row."""
    histogram = RiskHistogram.from_sums(sums)
    brier, log_loss = sums["losses"] / histogram.rows.sum()
    return RiskMetrics(
        **dict(measure_agreement(histogram)),
        **dict(measure_discrimination(histogram)),
        **dict(measure_recalibration(histogram)),
        brier=brier,
        log_loss=log_loss,
        curve=measure_risk_curve(histogram),
        thresholds=[measure_operating_point(histogram, float(each)) for each in thresholds],
    )


def measure_overall_risks(
    sums: Mapping[str, Floats], positive: str, named: bool, threshold: float | None = None
) -> ClinicalMetrics:
    metrics = measure_risks(sums, ALL_THRESHOLDS if named else MAIN_THRESHOLDS)
    result = ClinicalMetrics(**dict(metrics), positive=positive, named=named)
    if threshold is not None:
        result.at_threshold = measure_operating_point(RiskHistogram.from_sums(sums), threshold)
    return result


def measure_site_risks(sums: Mapping[str, Floats], in_detail: bool = True) -> RiskMetrics:
    """A site always gets observed against expected, since a wrong mean risk must be seen."""
    if in_detail and count_outcomes(sums).min() >= FEWEST_OUTCOMES:
        return measure_risks(sums)
    return RiskMetrics(**dict(measure_agreement(RiskHistogram.from_sums(sums))), withheld=True)


def count_outcomes(sums: Mapping[str, Floats]) -> Floats:
    """Count the events and the non-events."""
    return np.asarray(sums["cells"][:2].sum(1))


def choose_withheld(sizes: Floats, fewest: float) -> list[int]:
    """Choose the levels to withhold. `sizes` is levels x the counts that must be large.

    The withheld levels' sum is the whole less the rest. So the next smallest levels join them,
    until there are two and their sum is large enough to be shown.
    """
    present = [int(at) for at in np.argsort(sizes.min(1), kind="stable") if sizes[at].any()]
    count = sum(sizes[at].min() < fewest for at in present)
    while 0 < count < len(present) and (count < 2 or sizes[present[:count]].sum(0).min() < fewest):
        count += 1
    return sorted(present[:count])


def measure_subgroups(levels: Mapping[str, Mapping[str, Floats]]) -> dict[str, RiskMetrics | None]:
    """Measure the levels of one column that have rows. None stands for a withheld level."""
    sizes = np.array([count_outcomes(sums) for sums in levels.values()]).reshape(-1, 2)
    withheld = choose_withheld(sizes, FEWEST_OUTCOMES)
    return {
        name: None if place in withheld else measure_risks(sums)
        for place, (name, sums) in enumerate(levels.items())
        if sizes[place].any()
    }
