"""The temperature's rivals: vector and matrix scaling, histogram binning, isotonic and BBQ."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import isotonic_regression, minimize
from scipy.special import gammaln, log_softmax

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Totals, softmax
from nucfl.calibration.temperature import pooled_temperature

# A step function: the inner edges, and the heights on either side of them.
Steps = tuple[Floats, Floats]


def fit_pooled(method: str, logits: Floats, labels: Labels, bins: int) -> Calibrator:
    if method == "temperature":
        return Calibrator.temperature(pooled_temperature(logits, labels))
    if method in ("vector", "matrix"):
        return _affine(method, logits, labels)
    probs = softmax(logits)
    if method == "histogram":
        return histogram_binning(Totals.of(probs, labels, bins))
    fit: Callable[[Floats, Floats], Steps] = isotonic if method == "isotonic" else bbq
    return _stepped(method, [fit(probs[:, k], 1.0 * (labels == k)) for k in range(probs.shape[1])])


def _affine(method: str, logits: Floats, labels: Labels) -> Calibrator:
    classes = logits.shape[1]
    identity = np.eye(classes) if method == "matrix" else np.ones(classes)
    truth = np.eye(classes)[labels]

    def nll(packed: Floats) -> tuple[float, Floats]:
        weight, bias = packed[:-classes].reshape(identity.shape), packed[-classes:]
        scaled = logits @ weight.T if method == "matrix" else logits * weight
        log_probs = log_softmax(scaled + bias, axis=1)
        residual = (np.exp(log_probs) - truth) / len(labels)
        slope = residual.T @ logits if method == "matrix" else (residual * logits).sum(0)
        return -(log_probs * truth).sum() / len(labels), np.append(slope, residual.sum(0))

    start = np.append(identity, np.zeros(classes))
    best = minimize(nll, start, jac=True, method="L-BFGS-B", options={"maxiter": 1000}).x
    weight = best[:-classes].reshape(identity.shape)
    return Calibrator(method, {"weight": weight, "bias": best[-classes:]})


def histogram_binning(totals: Totals) -> Calibrator:
    rows, _, hits = totals.by_class
    bins = rows.shape[1]
    heights = np.where(rows > 0, hits / np.maximum(rows, 1), (np.arange(bins) + 0.5) / bins)
    return _stepped("histogram", [(np.arange(1, bins) / bins, row) for row in heights])


def isotonic(scores: Floats, hits: Floats) -> Steps:
    distinct, index, counts = np.unique(scores, return_inverse=True, return_counts=True)
    fit = isotonic_regression(np.bincount(index, hits) / counts, weights=counts)
    starts = fit.blocks[:-1]
    return (distinct[starts[1:] - 1] + distinct[starts[1:]]) / 2, fit.x[starts]


def smoothed_histogram(scores: Floats, hits: Floats, bins: int) -> tuple[Steps, float]:
    """One of BBQ's candidates, with equal-count bins, and its log marginal likelihood."""
    edges = np.unique(np.quantile(scores, np.arange(1, bins) / bins))
    index = np.searchsorted(edges, scores)
    rows, ones = (np.bincount(index, weights, len(edges) + 1) for weights in (None, hits))
    bounds = np.concatenate([[0], edges, [1]])
    prior = 2 * np.clip((bounds[:-1] + bounds[1:]) / 2, 0.005, 0.995)
    score = gammaln(ones + prior) + gammaln(rows - ones + 2 - prior) - gammaln(rows + 2)
    score -= gammaln(prior) + gammaln(2 - prior)
    return (edges, (ones + prior) / (rows + 2)), float(score.sum())


def bbq(scores: Floats, hits: Floats) -> Steps:
    """Bayesian binning into quantiles (Naeini et al. 2015)."""
    root = len(scores) ** (1 / 3)
    sizes = range(max(1, int(root / 10)), min(math.ceil(len(scores) / 5), math.ceil(10 * root)) + 1)
    candidates = [smoothed_histogram(scores, hits, bins) for bins in sizes]
    weights = np.exp(log_softmax([score for _, score in candidates]))
    # Most candidates have no weight to speak of, and their edges would only swell the model file.
    kept = [(w, steps) for w, (steps, _) in zip(weights, candidates, strict=True) if w > 1e-9]
    edges = np.unique(np.concatenate([own_edges for _, (own_edges, _) in kept]))
    tops = np.append(edges, np.inf)
    return edges, np.sum([w * heights[np.searchsorted(own, tops)] for w, (own, heights) in kept], 0)


def _stepped(method: str, by_class: list[Steps]) -> Calibrator:
    size = max(len(heights) for _, heights in by_class)
    # No probability passes an edge of 2, so the padding is never reached.
    edges, heights = np.full((size, len(by_class)), 2.0), np.zeros((size, len(by_class)))
    for k, (own_edges, own_heights) in enumerate(by_class):
        edges[: len(own_heights), k] = np.append(-1.0, own_edges)
        heights[: len(own_heights), k] = own_heights
    return Calibrator(method, {"edges": edges, "heights": heights})
