"""Losses that stand in for cross-entropy. Each takes logits and returns a batch mean.

A loss's keyword-only arguments are its config keys. PyTorch is not imported until it runs, so
that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

if TYPE_CHECKING:
    from torch import Tensor

NonNegative = Annotated[float, Field(ge=0)]


def _of_label(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(1, labels[:, None])[:, 0]


def one_hot(like: Tensor, labels: Tensor) -> Tensor:
    return like.new_zeros(like.shape).scatter_(1, labels[:, None], 1.0)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -_of_label(logits.log_softmax(1), labels).mean()


def _focal(log_truth: Tensor, gamma: float | Tensor) -> Tensor:
    # Without the floor, a gamma under 1 has an infinite slope where the model is certain.
    doubt = (-log_truth.expm1()).clamp_min(1e-12)
    return -(doubt.pow(gamma) * log_truth).mean()


def focal(logits: Tensor, labels: Tensor, *, gamma: NonNegative = 2.0) -> Tensor:
    """Lin et al. 2017."""
    return _focal(_of_label(logits.log_softmax(1), labels), gamma)


def flsd(logits: Tensor, labels: Tensor) -> Tensor:
    """Sample-dependent focal loss (Mukhoti et al. 2020): gamma is 5 on hard rows, else 3."""
    log_truth = _of_label(logits.log_softmax(1), labels)
    return _focal(log_truth, 3.0 + 2.0 * (log_truth.detach().exp() < 0.2))


def label_smoothing(
    logits: Tensor, labels: Tensor, *, alpha: Annotated[float, Field(ge=0, lt=1)] = 0.1
) -> Tensor:
    """1 - alpha on the label, and alpha shared among the other classes."""
    log_probs = logits.log_softmax(1)
    log_truth = _of_label(log_probs, labels)
    others = (log_probs.sum(1) - log_truth) / (logits.shape[1] - 1)
    return -((1 - alpha) * log_truth + alpha * others).mean()


def brier(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.softmax(1) - one_hot(logits, labels)).square().sum(1).mean()


def mmce(
    logits: Tensor, labels: Tensor, *, coefficient: NonNegative = 2.0, normalise_twice: bool = True
) -> Tensor:
    """Cross-entropy plus weighted MMCE (Kumar et al. 2018).

    The authors' code divides by each group's size twice, and the usual coefficients assume it.
    """
    confidence, predicted = logits.softmax(1).max(1)
    correct = (predicted == labels).to(logits.dtype)
    right, wrong = correct.sum(), (1 - correct).sum()
    group = correct * right + (1 - correct) * wrong
    residual = (correct - confidence) / (group.square() if normalise_twice else group)
    kernel = (-(confidence[:, None] - confidence[None]).abs() / 0.4).exp()
    distance = ((residual @ kernel @ residual).clamp_min(0) + 1e-10).sqrt()
    return cross_entropy(logits, labels) + coefficient * distance * (right * wrong > 0)


def mbls(
    logits: Tensor, labels: Tensor, *, coefficient: NonNegative = 0.1, margin: NonNegative = 10.0
) -> Tensor:
    """Margin-based label smoothing (Liu et al. 2022)."""
    gaps = logits.max(1, keepdim=True).values - logits
    return cross_entropy(logits, labels) + coefficient * (gaps - margin).relu().mean()


LOSSES: dict[str, Callable[..., Tensor]] = {
    "none": cross_entropy,
    "focal": focal,
    "flsd": flsd,
    "label-smoothing": label_smoothing,
    "brier": brier,
    "mmce": mmce,
    "mbls": mbls,
}
# Each is a mean of terms that read one row, which is what DP-SGD needs of a loss.
PER_ROW_LOSSES = (cross_entropy, focal, flsd, label_smoothing, brier, mbls)
