"""Everything that is measured on the test rows at the end of a run."""

from typing import Any

import numpy as np

from nucfl.calibration.bins import EvaluationBins
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics, softmax
from nucfl.calibration.query import Predictions
from nucfl.calibration.uncertainty import ece_uncertainty
from nucfl.core.request import Arrays, Shapes, add_prefix, are_counts, select_prefix
from nucfl.evaluation.classes import CLASS_SUMS, are_class_sums, sum_by_class
from nucfl.evaluation.decisions import EDGES, at_or_above, histograms
from nucfl.evaluation.rule import Rule

_STAGES = ("raw", "calibrated")
_COUNTS = ("changed", "members")


class Assessment(EvaluationBins):
    name = "assessment"
    wording = "summed bins and histograms of the test rows"

    calibrator: Calibrator
    rule: Rule = Rule()

    def compute(self, predictions: Predictions) -> Arrays:
        labels = predictions.labels
        raw, probs = softmax(predictions.logits), self.calibrator(predictions.logits)
        predicted, members = probs.argmax(1), self.rule.members(probs)
        covered, groups = members[np.arange(len(labels)), labels], predictions.groups
        accepted, classes = self.rule.accepts(probs), probs.shape[1]
        sums = add_prefix(
            "classes", sum_by_class(predicted, labels, accepted, covered, classes, groups)
        )
        sums["changed"] = np.array(float((predicted != raw.argmax(1)).sum()))
        sums["members"] = np.array(float(members.sum()))
        for stage, staged in zip(_STAGES, (raw, probs), strict=True):
            sums |= add_prefix(stage, self._sum_bins(staged, predictions))
            sums[f"{stage}/risk"] = histograms(staged, labels)[:2]
        return sums

    def shapes(self, classes: int) -> Shapes:
        stage = super().shapes(classes) | {"risk": (2, len(EDGES))}
        staged = add_prefix("raw", stage) | add_prefix("calibrated", stage)
        by_class = add_prefix("classes", dict.fromkeys(CLASS_SUMS, (classes,)))
        return staged | by_class | dict.fromkeys(_COUNTS, ())

    def is_possible(self, answer: Arrays) -> bool:
        counts = [*_COUNTS, *(f"{stage}/risk" for stage in _STAGES)]
        are_bins, by_class = super().is_possible, select_prefix("classes", answer)
        return (
            all(map(are_counts, [*(answer[name] for name in counts), *by_class.values()]))
            and all(are_bins(select_prefix(stage, answer)) for stage in _STAGES)
            and are_class_sums(by_class, answer["raw/top"][0].sum())
        )


def summarise(sums: Arrays) -> dict[str, Any]:
    """One stage's metrics, their uncertainty and, where it was counted, error against coverage."""
    result: dict[str, Any] = compute_metrics(sums) | ece_uncertainty(sums["top"], sums.get("pairs"))
    if "risk" in sums:
        occupied = sums["risk"][0] > 0
        accepted, errors = at_or_above(sums["risk"])[:, occupied].astype(int).tolist()
        threshold = EDGES[occupied].tolist()
        result["risk_curve"] = {"threshold": threshold, "accepted": accepted, "errors": errors}
    return result
