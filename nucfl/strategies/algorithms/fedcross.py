"""FedCross (Hu et al. 2024): each model takes a little from one other."""

from typing import Literal

from pydantic import Field

from nucfl.strategies.algorithm import Round, Vector
from nucfl.strategies.algorithms.population import Population


class FedCross(Population):
    keep: float = Field(0.99, ge=0.5, le=1)
    partner: Literal["least-similar", "rotation"] = "least-similar"

    def mix(self, models: Vector, this: Round) -> Vector:
        import numpy as np

        count = len(models)
        if count == 1:
            return models
        if self.partner == "rotation":
            partners = (np.arange(count) + 1 + this.number % (count - 1)) % count
        else:
            directions = models / np.linalg.norm(models, axis=1, keepdims=True)
            # Cosines between near-equal models all round to 1. Distances from their mean do not.
            directions -= directions.mean(0)
            products = directions @ directions.T
            distances = products.diagonal() - 2 * products
            np.fill_diagonal(distances, -np.inf)
            partners = distances.argmax(1)
        return np.asarray(self.keep * models + (1 - self.keep) * models[partners])
