"""FedSAM (Qu et al. 2022): step with the gradient found a little way uphill."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.algorithms.feddyn import FedDyn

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


class FedSpeed(FedDyn):
    """FedDyn's correction on a blend of FedSAM's two gradients (Sun et al. 2023)."""

    radius: float = Field(0.1, ge=0)
    blend: float = Field(1.0, ge=0, le=1)

    needs_two_gradients = True

    def pull(self, relative_size: float) -> float:
        return self.alpha

    def gradient(self, backward: Callable[[], None], weights: Tensor, gradient: Tensor) -> None:
        backward()
        first = gradient.clone()
        look_uphill(self.radius, backward, weights, gradient)
        gradient.lerp_(first, 1 - self.blend)
