"""Global DCA's control rule: from the federation's confidence gap to the penalty's sign and size."""

import math
import os

import numpy as np

from nucfl.calibration.metrics import Floats

GAIN, DAMPING, LIMIT, FLOOR, LEAK = map(float, os.environ.get("STEER", "10,10,3,1,0").split(","))


def gap_sums(probs: Floats, labels: np.ndarray) -> Floats:
    """Rows, and the sum of confidence minus correctness, and of its square."""
    gaps = probs.max(1) - (probs.argmax(1) == labels)
    return np.array([len(gaps), gaps.sum(), np.square(gaps).sum()])


def steer(integral: float, sums: Floats) -> tuple[float, float]:
    """One round of the rule: the new integral, and the pressure to broadcast."""
    rows, total, squares = sums
    gap = total / rows
    noise = math.sqrt(max(squares / rows - gap**2, 0) / rows)
    gap = math.copysign(max(abs(gap) - LEAK * noise, 0), gap)
    integral = float(np.clip(integral + GAIN * gap, 0, LIMIT))
    return integral, float(np.clip(integral + DAMPING * gap, -FLOOR, LIMIT))
