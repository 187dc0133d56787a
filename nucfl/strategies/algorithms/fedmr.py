"""FedMR (Hu et al. 2024): each layer is dealt anew among the models."""

from nucfl.strategies.algorithm import Round, Vector
from nucfl.strategies.algorithms.population import Population


class FedMR(Population):
    def mix(self, models: Vector, this: Round) -> Vector:
        import numpy as np

        layers = np.split(models, np.cumsum(this.layers)[:-1], axis=1)
        return np.hstack([this.rng.permutation(layer) for layer in layers])
