"""FedSAM (Qu et al. 2022): step with the gradient found a little way uphill."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm

if TYPE_CHECKING:
    from torch import Tensor


class FedSAM(Algorithm):
    radius: float = Field(0.1, ge=0)

    needs_two_gradients = True

    def gradient(self, backward: Callable[[], None], weights: Tensor, gradient: Tensor) -> None:
        backward()
        look_uphill(self.radius, backward, weights, gradient)


def look_uphill(
    radius: float, backward: Callable[[], None], weights: Tensor, gradient: Tensor
) -> None:
    """Replace the gradient by the one at `radius` along it."""
    here = weights.clone()
    weights.addcdiv_(gradient, gradient.norm() + 1e-7, value=radius)
    backward()
    weights.copy_(here)
