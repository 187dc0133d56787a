"""The histograms from which the decision thresholds are chosen."""

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import EDGES, histograms
from nucfl.calibration.query import Arrays, Predictions, Query, Shapes, are_counts


class ReservedScores(Query):
    name = "scores"
    wording = "histograms of the reserved holdout"
    part = "reserved"

    calibrator: Calibrator

    def compute(self, predictions: Predictions) -> Arrays:
        return {"counts": histograms(self.calibrator(predictions.logits), predictions.labels)}

    def shapes(self, classes: int) -> Shapes:
        return {"counts": (3, len(EDGES))}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["counts"])
