"""The loss by which a round is chosen, at each of several scales on what SGD has trained."""

from typing import ClassVar

import numpy as np
from numpy.polynomial import Polynomial

from nucfl.calibration.blocks import total_people
from nucfl.calibration.metrics import Floats, log_losses, softmax
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, Split, are_counts
from nucfl.errors import Fault, InputError

# A whole model's scale is one over its temperature. A network beside a regression is only shrunk.
SCALES = 2.0 ** np.arange(-3, 2.5, 0.5)
SHARES = np.array([0, 0.125, 0.25, 0.5, 0.75, 1])
# Exact sums at so many scales could be solved for each of a few people's logits.
_STEP = 1 / 16


class SelectionLoss(Query):
    """With `of_network`, the regression's logits stay as they are, so a share of 0 is it alone."""

    name = "selection"
    wording = "half of the holdout's summed log loss, at several scales"
    split: ClassVar[Split] = "selection"
    floored = "whole"
    is_per_round = True
    blurred = "fully"

    of_network: bool = False

    @property
    def scales(self) -> Floats:
        return SHARES if self.of_network else SCALES

    def compute(self, predictions: Predictions) -> Arrays:
        logits, labels = predictions.logits, predictions.labels
        fixed = predictions.regression_logits if self.of_network else np.zeros(1)
        if fixed is None:
            raise InputError("The plan's model has no regression.", public=Fault("bad-request"))
        scaled = [fixed + scale * (logits - fixed) for scale in self.scales]
        sums = {"loss": np.array([log_losses(each, labels).sum() for each in scaled])}
        if self._has_intercept(logits.shape[1]):
            risks = np.array([softmax(each)[:, 1] for each in scaled])
            sums |= {"slope": (risks - labels).sum(1), "curvature": (risks * (1 - risks)).sum(1)}
        if predictions.floor > 1:
            sums = {name: np.round(own / _STEP) * _STEP for name, own in sums.items()}
        return sums | {"rows": np.array(float(len(labels))), "people": total_people(predictions)}

    def shapes(self, classes: int) -> Shapes:
        curves = ("loss", "slope", "curvature") if self._has_intercept(classes) else ("loss",)
        return {"rows": (), "people": (), **dict.fromkeys(curves, self.scales.shape)}

    def is_possible(self, answer: Arrays) -> bool:
        counts = np.array([answer["people"], answer["rows"] - answer["people"] + 1])
        are_positive = all((answer[k] >= 0).all() for k in ("loss", "curvature") if k in answer)
        return are_counts(counts, least=1) and are_positive

    def count_people(self, total: Arrays) -> None:
        """Whoever chooses a round checks the people, and gives way without an alarm."""

    def losses(self, total: Arrays) -> Floats:
        """At each scale, in nats of evidence: one person's rows count as one between them."""
        losses = total["loss"]
        if "slope" in total:
            # A logistic loss's third derivative is no larger than its second, so a new intercept
            # gains at least this much. The added 1 is a standard normal prior on it.
            slope, curvature = abs(total["slope"]), total["curvature"] + 1
            losses = losses - ((slope + curvature) * np.log1p(slope / curvature) - slope)
        return np.asarray(losses * total["people"] / total["rows"])

    def calibrated_loss(self, total: Arrays) -> float:
        """The lowest of a whole model's losses, between the scales too."""
        losses, places = self.losses(total), np.log(SCALES)
        lowest = int(losses.argmin())
        if lowest in (0, len(SCALES) - 1):
            return float(losses[lowest])
        near = slice(max(0, lowest - 2), lowest + 3)
        curve = Polynomial.fit(places[near], losses[near], len(places[near]) - 1)
        return float(curve(np.linspace(places[lowest - 1], places[lowest + 1], 41)).min())

    def raw_loss(self, total: Arrays) -> float:
        """The mean loss of the model as it was trained."""
        return float(total["loss"][self.scales == 1][0] / total["rows"])

    def _has_intercept(self, classes: int) -> bool:
        return classes == 2 and not self.of_network
