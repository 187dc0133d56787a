"""What FedMR and FedCross share: one model for each sampled site, mixed after every round."""

from collections.abc import Sequence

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
