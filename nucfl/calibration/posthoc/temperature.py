"""Temperature scaling as a post-hoc method. Its maths is in calibration/temperature.py."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.method import Fit, PosthocMethod
from nucfl.calibration.query import Predictions, Query
from nucfl.calibration.temperature import (
    LOG_GRID,
    bound_warning,
    grid_slopes,
    shrink_temperature,
    temperature_from_slopes,
)
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes, are_counts


class Slopes(Query):
    name = "slopes"
    wording = "the holdout's summed loss slopes by temperature"

    after: Calibrator | None = None  # a method that the temperature follows

    def compute(self, predictions: Predictions) -> Arrays:
        logits, labels = predictions.logits, predictions.labels
        if self.after:
            logits = np.log(self.after(logits).clip(np.finfo(np.float64).tiny))
        return {"slopes": grid_slopes(logits, labels), "rows": np.array(float(len(labels)))}

    def shapes(self, classes: int) -> Shapes:
        return {"slopes": LOG_GRID.shape, "rows": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1)


class Temperature(PosthocMethod):
    title = "temperature scaling"
    queries = (Slopes,)

    def fit(self, federation: Federation, config: Config, after: Calibrator | None = None) -> Fit:
        total = federation.sum(Slopes(after=after))
        slopes, rows = total.sums["slopes"], int(total.sums["rows"])
        temperature = temperature_from_slopes(slopes)
        if config.posthoc.shrink:
            temperature = shrink_temperature(temperature, slopes, rows)
        if warning := bound_warning(temperature):
            federation.note(warning)
        return Fit({"temperature": np.array([temperature])}, rows, total.sites)

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        return {"temperature": (1,)}

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        return (logits / values["temperature"]).softmax(1)
