"""What the model's outputs look like on held-out rows, for `nucfl monitor` and `nucfl adapt`."""

from typing import Any

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Labels
from nucfl.calibration.query import Predictions, Query
from nucfl.core.request import Arrays, Federation, Shapes, UnansweredError, are_counts
from nucfl.evaluation.drift import EDGES, output_histograms, pack_histograms


def first_of_each_group(predictions: Predictions) -> Labels:
    """The places of independent rows. A split leaves its parts in a seeded, random order."""
    if predictions.groups is None:
        return np.arange(len(predictions.labels))
    return np.unique(predictions.groups, return_index=True)[1]


class HoldoutOutputs(Query):
    """It reads no labels."""

    name = "outputs"
    wording = "histograms of the model's outputs on the holdout"

    calibrator: Calibrator

    def compute(self, predictions: Predictions) -> Arrays:
        probs = self.calibrator(predictions.logits[first_of_each_group(predictions)])
        return {"counts": output_histograms(probs), "mass": probs.sum(0)}

    def shapes(self, classes: int) -> Shapes:
        return {"counts": (classes, len(EDGES)), "mass": (classes,)}

    def is_possible(self, answer: Arrays) -> bool:
        rows, mass = answer["counts"].sum(1), answer["mass"]
        agree = (rows == rows[0]).all() and abs(mass.sum() - rows[0]) <= 0.001 * rows[0]
        return are_counts(answer["counts"]) and bool(rows[0] >= 1 and agree and mass.min() >= 0)


def describe_outputs(federation: Federation, calibrator: Calibrator) -> dict[str, Any]:
    """The model card's `class_mix` and `held_out`, or nothing where no site sends their sums."""
    try:
        sums = federation.sum(HoldoutOutputs(calibrator=calibrator)).sums
    except UnansweredError:
        return {}  # the commands that need them say so
    mass = sums["mass"] + 1  # so that no class's share is 0
    return {
        "class_mix": (mass / mass.sum()).tolist(),
        "class_mix_rows": int(sums["counts"][0].sum()),
        "held_out": pack_histograms(sums["counts"]),
    }
