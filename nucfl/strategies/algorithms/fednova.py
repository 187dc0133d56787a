"""FedNova (Wang et al. 2020): updates are normalised by the work behind them."""

from nucfl.strategies.algorithm import Algorithm, Round, State, Sums, Update, Vector


class FedNova(Algorithm):
    additive = needs_sgd = True

    def fold(self, sums: Sums, update: Update) -> None:
        sums.add("direction", update.change, update.examples / update.effective_steps)
        sums.add("steps", update.effective_steps, update.examples)

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        direction = sums.totals["direction"] / sums.weights["change"]
        return weights - sums.mean("steps") * direction, state
