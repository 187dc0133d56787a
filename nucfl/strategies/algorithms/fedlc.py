"""FedLC (Zhang et al. 2022): a class that is rare at a site must win there by a wider margin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm

if TYPE_CHECKING:
    from torch import Tensor


class FedLC(Algorithm):
    tau: float = Field(1.0, ge=0)

    needs_class_counts = True

    def logit_shift(self, class_counts: Tensor) -> Tensor:
        return -self.tau * class_counts.clamp_min(1e-8).pow(-0.25)
