"""The sums that scale a private run's inputs, which the schema would otherwise carry exactly."""

import math

import numpy as np
from pydantic import NonNegativeInt, model_validator

from nucfl.calibration.noised import NoisedQuery
from nucfl.calibration.query import Predictions
from nucfl.core.request import Arrays, Shapes


class ScalingSums(NoisedQuery):
    """Asked while the schema maps each input's public bounds to -1 and 1, and a gap to 0.

    An image counts as one value for each channel: the mean over its pixels.
    """

    name = "scaling"
    wording = "the sums that scale each input"
    split = "train"
    share = "none"

    inputs: list[NonNegativeInt]  # places in an encoded row, or channels
    flags: list[NonNegativeInt]  # the places that say where each is missing, if there are any

    @model_validator(mode="after")
    def _paired(self) -> "ScalingSums":
        if len(self.flags) not in (0, len(self.inputs)):
            raise ValueError("each input has a flag, or none has")
        return self

    def cells(self, predictions: Predictions) -> Arrays:
        sums = np.zeros((3, len(self.inputs)))
        for batch in predictions.inputs():
            batch = np.nan_to_num(batch.reshape(*batch.shape[:2], -1)).clip(-1, 1)
            values = batch[:, self.inputs]
            absent = batch[:, self.flags] > 0.5 if self.flags else np.zeros(values.shape, bool)
            values = np.where(absent, 0, values)
            sums += [part.mean(2).sum(0) for part in (values, values**2, absent)]
        return {"sums": sums}

    def cell_shapes(self) -> Shapes:
        return {"sums": (3, len(self.inputs))}

    def sensitivity(self) -> float:
        return math.sqrt(2 * len(self.inputs))  # a value and its square, or else a gap
