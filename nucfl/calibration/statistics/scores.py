"""The histograms from which the decision thresholds are chosen."""

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import EDGES, histograms
from nucfl.calibration.query import Arrays, Predictions, Query, Shapes, are_counts


class ReservedScores(Query):
    name = "scores"
    wording = "histograms of the reserved holdout"
    part = "reserved"

    calibrator: Calibrator
    per_class: bool = False

    def compute(self, predictions: Predictions) -> Arrays:
        probs = self.calibrator(predictions.logits)
        return {"counts": histograms(probs, predictions.labels, self.per_class)}

    def shapes(self, classes: int) -> Shapes:
        return {"counts": (classes, 3, len(EDGES)) if self.per_class else (3, len(EDGES))}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["counts"])
