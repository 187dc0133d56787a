"""Methods that give each class a step function: histogram binning, isotonic regression and BBQ."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from nucfl.calibration.blocks import Neighbours, total_people
from nucfl.calibration.metrics import Floats, Labels, are_bin_totals, bin_sums, softmax
from nucfl.calibration.posthoc.method import Fit, PooledMethod, PosthocMethod
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes

# A step function: the inner edges, and the heights on either side of them.
StepFunction = tuple[Floats, Floats]
# A class that a bin never saw is improbable, not impossible; exact zeros make the NLL infinite.
_LOWEST_HEIGHT = 1e-6


class _StepMethod(PosthocMethod):
    needs_float64 = True  # the edges crowd near 1, closer than float32 can tell apart

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        steps = len(values.get("edges", ()))
        return {"edges": (steps, classes), "heights": (steps, classes)}

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        # Both tables are steps x classes, and a step's edge is its lower end, exclusive.
        # This is a binary search written out, because ONNX has no searchsorted.
        probs, last = logits.softmax(1), values["edges"].shape[0] - 1
        step = torch.zeros_like(probs, dtype=torch.int64)
        for power in reversed(range(last.bit_length())):
            trial = (step + 2**power).clamp_max(last)
            step = torch.where(probs > values["edges"].gather(0, trial), trial, step)
        heights = values["heights"].gather(0, step).clamp_min(_LOWEST_HEIGHT)
        return heights / heights.sum(1, keepdim=True)


class ClassBins(Query):
    name = "class-bins"
    wording = "summed bins of the holdout"
    floored = "cells"

    bins: int = Field(ge=1, le=1000)

    def compute(self, predictions: Predictions) -> Arrays:
        probs = softmax(predictions.logits)
        binned = Neighbours(predictions).blur(probs, self.bins)
        sums = bin_sums(probs, predictions.labels, self.bins, binned)
        return {"by_class": sums["by_class"], "people": total_people(predictions)}

    def shapes(self, classes: int) -> Shapes:
        return {"by_class": (3, classes, self.bins), "people": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_bin_totals(answer["by_class"])


class HistogramBinning(_StepMethod):
    title = "histogram binning"
    sources = ("federated", "file")
    queries = (ClassBins,)
    most_requests = 1

    def fit(self, federation: Federation, config: Config) -> Fit:
        bins = config.evaluation.bins
        total = federation.sum(ClassBins(bins=bins))
        rows, _, hits = total.sums["by_class"]
        heights = np.where(rows > 0, hits / np.maximum(rows, 1), (np.arange(bins) + 0.5) / bins)
        steps = [(np.arange(1, bins) / bins, row) for row in heights]
        return Fit(_tabulate(steps), int(rows[0].sum()), total.sites)


class Isotonic(_StepMethod, PooledMethod):
    title = "isotonic regression"

    def fit_rows(self, logits: Floats, labels: Labels) -> Arrays:
        return _fit_each_class(fit_isotonic, logits, labels)


class BBQ(_StepMethod, PooledMethod):
    title = "BBQ"

    def fit_rows(self, logits: Floats, labels: Labels) -> Arrays:
        return _fit_each_class(fit_bbq, logits, labels)


def fit_isotonic(scores: Floats, hits: Floats) -> StepFunction:
    from scipy.optimize import isotonic_regression

    distinct, index, counts = np.unique(scores, return_inverse=True, return_counts=True)
    fit = isotonic_regression(np.bincount(index, hits) / counts, weights=counts)
    starts = fit.blocks[:-1]
    return (distinct[starts[1:] - 1] + distinct[starts[1:]]) / 2, fit.x[starts]


def fit_smoothed_histogram(scores: Floats, hits: Floats, bins: int) -> tuple[StepFunction, float]:
    """One of BBQ's candidates, with equal-count bins, and its log marginal likelihood."""
    from scipy.special import gammaln

    edges = np.unique(np.quantile(scores, np.arange(1, bins) / bins))
    index = np.searchsorted(edges, scores)
    rows, ones = (np.bincount(index, weights, len(edges) + 1) for weights in (None, hits))
    bounds = np.concatenate([[0], edges, [1]])
    prior = 2 * np.clip((bounds[:-1] + bounds[1:]) / 2, 0.005, 0.995)
    score = gammaln(ones + prior) + gammaln(rows - ones + 2 - prior) - gammaln(rows + 2)
    score -= gammaln(prior) + gammaln(2 - prior)
    return (edges, (ones + prior) / (rows + 2)), float(score.sum())


def fit_bbq(scores: Floats, hits: Floats) -> StepFunction:
    """Bayesian binning into quantiles (Naeini et al. 2015)."""
    root = len(scores) ** (1 / 3)
    sizes = range(max(1, int(root / 10)), min(math.ceil(len(scores) / 5), math.ceil(10 * root)) + 1)
    candidates = [fit_smoothed_histogram(scores, hits, bins) for bins in sizes]
    weights = softmax(np.array([score for _, score in candidates]))
    # Most candidates have no weight to speak of, and their edges would only swell the model file.
    kept = [(w, steps) for w, (steps, _) in zip(weights, candidates, strict=True) if w > 1e-9]
    edges = np.unique(np.concatenate([own_edges for _, (own_edges, _) in kept]))
    tops = np.append(edges, np.inf)
    return edges, np.sum([w * heights[np.searchsorted(own, tops)] for w, (own, heights) in kept], 0)


def _fit_each_class(
    fit: Callable[[Floats, Floats], StepFunction], logits: Floats, labels: Labels
) -> Arrays:
    columns = enumerate(softmax(logits).T)
    return _tabulate([fit(probs, 1.0 * (labels == k)) for k, probs in columns])


def _tabulate(by_class: list[StepFunction]) -> Arrays:
    size = max(len(heights) for _, heights in by_class)
    # No probability passes an edge of 2, so the padding is never reached.
    edges, heights = np.full((size, len(by_class)), 2.0), np.zeros((size, len(by_class)))
    for k, (own_edges, own_heights) in enumerate(by_class):
        edges[: len(own_heights), k] = np.append(-1.0, own_edges)
        heights[: len(own_heights), k] = own_heights
    return {"edges": edges, "heights": heights}
