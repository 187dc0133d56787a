"""FedSpeed (Sun et al. 2023): FedDyn's correction on a blend of FedSAM's two gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Local
from nucfl.strategies.algorithms.feddyn import FedDyn
from nucfl.strategies.algorithms.fedsam import look_uphill

if TYPE_CHECKING:
    from torch import Tensor


class FedSpeed(FedDyn):
    radius: float = Field(0.1, ge=0)
    blend: float = Field(1.0, ge=0, le=1)

    needs_two_gradients = True

    def strength(self, local: Local) -> float:
        return self.alpha

    def gradient(self, backward: Callable[[], None], weights: Tensor, gradient: Tensor) -> None:
        backward()
        first = gradient.clone()
        look_uphill(self.radius, backward, weights, gradient)
        gradient.lerp_(first, 1 - self.blend)
