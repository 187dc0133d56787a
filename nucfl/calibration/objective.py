"""What a site minimises: base loss + weight x penalty."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Objective:
    base: Loss | None = None  # None is cross-entropy
    penalty: Loss | None = None
    shift: Tensor | None = None  # added to the base loss's logits; the penalty sees raw ones

    def __call__(self, logits: Tensor, labels: Tensor, weight: float) -> Tensor:
        log_probs = None
        if self.base is None and self.shift is None:
            log_probs = logits.log_softmax(1)
            loss = F.nll_loss(log_probs, labels)
        else:
            shifted = logits if self.shift is None else logits + self.shift
            loss = (self.base or F.cross_entropy)(shifted, labels)
        if self.penalty is None or weight == 0:
            return loss
        log_probs = logits.log_softmax(1) if log_probs is None else log_probs
        return torch.add(loss, self.penalty(log_probs, labels), alpha=weight)
