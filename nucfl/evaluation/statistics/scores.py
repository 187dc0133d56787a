"""The histograms from which the decision thresholds are chosen."""

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Predictions, Query
from nucfl.core.request import Arrays, Shapes, are_counts
from nucfl.evaluation.decisions import EDGES, histograms


class ReservedScores(Query):
    name = "scores"
    wording = "histograms of the reserved holdout"
    split = "conformal"

    calibrator: Calibrator
    per_class: bool = False

    def compute(self, predictions: Predictions) -> Arrays:
        probs = self.calibrator(predictions.logits)
        return {"counts": histograms(probs, predictions.labels, self.per_class)}

    def shapes(self, classes: int) -> Shapes:
        return {"counts": (classes, 3, len(EDGES)) if self.per_class else (3, len(EDGES))}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["counts"])
