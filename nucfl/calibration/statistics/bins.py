"""The bins behind accuracy, ECE and SCE, for the model as it was trained."""

from pydantic import Field

from nucfl.calibration.metrics import Floats, bin_sums, softmax
from nucfl.calibration.query import Arrays, Predictions, Query, Shapes, are_counts


class HoldoutBins(Query):
    name = "holdout"
    wording = "summed bins of the holdout"

    bins: int = Field(ge=1, le=1000)

    def compute(self, predictions: Predictions) -> Arrays:
        return bin_sums(softmax(predictions.logits), predictions.labels, self.bins)

    def shapes(self, classes: int) -> Shapes:
        return {"top": (3, self.bins), "by_class": (3, classes, self.bins), "losses": (2,)}

    def is_possible(self, answer: Arrays) -> bool:
        return _are_bins(answer["top"]) and _are_bins(answer["by_class"])


class EvaluationBins(HoldoutBins):
    name = "test"
    wording = "summed bins of the test rows"
    part = "test"


def _are_bins(totals: Floats) -> bool:
    rows, scores, hits = totals
    bounded = (scores >= 0) & (scores <= rows * 1.001) & (hits <= rows)
    return are_counts(rows) and are_counts(hits) and bool(rows.sum() >= 1 and bounded.all())
