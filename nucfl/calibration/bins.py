"""The bins behind accuracy, ECE and SCE, for the model as it was trained."""

import numpy as np
from pydantic import Field

from nucfl.calibration.metrics import Floats, Labels, bin_sums, softmax
from nucfl.calibration.query import Predictions, Query
from nucfl.calibration.uncertainty import PAIRS_SHAPE, count_bin_pairs
from nucfl.core.request import Arrays, Shapes, are_counts


class HoldoutBins(Query):
    name = "holdout"
    wording = "summed bins of the holdout"

    bins: int = Field(ge=1, le=1000)
    grouped: bool = False  # whether to count the pairs of rows that share a group

    def compute(self, predictions: Predictions) -> Arrays:
        return self._sum_bins(softmax(predictions.logits), predictions)

    def _sum_bins(self, probs: Floats, predictions: Predictions) -> Arrays:
        sums = bin_sums(probs, predictions.labels, self.bins)
        if (groups := find_groups(predictions, self.grouped)) is not None:
            correct = probs.argmax(1) == predictions.labels
            sums["pairs"] = count_bin_pairs(probs.max(1), correct, groups, self.bins)
        return sums

    def shapes(self, classes: int) -> Shapes:
        shapes: Shapes = {"top": (3, self.bins), "by_class": (3, classes, self.bins)}
        return shapes | {"losses": (2,)} | ({"pairs": PAIRS_SHAPE} if self.grouped else {})

    def is_possible(self, answer: Arrays) -> bool:
        are_pairs = not self.grouped or are_pair_counts(answer["pairs"], answer["top"][0].sum())
        return are_pairs and _are_bins(answer["top"]) and _are_bins(answer["by_class"])


class EvaluationBins(HoldoutBins):
    name = "test"
    wording = "summed bins of the test rows"
    split = "test"


def find_groups(predictions: Predictions, grouped: bool) -> Labels | None:
    """None unless groups are asked for. Rows that have no ids are each their own group."""
    if grouped and predictions.groups is None:
        return np.arange(len(predictions.labels))
    return predictions.groups if grouped else None


def are_pair_counts(pairs: Floats, rows: float) -> bool:
    return are_counts(pairs) and bool(rows <= pairs.sum() <= rows**2)


def _are_bins(totals: Floats) -> bool:
    rows, scores, hits = totals
    bounded = (scores >= 0) & (scores <= rows * 1.001) & (hits <= rows)
    return are_counts(rows) and are_counts(hits) and bool(rows.sum() >= 1 and bounded.all())
