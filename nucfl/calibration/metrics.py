"""Accuracy, ECE, SCE, NLL and Brier score, as float64 totals that add up across sites."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.core import are_counts

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Rounded probabilities sum to 1 only roughly; logits miss it by far more.
_SUM_TOLERANCE = 0.02
_TINY = np.finfo(np.float64).tiny


def check_scores(scores: Any, labels: Any, what: str) -> tuple[Floats, Labels]:
    """Convert arrays or tensors to a float64 matrix and its labels, or raise ValueError."""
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


def are_probabilities(scores: Floats) -> Mask:
    """Test each row. A single column is taken for the second of two classes."""
    in_range = (scores.min(1) >= 0) & (scores.max(1) <= 1 + 1e-6)
    sums_to_one = np.abs(scores.sum(1) - 1) <= _SUM_TOLERANCE
    return np.asarray(in_range if scores.shape[1] == 1 else in_range & sums_to_one)


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def log_losses(logits: Floats, labels: Labels) -> Floats:
    """Each row's NLL. It stays finite where the true class's probability would round to 0."""
    below_top = logits - logits.max(1, keepdims=True)
    return np.asarray(np.log(np.exp(below_top).sum(1)) - below_top[np.arange(len(labels)), labels])


def bin_index(scores: Floats, bins: int) -> Labels:
    """Bins are (low, high], and the first also takes 0."""
    return np.searchsorted(np.arange(1, bins) / bins, scores, side="left").astype(np.int64)


def bin_totals(index: Labels, scores: Floats, hits: Mask, size: int) -> Floats:
    """Return each bin's number of rows, the sum of their scores, and its number of hits."""
    weights = (None, scores.ravel(), hits.ravel())
    return np.array([np.bincount(index.ravel(), w, size) for w in weights], dtype=np.float64)


def are_bin_totals(totals: Floats) -> bool:
    """Whether some rows could have given these `bin_totals`."""
    rows, scores, hits = totals
    bounded = (scores >= 0) & (scores <= rows * 1.001) & (hits <= rows)
    return are_counts(rows) and are_counts(hits) and bool(rows.sum() >= 1 and bounded.all())


def binned_ece(top: Floats) -> float:
    return float(np.abs(top[1] - top[2]).sum() / top[0].sum())


class Binned(NamedTuple):
    """The values by which each row is put in bins. Under a floor they are its block's."""

    predicted: Labels
    confidence: Floats
    probs: Floats

    @classmethod
    def of(cls, probs: Floats) -> "Binned":
        return cls(probs.argmax(1), probs.max(1), probs)


def bin_sums(
    probs: Floats, labels: Labels, bins: int, binned: Binned | None = None
) -> dict[str, Floats]:
    """The bin totals of the predicted class and of every class, and the summed NLL and Brier."""
    classes = probs.shape[1]
    truth = labels[:, None] == np.arange(classes)
    predicted, confidence, scores = binned or Binned.of(probs)
    top = bin_totals(bin_index(confidence, bins), confidence, predicted == labels, bins)
    cells = bin_index(scores, bins) + bins * np.arange(classes)
    by_class = bin_totals(cells, scores, truth, classes * bins).reshape(3, classes, bins)
    nll = -np.log(np.maximum(probs[truth], _TINY)).sum()
    losses = np.array([nll, np.square(probs - truth).sum()])
    return {"top": top, "by_class": by_class, "losses": losses}


def compute_metrics(sums: Mapping[str, Floats]) -> dict[str, float]:
    """`sums` are those of `bin_sums`, with any that blocks `lost` (see `Neighbours.count_lost`)."""
    top, by_class, (nll, brier) = sums["top"], sums["by_class"], sums["losses"]
    count, lost = int(top[0].sum()), sums.get("lost", np.zeros(2))
    accuracy, confidence = ((top[[2, 1]].sum(1) + lost) / count).tolist()
    # A block of both predictions hides their errors, but no binning makes less than the total gap.
    least = abs(confidence - accuracy) if lost.any() else 0.0
    return {
        "accuracy": accuracy,
        "ece": max(least, binned_ece(top)),
        "sce": max(least, float(np.abs(by_class[1] - by_class[2]).sum(1).mean() / count)),
        "nll": float(nll / count),
        "brier": float(brier / count),
        "confidence": confidence,
        "count": count,
    }


def _metrics(probs: Any, labels: Any, bins: int) -> dict[str, float]:
    probs, labels = check_scores(probs, labels, "probabilities")
    if not are_probabilities(probs).all():
        raise ValueError("rows must lie in [0, 1] and sum to 1; apply softmax to logits first")
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a whole number from 1 up, not {bins!r}")
    return compute_metrics(bin_sums(probs, labels, bins))


def ece(probs: Any, labels: Any, bins: int = 20) -> float:
    """The expected calibration error of the predicted class, as a fraction.

    `probs` is an array or tensor of rows x classes, and `labels` holds each row's class from 0.
    The confidences are put in `bins` bins of equal width.

    >>> from nucfl.calibration import ece
    >>> ece([[0.75, 0.25], [0.75, 0.25]], [0, 1])
    0.25
    """
    return _metrics(probs, labels, bins)["ece"]


def sce(probs: Any, labels: Any, bins: int = 20) -> float:
    """The static calibration error: the ECE of each class's probability, averaged over classes.

    It takes the same arguments as `ece`.

    >>> from nucfl.calibration import sce
    >>> sce([[0.5, 0.25, 0.25]] * 4, [0, 0, 1, 2])
    0.0
    """
    return _metrics(probs, labels, bins)["sce"]
