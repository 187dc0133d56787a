"""DCA (Liang et al. 2020): the gap between a batch's mean confidence and its accuracy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nucfl.calibration.penalties.method import PenaltyMethod

if TYPE_CHECKING:
    from torch import Tensor


class DCA(PenaltyMethod):
    def __call__(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        from torch.nn.functional import nll_loss

        predicted = log_probs.argmax(1)
        accuracy = (predicted == labels).mean(dtype=log_probs.dtype)
        # nll_loss selects, averages and negates in one operation, which is faster than three.
        return (accuracy + nll_loss(log_probs.exp(), predicted)).abs()
