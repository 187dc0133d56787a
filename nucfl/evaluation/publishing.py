"""What is shown of the metrics on sites' own rows: nothing about fewer people than a floor.

Figures about all the rows, such as ECE and AUROC, stay as the sums gave them. Every curve and table
divides the people only at one set of `Cuts`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nucfl.calibration.merging import Cuts, choose_withheld
from nucfl.calibration.metrics import bin_index
from nucfl.core import Arrays, select_prefix
from nucfl.evaluation.risk_histogram import (
    MAIN_THRESHOLDS,
    Headcount,
    RiskHistogram,
    count_below,
    is_coarse,
)
from nucfl.evaluation.risk_metrics import ClinicalMetrics, RiskMetrics, measure_curve
from nucfl.evaluation.scores import at_or_above
from nucfl.evaluation.thresholds import Thresholds

if TYPE_CHECKING:
    from nucfl.evaluation.evaluator import Metrics

Note = Callable[[str], object]
_UNLIKELY = 0.05 / 3  # the verdict's level for the mean risk, which is one of its three tests
_MOST_MISPLACED = 0.05  # of the rarer class's rows, where blocks predict as one


@dataclass
class RiskSums:
    """The overall histogram of risks, and the people behind each site's and each level's."""

    overall: Arrays
    sites: dict[str, Headcount]
    subgroups: dict[str, dict[str, Headcount]] = field(default_factory=dict)

    def below(self, threshold: float) -> float:
        return float(Headcount.of(self.overall, np.array([threshold])).below[0])


def publish_metrics(
    metrics: "Metrics",
    sums: Arrays,
    risks: RiskSums | None,
    rule: Thresholds,
    floor: int,
    note: Note,
) -> None:
    """Change `metrics`, which came from an Assessment's `sums` and from `risks`."""
    people, is_binary = float(sums["raw/people"].sum()), len(sums["classes/rows"]) == 2
    cuts = risk_cuts = Cuts(people, floor)
    if risks and not (is_binary and abs(risks.below(1.1) - people) < 0.5):
        risk_cuts = Cuts(risks.below(1.1), floor)

    def admit(threshold: float) -> bool:
        return risks is not None and risk_cuts.admit(risks.below(threshold))

    # The cuts that decisions make come first, and the curves take what room is left.
    clinical = metrics.clinical
    if risks and clinical and (point := clinical.at_threshold):
        is_shown = risk_cuts.admit(count_below(risks.overall, point.threshold))
        clinical.at_threshold = point if is_shown else None
    misplaced = abs(sums["calibrated/lost"]).max() > _MOST_MISPLACED * sums["classes/rows"].min()
    if is_mixed := risks is not None and is_coarse(risks.overall):
        _withhold_coarse(metrics, is_binary, note)
    if is_binary and (is_mixed or misplaced or not admit(0.5)):
        for each in metrics.by_class:
            each.predicted = each.precision = each.error = each.error_interval = None
    if rule.accept_threshold is not None:
        if is_binary:
            least = rule.accepts_from(2)
            high, low = least[rule.outcome], 1 - least[1 - rule.outcome] - 1e-12
            is_shown = max(least) <= 0.5 or (admit(max(high, 0.5)) and admit(min(low, 0.5)))
        else:
            is_shown = cuts.admit(float(sums["referred_people"]))
        if not is_shown:
            _withhold_accepted(metrics)
    listed = [threshold for threshold in MAIN_THRESHOLDS.tolist() if admit(threshold)]
    for stage, measured in (("calibrated", metrics.calibrated), ("raw", metrics.raw)):
        if measured:
            measured |= _merge_bins(select_prefix(stage, sums), cuts, rule.positive == 0)
    if clinical and risks:
        clinical.thresholds = [point for point in clinical.thresholds if admit(point.threshold)]
        metrics.clinical = publish_risks(clinical, risks, risk_cuts, listed, floor, note)
        # As for a site that is withheld, a wrong mean risk must still be seen.
        if not metrics.clinical and clinical.p_value < _UNLIKELY:
            is_low = clinical.prevalence > clinical.mean_risk
            metrics.withheld_risk = "too low" if is_low else "too high"


def _withhold_coarse(metrics: "Metrics", is_binary: bool, note: Note) -> None:
    """With two classes, a row is accepted and has its set by its block's mean."""
    if is_binary:
        _withhold_accepted(metrics)
        if metrics.measured:
            metrics.measured.covered = metrics.measured.set_size = None
        for each in metrics.by_class:
            each.covered = each.covered_interval = None
    note(
        "The sites test so few people each that their blocks hide how the model ranks them. So the "
        "AUROC has only an interval, and the slope and the figures at thresholds are not shown. "
        "The ECE may be too low. A larger data.test would show more."
    )


