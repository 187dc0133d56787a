"""The queries behind accuracy, ECE, SCE and log loss, and the sampling noise of an ECE."""

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from nucfl.calibration import metrics
from nucfl.calibration.blocks import Neighbours, weigh_rows
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, are_counts
from nucfl.evaluation.intervals import Grouping, count_pairs, exact_interval

_DRAWS = 2000
# Pairs of rows in a group are counted on this many bins at most.
_PAIR_BINS = 20
# Rows of each outcome added before resampling, as in Agresti and Coull's interval. Without them,
# rows that happen to hold no error would give an interval of no width.
_IMAGINED_ROWS = 2


def _blocks(bins: int) -> metrics.Labels:
    """The place in the table of pairs of each bin's right rows, and then of its wrong ones."""
    coarse = np.arange(bins) * _PAIR_BINS // bins
    return np.concatenate([coarse, coarse + _PAIR_BINS])


def count_bin_pairs(
    confidence: metrics.Floats,
    correct: metrics.Mask,
    groups: metrics.Labels,
    bins: int,
    floor: int = 1,
) -> metrics.Floats:
    cells = _blocks(bins)[metrics.bin_index(confidence, bins) + bins * ~correct]
    return count_pairs(cells, groups, 2 * _PAIR_BINS, floor)


def _inflation(top: metrics.Floats, pairs: metrics.Floats | None) -> float:
    """The larger of the design effects of the mean gap and of the ECE."""
    rows, summed, correct = top
    accuracy = correct / np.maximum(rows, 1)
    grouping = Grouping(np.concatenate([correct, rows - correct]), pairs, _blocks(len(rows)))
    residuals = np.concatenate([1 - accuracy, -accuracy])
    signs = np.tile(np.where(correct < summed, -1, 1), 2)
    return max(grouping.inflation(residuals), grouping.inflation(signs * residuals))


def ece_uncertainty(top: metrics.Floats, pairs: metrics.Floats | None = None) -> dict[str, Any]:
    """A 95% bootstrap interval, and the mean and 95th percentile of a perfect model's ECE."""
    rng, inflation = np.random.default_rng(0), _inflation(top, pairs)
    rows, summed, correct = top[:, top[0] > 0]
    count = rows.sum()
    confidence = np.clip(summed / rows, 0, 1)

    perfect = rng.binomial(rows.astype(np.int64), confidence, (_DRAWS, len(rows)))
    floors = np.minimum(1, np.abs(perfect - summed).sum(1) / count * np.sqrt(inflation))

    padded = np.concatenate([correct, rows - correct]) / inflation
    padded += _IMAGINED_ROWS * np.tile(rows / count, 2)
    size = round(padded.sum())
    right, wrong = np.split(rng.multinomial(size, padded / padded.sum(), _DRAWS), 2, axis=1)
    resampled = np.abs(right - (right + wrong) * confidence).sum(1) / size
    # Noise only adds to a small ECE, so the resamples' own quantiles would lie above the truth, and
    # often above the estimate. Their distance from the estimate is what carries over, and on the
    # low side the whole of a perfect model's ECE may be noise too.
    estimate = metrics.binned_ece(top)
    margin = float(np.quantile(np.abs(resampled - estimate), 0.95))
    ceiling = float(np.quantile(floors, 0.95))
    # Resampling is too coarse on few rows. The accuracy's exact interval gives the least margins.
    accuracy = correct.sum() / count
    lowest, highest = exact_interval(correct.sum() / inflation, count / inflation)
    outward, inward = float(accuracy - lowest), float(highest - accuracy)
    if correct.sum() > summed.sum():
        outward, inward = inward, outward
    outward = max(outward, inward - 2 * abs(accuracy - summed.sum() / count))
    low = max(0.0, estimate - max(margin, ceiling, inward))
    return {
        **({} if pairs is None else {"design_effect": inflation}),
        "ece_interval": [low, min(1.0, estimate + max(margin, float(outward)))],
        "noise_floor": float(floors.mean()),
        "noise_ceiling": ceiling,
        "bins": dict(zip(("count", "confidence", "correct"), top.tolist(), strict=True)),
    }


class HoldoutBins(Query):
    """The bins behind accuracy, ECE and SCE, for the model as it was trained."""

    name = "holdout"
    wording = "summed bins of the holdout"
    floored = "cells"

    bins: int = Field(ge=1, le=1000)
    grouped: bool = False  # whether to count the pairs of rows that share a group

    def compute(self, predictions: Predictions) -> Arrays:
        probs, neighbours = metrics.softmax(predictions.logits), self._neighbours(predictions)
        return self._sum_bins(probs, neighbours.blur(probs, self.bins), neighbours)

    def _neighbours(self, predictions: Predictions) -> Neighbours:
        return Neighbours(predictions, by_subgroup=self.split == "test")

    def _sum_bins(
        self, probs: metrics.Floats, binned: metrics.Binned, neighbours: Neighbours
    ) -> Arrays:
        """`people` is by the second class's bins if there are two classes, else by confidence."""
        predictions, bins = neighbours.predictions, self.bins
        sums: Arrays = metrics.bin_sums(probs, predictions.labels, bins, binned)
        sums["lost"] = neighbours.count_lost(probs, binned)
        order = binned.probs[:, 1] if probs.shape[1] == 2 else binned.confidence
        weights = weigh_rows(neighbours.people)
        sums["people"] = np.bincount(metrics.bin_index(order, bins), weights, bins)
        if (groups := find_groups(predictions, self.grouped)) is not None:
            correct, floor = binned.predicted == predictions.labels, predictions.floor
            sums["pairs"] = count_bin_pairs(binned.confidence, correct, groups, bins, floor)
        return sums

    def shapes(self, classes: int) -> Shapes:
        top, by_class = (3, self.bins), (3, classes, self.bins)
        shapes: Shapes = {"top": top, "by_class": by_class, "losses": (2,), "people": (self.bins,)}
        shapes["lost"] = (2,)
        return shapes | ({"pairs": (2 * _PAIR_BINS, 2 * _PAIR_BINS)} if self.grouped else {})

    def is_possible(self, answer: Arrays) -> bool:
        are_pairs = not self.grouped or are_pair_counts(answer["pairs"], answer["top"][0].sum())
        whole = answer["top"].sum(1) + np.append(0, answer["lost"][::-1])
        totals = answer["top"], answer["by_class"], whole
        return are_pairs and all(map(metrics.are_bin_totals, totals))


class EvaluationBins(HoldoutBins):
    name = "test"
    wording = "summed bins of the test rows"
    split = "test"
    blurred: ClassVar[Literal["fully", "lightly"]] = "fully"


def find_groups(predictions: Predictions, grouped: bool) -> metrics.Labels | None:
    """Return None unless groups are asked for. A row with no id is its own group."""
    if grouped and predictions.groups is None:
        return np.arange(len(predictions.labels))
    return predictions.groups if grouped else None


def are_pair_counts(pairs: metrics.Floats, rows: float) -> bool:
    return are_counts(pairs) and bool(rows <= pairs.sum() <= rows**2)
