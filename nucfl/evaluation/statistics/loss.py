"""The held-out loss by which `training.keep = "best"` chooses a round."""

import numpy as np

from nucfl.calibration.query import Predictions, Query
from nucfl.core.request import Arrays, Shapes, are_counts


class HoldoutLoss(Query):
    name = "loss"
    wording = "the holdout's summed log loss"

    def compute(self, predictions: Predictions) -> Arrays:
        logits, labels = predictions.logits, predictions.labels
        losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
        return {"rows": np.array(float(len(labels))), "loss": np.array(losses.sum())}

    def shapes(self, classes: int) -> Shapes:
        return {"rows": (), "loss": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1) and bool(answer["loss"] >= 0)
