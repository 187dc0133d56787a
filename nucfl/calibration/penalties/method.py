"""What every penalty is: a term that NUCFL weights, which the server may steer between rounds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from nucfl.calibration.query import Query
from nucfl.core import Arrays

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
