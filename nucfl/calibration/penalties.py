"""The terms that NUCFL weights. PyTorch is not imported until one runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from nucfl.calibration.losses import one_hot
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, are_counts

if TYPE_CHECKING:
    from torch import Tensor


class PenaltyMethod:
    # Sites answer these with each update, about the model that they were sent.
    queries: ClassVar[tuple[type[Query], ...]] = ()
    # Differential privacy allows it only if it is a mean of terms that each read one row.
    per_row: ClassVar[bool] = False

    def __call__(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def factor(self, state: Mapping[str, float]) -> float | None:
        """What the server multiplies the penalty by in the next round, if it steers it."""
        return None

    def update(self, state: Mapping[str, float], sums: Arrays) -> dict[str, float]:
        """The state after the summed answer to one of `queries`. It is checkpointed."""
        return dict(state)


class DCA(PenaltyMethod):
    """The gap between a batch's mean confidence and its accuracy (Liang et al. 2020)."""

    def __call__(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        from torch.nn.functional import nll_loss

        predicted = log_probs.argmax(1)
        accuracy = (predicted == labels).mean(dtype=log_probs.dtype)
        # nll_loss selects, averages and negates in one operation, which is faster than three.
        return (accuracy + nll_loss(log_probs.exp(), predicted)).abs()


class MDCA(PenaltyMethod):
    """DCA's gap for each class, averaged (Hebbalaguppe et al. 2022)."""

    def __call__(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        return (log_probs.exp() - one_hot(log_probs, labels)).mean(0).abs().mean()


# A PI controller. A gap of 2.5 points gives a factor of 1 at once, and 0.25 more for each round.
PROPORTIONAL, INTEGRAL = 40.0, 10.0
LOWEST, HIGHEST = -2.0, 3.0


class ConfidenceGap(Query):
    name = "gap"
    wording = "the holdout's confidence gap"
    floored = "whole"
    is_per_round = True
    blurred = "fully"

    def compute(self, predictions: Predictions) -> Arrays:
        import numpy as np

        from nucfl.calibration.metrics import softmax

        probs, labels = softmax(predictions.logits), predictions.labels
        gaps = probs.max(1) - (probs.argmax(1) == labels)
        return {"rows": np.array(float(len(gaps))), "gap": np.array(gaps.sum())}

    def shapes(self, classes: int) -> Shapes:
        return {"rows": (), "gap": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1) and bool(abs(answer["gap"]) <= answer["rows"])


class GlobalDCA(PenaltyMethod):
    """A penalty on mean confidence, whose sign and size follow the federation's gap."""

    queries = (ConfidenceGap,)
    per_row = True

    def __call__(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        return log_probs.max(1).values.exp().mean()

    def factor(self, state: Mapping[str, float]) -> float:
        return state.get("factor", 0.0)

    def update(self, state: Mapping[str, float], sums: Arrays) -> dict[str, float]:
        gap, integral = float(sums["gap"] / sums["rows"]), state.get("integral", 0.0)
        # Every model starts far underconfident. Integrating those rounds would make it overshoot.
        if integral + PROPORTIONAL * gap > LOWEST:
            integral = _clip(integral + INTEGRAL * gap)
        return {"integral": integral, "factor": _clip(integral + PROPORTIONAL * gap)}


def _clip(value: float) -> float:
    return min(max(value, LOWEST), HIGHEST)


PENALTIES: dict[str, PenaltyMethod] = {"dca": DCA(), "mdca": MDCA(), "global-dca": GlobalDCA()}
