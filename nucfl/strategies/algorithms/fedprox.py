"""FedProx (Li et al. 2020): a pull towards the model that the site received."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, Local

if TYPE_CHECKING:
    from torch import Tensor


class FedProx(Algorithm):
    mu: float = Field(1.0, ge=0)

    def pull(self, relative_size: float) -> float:
        return self.mu

    def correction(self, local: Local) -> Callable[[Tensor, Tensor], object]:
        return lambda gradient, weights: gradient.add_(weights - local.start, alpha=self.mu)
