"""Everything that is measured on the test rows at the end of a run."""

from typing import Any

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import EDGES, at_or_above, histograms
from nucfl.calibration.metrics import bin_sums, compute_metrics, softmax
from nucfl.calibration.query import (
    Arrays,
    Predictions,
    Shapes,
    add_prefix,
    are_counts,
    select_prefix,
)
from nucfl.calibration.statistics.bins import EvaluationBins
from nucfl.calibration.uncertainty import ece_uncertainty

_STAGES = ("raw", "calibrated")
_COUNTS = ("changed", "accepted", "accepted_errors", "covered", "members")


class Assessment(EvaluationBins):
    name = "assessment"
    wording = "summed bins and histograms of the test rows"

    calibrator: Calibrator
    accept_threshold: float = 0.0
    set_threshold: float = 0.0

    def compute(self, predictions: Predictions) -> Arrays:
        labels = predictions.labels
        raw, probs = softmax(predictions.logits), self.calibrator(predictions.logits)
        accepted, members = probs.max(1) >= self.accept_threshold, probs >= self.set_threshold
        flags = {
            "changed": probs.argmax(1) != raw.argmax(1),
            "accepted": accepted,
            "accepted_errors": accepted & (probs.argmax(1) != labels),
            "covered": members[np.arange(len(labels)), labels],
            "members": members,
        }
        sums = {name: np.array(float(flagged.sum())) for name, flagged in flags.items()}
        for stage, staged in zip(_STAGES, (raw, probs), strict=True):
            sums |= add_prefix(stage, bin_sums(staged, labels, self.bins))
            sums[f"{stage}/risk"] = histograms(staged, labels)[:2]
        return sums

    def shapes(self, classes: int) -> Shapes:
        stage = super().shapes(classes) | {"risk": (2, len(EDGES))}
        staged = add_prefix("raw", stage) | add_prefix("calibrated", stage)
        return staged | dict.fromkeys(_COUNTS, ())

    def is_possible(self, answer: Arrays) -> bool:
        counts = [*_COUNTS, *(f"{stage}/risk" for stage in _STAGES)]
        are_bins = super().is_possible
        return all(are_counts(answer[name]) for name in counts) and all(
            are_bins(select_prefix(stage, answer)) for stage in _STAGES
        )


def summarise(sums: Arrays) -> dict[str, Any]:
    """One stage's metrics, their uncertainty and, where it was counted, error against coverage."""
    result: dict[str, Any] = compute_metrics(sums) | ece_uncertainty(sums["top"])
    if "risk" in sums:
        occupied = sums["risk"][0] > 0
        accepted, errors = at_or_above(sums["risk"])[:, occupied].astype(int).tolist()
        threshold = EDGES[occupied].tolist()
        result["risk_curve"] = {"threshold": threshold, "accepted": accepted, "errors": errors}
    return result
