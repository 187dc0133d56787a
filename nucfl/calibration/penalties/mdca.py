"""MDCA (Hebbalaguppe et al. 2022): DCA's gap for each class, averaged."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nucfl.calibration.losses import one_hot
from nucfl.calibration.penalties.method import PenaltyMethod

if TYPE_CHECKING:
    from torch import Tensor


class MDCA(PenaltyMethod):
    def __call__(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        return (log_probs.exp() - one_hot(log_probs, labels)).mean(0).abs().mean()
