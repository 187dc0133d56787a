"""FedAvgM (Hsu et al. 2019): the server steps with momentum."""

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, Round, State, Sums, Vector


class FedAvgM(Algorithm):
    server_lr: float = Field(1.0, gt=0)
    server_momentum: float = Field(0.9, ge=0, lt=1)

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        velocity = self.server_momentum * state.get("velocity", 0.0) + sums.mean("change")
        return weights - self.server_lr * velocity, {"velocity": velocity}
