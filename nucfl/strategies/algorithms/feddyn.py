"""FedDyn (Acar et al. 2021): each site's objective is tilted by the drift it has caused."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, Local, Round, State, Sums, Update, Vector

if TYPE_CHECKING:
    from torch import Tensor


class FedDyn(Algorithm):
    alpha: float = Field(0.1, gt=0)

    additive = keeps_site_state = needs_sizes = True

    def fold(self, sums: Sums, update: Update) -> None:
        # Unweighted: a site's size enters through its own alpha.
        sums.add("unweighted", update.change)

    def finish(
        self, state: State, weights: Vector, sums: Sums, this: Round
    ) -> tuple[Vector, State]:
        drifts = state.get("drifts", 0.0) - sums.totals["unweighted"]
        return weights - sums.mean("unweighted") + drifts / this.sites, {"drifts": drifts}

    def pull(self, relative_size: float) -> float:
        return self.alpha / relative_size

    def correction(self, local: Local) -> Callable[[Tensor, Tensor], object]:
        anchor, pull = local.start - local.state.get("drift", 0.0), self.pull(local.relative_size)
        return lambda gradient, weights: gradient.add_(weights - anchor, alpha=pull)

    def conclude(
        self, local: Local, weights: Tensor, effective_steps: float
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return {"drift": weights - local.start + local.state.get("drift", 0.0)}, {}
