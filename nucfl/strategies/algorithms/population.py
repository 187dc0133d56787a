"""FedMR and FedCross (both Hu et al. 2024): a model for each sampled site, mixed every round."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, Round, State, Sums, Update, Vector


class Population(Algorithm):
    additive = sends_one_model = False

    def mix(self, models: Vector, this: Round) -> Vector:
        """New models from the trained ones, a row each."""
        raise NotImplementedError

    def starts(self, state: State, weights: Vector, this: Round) -> Sequence[Vector]:
        models = list(state.get("models", []))[: this.sampled]
        return models + [weights] * (this.sampled - len(models))

    def fold(self, sums: Sums, update: Update) -> None:
        sums.kept[update.slot] = update.weights

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        import numpy as np

        # A model whose site was left out stays as it was.
        sent = self.starts(state, weights, this)
        models = self.mix(np.stack([sums.kept.get(i, old) for i, old in enumerate(sent)]), this)
        # Slots follow the sites' sizes, so without a shuffle a model would never change hands.
        return models.mean(0, dtype=np.float64), {"models": this.rng.permutation(models)}


class FedMR(Population):
    """Each layer is dealt anew among the models."""

    def mix(self, models: Vector, this: Round) -> Vector:
        import numpy as np

        layers = np.split(models, np.cumsum(this.layers)[:-1], axis=1)
        return np.hstack([this.rng.permutation(layer) for layer in layers])


class FedCross(Population):
    """Each model takes a little from one other."""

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
