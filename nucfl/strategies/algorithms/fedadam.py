"""FedAdam (Reddi et al. 2021): the server takes the mean update for a gradient, and runs Adam."""

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, Round, State, Sums, Vector


class FedAdam(Algorithm):
    server_lr: float = Field(0.01, gt=0)
    beta_1: float = Field(0.9, ge=0, lt=1)
    beta_2: float = Field(0.99, ge=0, lt=1)
    tau: float = Field(0.001, gt=0)

    def second_moment(self, before: Vector | float, squares: Vector) -> Vector:
        return self.beta_2 * before + (1 - self.beta_2) * squares

    def rate(self, number: int) -> float:
        """With Flower's bias correction, which counts the first round as step 2."""
        step = number + 1
        return float(self.server_lr * (1 - self.beta_2**step) ** 0.5 / (1 - self.beta_1**step))

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        change = sums.mean("change")
        first = self.beta_1 * state.get("first", 0.0) + (1 - self.beta_1) * change
        second = self.second_moment(state.get("second", 0.0), change**2)
        step = self.rate(this.number) * first / (second**0.5 + self.tau)
        return weights - step, {"first": first, "second": second}


class FedYogi(FedAdam):
    """From the same paper: the second moment changes by addition."""

    def second_moment(self, before: Vector | float, squares: Vector) -> Vector:
        import numpy as np

        return np.asarray(before - (1 - self.beta_2) * squares * np.sign(before - squares))

    def rate(self, number: int) -> float:
        return self.server_lr