def _withhold_accepted(metrics: "Metrics") -> None:
    if metrics.measured:
        metrics.measured.accepted = metrics.measured.error = None
    for each in metrics.by_class:
        each.accepted = each.accepted_error = None


def _merge_bins(sums: Arrays, cuts: Cuts, is_first_positive: bool) -> dict[str, Any]:
    """The reliability bins and the risk curve, with each merged cell in the bin of its mean.

    Two classes are merged in the order of risk, so that their cuts are those of the risks' tables.
    """
    bins, is_binary = len(sums["people"]), sums["by_class"].shape[1] == 2
    cells = np.vstack([sums["by_class"][:, 1] if is_binary else sums["top"], sums["people"]])
    cells = cells[:, ::-1] if is_binary and is_first_positive else cells
    cells = cells[:, cells[0] > 0]
    merged = cuts.merge(cells[3])
    rows, scores, hits = (np.bincount(merged, own) for own in cells[:3])
    if is_binary:
        scores, hits = np.where(scores > rows / 2, [scores, hits], [rows - scores, rows - hits])
    place = bin_index(scores / rows, bins)
    rows, scores, hits = (np.bincount(place, own, bins) for own in (rows, scores, hits))
    accepted, errors = at_or_above(np.array([rows, rows - hits]))[:, rows > 0].astype(int).tolist()
    threshold = (np.flatnonzero(rows) / bins).tolist()
    return {
        "bins": {"count": rows.tolist(), "confidence": scores.tolist(), "correct": hits.tolist()},
        "risk_curve": {"threshold": threshold, "accepted": accepted, "errors": errors},
    }


def publish_risks(
    clinical: ClinicalMetrics,
    risks: RiskSums,
    cuts: Cuts,
    listed: Collection[float],
    floor: int,
    note: Note,
) -> ClinicalMetrics | None:
    overall, rows = Headcount.of(risks.overall), risks.overall["cells"][:2].sum(0)
    if 0 < overall.by_outcome.min() < floor:
        note(
            f"The risks are not shown, because fewer than {floor} people have one of the outcomes."
        )
        return None
    merged = cuts.merge(risks.overall["people"][rows > 0])
    clinical.curve = measure_curve(RiskHistogram.from_sums(risks.overall), merged)
    clinical.sites = publish_sites(clinical.sites, risks, floor, note, listed)
    for column, levels in clinical.subgroups.items():
        clinical.subgroups[column] = _publish_places(
            levels, risks.subgroups[column], overall, floor, listed
        )
    return clinical


def publish_sites(
    sites: Mapping[str, RiskMetrics | None],
    risks: RiskSums,
    floor: int,
    note: Note,
    listed: Collection[float] = tuple(MAIN_THRESHOLDS),
) -> dict[str, RiskMetrics | None]:
    """A wrong mean risk must be seen, so a site that is withheld still has it told in words."""
    shown = _publish_places(sites, risks.sites, Headcount.of(risks.overall), floor, listed)
    for name, own in sites.items():
        is_large = risks.sites[name].below[-1] >= floor
        if own and is_large and not shown[name] and own.p_value * len(sites) < 0.05:
            fault = "low" if own.prevalence > own.mean_risk else "high"
            note(f"At {name}, whose figures are withheld, the predicted risk is too {fault}.")
    return shown


def _publish_places(
    places: Mapping[str, RiskMetrics | None],
    heads: Mapping[str, Headcount],
    overall: Headcount,
    floor: int,
    listed: Collection[float],
) -> dict[str, RiskMetrics | None]:
    """Sites, or the levels of a column. The people in none of them count as one more, since they
    are the whole less the rest. Those shown keep the thresholds at which all can be cut."""
    sizes = [heads[name].by_outcome for name in places]
    sizes.append(np.maximum(0, overall.by_outcome - np.sum(sizes, 0)))
    withheld = choose_withheld(np.reshape(sizes, (-1, 2)), floor)
    shown = {n: own for at, (n, own) in enumerate(places.items()) if own and at not in withheld}

    parts = [heads[name].below for name in shown]
    parts.append(np.maximum(0, overall.below - np.sum(parts, 0)))
    cuts, kept = [Cuts(part[-1], floor) for part in parts], []
    for at, threshold in enumerate(MAIN_THRESHOLDS.tolist()):
        pairs = [(own, part[at]) for own, part in zip(cuts, parts, strict=True)]
        if threshold in listed and all(own.allows(place) for own, place in pairs):
            kept.append(threshold)
            for own, place in pairs:
                own.admit(place)
    for metrics in shown.values():
        metrics.curve = []
        metrics.thresholds = [point for point in metrics.thresholds if point.threshold in kept]
    return {name: shown.get(name) for name in places}
