"""The log loss, DCA and MDCA of yes-or-no outputs, over those that are known.

A row's targets are its labels and then their weights. An unknown output has a weight of 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nucfl.calibration.objective import TaskObjective

if TYPE_CHECKING:
    from torch import Tensor

_TINY = 1e-12


def dca(risks: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The gap between the mean confidence and the accuracy of all known outputs."""
    gaps = risks.maximum(1 - risks) - ((risks > 0.5) == (labels > 0)).to(risks.dtype)
    return (weights * gaps).sum().abs() / weights.sum().clamp_min(_TINY)


def mdca(risks: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The gap between each output's mean risk and its prevalence, averaged over those present."""
    known = weights.sum(0)
    gaps = (weights * (risks - labels)).sum(0).abs() / known.clamp_min(_TINY)
    return gaps.sum() / (known > 0).sum().clamp_min(1)


@dataclass(frozen=True)
class KnownObjective(TaskObjective):
    """A row's loss is the sum over its outputs, which is its negative log likelihood."""

    link: Callable[[Tensor], Tensor]  # from the model's outputs to their log-odds
    penalty: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def __call__(self, logits: Tensor, targets: Tensor, weight: float) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

        log_odds, (labels, weights) = self.link(logits), targets.chunk(2, 1)
        loss = log_loss(log_odds, labels, weights, reduction="sum") / len(logits)
        if self.penalty is None or weight == 0:
            return loss
        return loss.add(self.penalty(log_odds.sigmoid(), labels, weights), alpha=weight)
