"""What a model's probabilities are turned into: accept or refer, a prediction set, a risk flag."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from nucfl.calibration.metrics import Floats


class Rule(BaseModel):
    """Without a threshold, it takes the cautious side: refer, list every class, flag."""

    accept_threshold: float | None = None
    set_threshold: float | None = None
    class_thresholds: list[float] | None = None  # in place of set_threshold, one for each class
    positive: int | None = None  # the place of the class that evaluation.positive names
    risk_threshold: float | None = None

    @property
    def has_sets(self) -> bool:
        return self.set_threshold is not None or self.class_thresholds is not None

    def accepts(self, probs: Floats) -> NDArray[np.bool_]:
        least = np.inf if self.accept_threshold is None else self.accept_threshold
        return np.asarray(probs.max(1) >= least)

    def members(self, probs: Floats) -> NDArray[np.bool_]:
        """Rows x classes: whether the class is in the row's prediction set."""
        return probs >= np.asarray(self.class_thresholds or self.set_threshold or 0.0)

    def flags(self, probs: Floats) -> NDArray[np.bool_]:
        """Whether each row's risk is high enough to act on. It needs `positive`."""
        return probs[:, self.positive] >= (self.risk_threshold or 0.0)
