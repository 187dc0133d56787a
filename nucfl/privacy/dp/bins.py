"""Accuracy and ECE on the test rows of a private run, and how much of them is noise."""

import math
from typing import Any

import numpy as np
from pydantic import Field

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, bin_index, softmax
from nucfl.calibration.query import Predictions
from nucfl.core import Arrays, Shapes, add_prefix
from nucfl.privacy.dp.query import NoisedQuery

STAGES = ("raw", "calibrated")
_DRAWS = 2000


class NoisedBins(NoisedQuery):
    """At each stage a row counts as right or wrong in one bin. It adds its place within that bin,
    and its correctness and confidence to two totals; all three are centred, to lie in ±1/2."""

    name = "noised-bins"
    wording = "summed bins of the test rows"
    split = "test"

    bins: int = Field(ge=1, le=1000)
    calibrator: Calibrator

    def cells(self, predictions: Predictions) -> Arrays:
        logits = predictions.logits
        cells: Arrays = {}
        for stage, probs in zip(STAGES, (softmax(logits), self.calibrator(logits)), strict=True):
            cells |= add_prefix(stage, self._bin(probs, predictions.labels))
        return cells

    def _bin(self, probs: Floats, labels: Labels) -> Arrays:
        probs = np.nan_to_num(probs).clip(0, 1)  # the calibrator is the server's, and may be wild
        confidence, correct = probs.max(1), probs.argmax(1) == labels
        index = bin_index(confidence, self.bins)
        weights = np.array([correct, ~correct, confidence * self.bins - index - 0.5])
        return {
            "bins": np.array([np.bincount(index, own, self.bins) for own in weights]),
            "totals": np.array([(correct - 0.5).sum(), (confidence - 0.5).sum()]),
        }

    def cell_shapes(self) -> Shapes:
        shapes = {"bins": (3, self.bins), "totals": (2,)}
        return {f"{stage}/{name}": shape for stage in STAGES for name, shape in shapes.items()}

    def sensitivity(self) -> float:
        return math.sqrt(len(STAGES) * (1 + 3 / 4))


def summarise_noised(sums: Arrays, stage: str, classes: int) -> dict[str, Any]:
    """The ECE's interval, floor and ceiling allow for both the privacy noise and the few rows."""
    count, deviation = int(sums["rows"]), math.sqrt(sums["variance"])
    right, wrong, offsets = sums[f"{stage}/bins"]
    size = len(right)
    centres = (np.arange(size) + 0.5) / size
    possible = np.arange(1, size + 1) / size >= 1 / classes  # other bins hold only noise
    gaps = centres * wrong - (1 - centres) * right + offsets / size
    ece = min(1.0, float(np.abs(gaps[possible]).sum() / count))

    rows = np.rint(np.maximum(right + wrong, 0) * possible)
    spread = deviation * np.sqrt(centres**2 + (1 - centres) ** 2 + size**-2.0) * possible
    rng = np.random.default_rng(0)
    noise = rng.normal(0, spread, (_DRAWS, size))

    def errors(chance: Floats) -> Floats:
        sampling = rng.binomial(rows.astype(np.int64), chance, (_DRAWS, size)) - rows * chance
        return np.asarray(np.minimum(1, np.abs(noise + sampling).sum(1) / count))

    floors = errors(centres)
    margin = float(
        np.quantile(errors((right.clip(0) + 1) / (right.clip(0) + wrong.clip(0) + 2)), 0.95)
    )
    accuracy, confidence = np.clip(0.5 + sums[f"{stage}/totals"] / count, 0, 1).tolist()

    shown = np.where(rows > 3 * math.sqrt(2) * deviation, rows, 0)  # any other may be empty
    summed = shown * centres + offsets.clip(-shown / 2, shown / 2) / size
    return {
        "accuracy": accuracy,
        "ece": ece,
        "confidence": confidence,
        "count": count,
        "ece_interval": [max(0.0, ece - margin), min(1.0, ece + margin)],
        "noise_floor": float(floors.mean()),
        "noise_ceiling": float(np.quantile(floors, 0.95)),
        "privacy_noise": deviation / count,  # the deviation of the accuracy and the confidence
        "bins": {
            "count": shown.tolist(),
            "confidence": summed.tolist(),
            "correct": np.rint(right.clip(0, shown)).tolist(),
        },
    }
