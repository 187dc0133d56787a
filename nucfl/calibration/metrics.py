"""Accuracy, ECE, SCE, NLL and Brier score, as float64 totals that add up across sites."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

# Rounded probabilities sum to 1 only roughly; logits miss it by far more.
SUM_TOLERANCE = 0.02
_TINY = np.finfo(np.float64).tiny


def checked(scores: Any, labels: Any, what: str) -> tuple[Floats, Labels]:
    """Arrays or tensors as a float64 matrix and its labels, or a ValueError that says why not."""
    scores, labels = (
        np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, dtype=np.float64)
        for x in (scores, labels)
    )
    if scores.ndim != 2 or not len(scores) or scores.shape[1] < 2:
        raise ValueError(f"{what} must be rows x classes, not of shape {scores.shape}")
    if labels.shape not in ((len(scores),), (len(scores), 1)):
        raise ValueError(
            f"there are {len(scores)} rows of {what} but labels of shape {labels.shape}"
        )
    if not np.isfinite(scores).all():
        raise ValueError(f"{what} hold NaN or infinity")
    if not np.isin(labels, np.arange(scores.shape[1])).all():
        raise ValueError(f"labels must be whole numbers from 0 to {scores.shape[1] - 1}")
    return scores, labels.reshape(-1).astype(np.int64)


def are_probabilities(scores: Floats) -> bool:
    in_range = scores.min() >= 0 and scores.max() <= 1 + 1e-6
    return bool(in_range and np.abs(scores.sum(1) - 1).max() <= SUM_TOLERANCE)


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def bin_index(scores: Floats, bins: int) -> Labels:
    """Bins are (low, high], and the first also takes 0."""
    return np.searchsorted(np.arange(1, bins) / bins, scores, side="left").astype(np.int64)


def bin_totals(index: Labels, scores: Floats, hits: NDArray[np.bool_], size: int) -> Floats:
    """For each bin: rows, the sum of their scores, and hits."""
    weights = (None, scores.ravel(), hits.ravel())
    return np.array([np.bincount(index.ravel(), w, size) for w in weights], dtype=np.float64)


def binned_ece(top: Floats) -> float:
    return float(np.abs(top[1] - top[2]).sum() / top[0].sum())


@dataclass(frozen=True)
class Totals:
    top: Floats  # bin_totals of the predicted class: 3 x bins
    by_class: Floats  # the same for every class: 3 x classes x bins
    losses: Floats  # summed NLL and Brier score

    @classmethod
    def of(cls, probs: Floats, labels: Labels, bins: int) -> Self:
        classes = probs.shape[1]
        truth = labels[:, None] == np.arange(classes)
        confidence = probs.max(1)
        top = bin_totals(bin_index(confidence, bins), confidence, probs.argmax(1) == labels, bins)
        cells = bin_index(probs, bins) + bins * np.arange(classes)
        by_class = bin_totals(cells, probs, truth, classes * bins).reshape(3, classes, bins)
        nll = -np.log(np.maximum(probs[truth], _TINY)).sum()
        return cls(top, by_class, np.array([nll, np.square(probs - truth).sum()]))

    def metrics(self) -> dict[str, float]:
        count = int(self.top[0].sum())
        class_gaps = np.abs(self.by_class[1] - self.by_class[2]).sum(1)
        return {
            "accuracy": float(self.top[2].sum() / count),
            "ece": binned_ece(self.top),
            "sce": float(class_gaps.mean() / count),
            "nll": float(self.losses[0] / count),
            "brier": float(self.losses[1] / count),
            "confidence": float(self.top[1].sum() / count),
            "count": count,
        }


def _metrics(probs: Any, labels: Any, bins: int) -> dict[str, float]:
    probs, labels = checked(probs, labels, "probabilities")
    if not are_probabilities(probs):
        raise ValueError("rows must lie in [0, 1] and sum to 1; apply softmax to logits first")
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a whole number from 1 up, not {bins!r}")
    return Totals.of(probs, labels, bins).metrics()


def ece(probs: Any, labels: Any, bins: int = 20) -> float:
    """Expected calibration error of the predicted class, as a fraction."""
    return _metrics(probs, labels, bins)["ece"]


def sce(probs: Any, labels: Any, bins: int = 20) -> float:
    """Static calibration error: the same measure for every class, averaged."""
    return _metrics(probs, labels, bins)["sce"]
