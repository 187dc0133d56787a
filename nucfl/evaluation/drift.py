"""Whether a model's outputs on new rows differ from those on held-out rows. It needs no labels.

Each class's probability gets a two-sample Kolmogorov-Smirnov test, with Bonferroni's correction
over the classes (Rabanser et al. 2019). The level holds for one look at one sample.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, UnansweredError, are_counts

# Lower edges of the cells, in even steps of log-odds. Stored histograms depend on them.
EDGES = np.concatenate([[0.0], 1 / (1 + np.exp(-np.linspace(-16, 16, 161)))])
# With many rows a harmless difference is significant, so an alarm also needs this distance.
LEAST_DISTANCE = 0.1


@dataclass(frozen=True)
class Drift:
    distance: float  # the largest gap between the two samples' cumulative shares, in any class
    column: int  # the class that has it
    limit: float  # the distance from which these numbers of rows raise an alarm

    @property
    def alarm(self) -> bool:
        return self.distance >= self.limit


def output_histograms(probs: Floats) -> Floats:
    """Count the rows by each class's probability, as classes x cells."""
    cells = np.searchsorted(EDGES, probs.T, side="right") - 1
    return np.array([np.bincount(row, minlength=len(EDGES)) for row in cells], dtype=np.float64)


def pack_histograms(counts: Floats) -> list[dict[int, int]]:
    """Keep only the cells that hold rows, since most hold none."""
    return [{int(cell): int(row[cell]) for cell in np.flatnonzero(row)} for row in counts]


def unpack_histograms(packed: list[dict[int, int]]) -> Floats:
    return np.array([[row.get(cell, 0) for cell in range(len(EDGES))] for row in packed], float)


def measure_drift(held_out: Floats, new: Floats, level: float) -> Drift:
    """Compare two `output_histograms`. Rows from one population alarm with chance under `level`."""
    old_rows, new_rows = held_out[0].sum(), new[0].sum()
    distances = np.abs(held_out.cumsum(1) / old_rows - new.cumsum(1) / new_rows).max(1)
    tests = 1 if len(new) == 2 else len(new)  # one of two probabilities fixes the other
    effective_rows = old_rows * new_rows / (old_rows + new_rows)
    significant = math.sqrt(math.log(2 * tests / level) / (2 * effective_rows))
    column = int(distances[:tests].argmax())
    return Drift(float(distances[column]), column, max(significant, LEAST_DISTANCE))


def first_of_each_group(predictions: Predictions) -> Labels:
    """The places of independent rows. The rows of a split are already in a random order."""
    if predictions.groups is None:
        return np.arange(len(predictions.labels))
    return np.unique(predictions.groups, return_index=True)[1]


class HoldoutOutputs(Query):
    """The outputs on held-out rows, for `nucfl monitor` and `nucfl adapt`. It reads no labels."""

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
