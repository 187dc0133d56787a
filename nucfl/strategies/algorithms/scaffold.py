"""SCAFFOLD, option II (Karimireddy et al. 2020), for unequal sites and momentum."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, Local, Round, State, Sums, Update, Vector

if TYPE_CHECKING:
    from torch import Tensor


class Scaffold(Algorithm):
    server_lr: float = Field(1.0, gt=0)

    extras = ("control-change",)
    additive = keeps_site_state = needs_sgd = True

    def broadcast(self, state: State, weights: Vector, this: Round) -> State:
        # The state is a sum, not a mean, so that it stays right when a site joins late.
        return {"control": state["controls"] / this.examples if state else 0 * weights}

    def fold(self, sums: Sums, update: Update) -> None:
        sums.add("controls", update.extras["control-change"], update.examples)

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        controls = state.get("controls", 0.0) + sums.totals["controls"]
        return weights - self.server_lr * sums.mean("change"), {"controls": controls}

    def correction(self, local: Local) -> Callable[[Tensor, Tensor], object]:
        offset = local.received["control"] - local.state.get("control", 0.0)
        return lambda gradient, weights: gradient.add_(offset)

    def conclude(
        self, local: Local, weights: Tensor, effective_steps: float
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        # Dividing by the plain step count, as the paper does, is unstable under momentum.
        change = (local.start - weights) / (local.lr * effective_steps) - local.received["control"]
        return {"control": change + local.state.get("control", 0.0)}, {"control-change": change}
