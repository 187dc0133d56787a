"""FedYogi (Reddi et al. 2021): FedAdam with a second moment that changes by addition."""

from nucfl.strategies.algorithm import Vector
from nucfl.strategies.algorithms.fedadam import FedAdam


class FedYogi(FedAdam):
    def second_moment(self, before: Vector | float, squares: Vector) -> Vector:
        import numpy as np

        return np.asarray(before - (1 - self.beta_2) * squares * np.sign(before - squares))

    def rate(self, number: int) -> float:
        return self.server_lr
