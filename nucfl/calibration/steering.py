"""Global DCA's control rule: from the federation's confidence gap to the penalty's pressure."""

import numpy as np

from nucfl.calibration.metrics import Floats, Labels

# A gap of 2.5 points gives a pressure of 1 at once, and 0.25 more for each round that it lasts.
PROPORTIONAL, INTEGRAL = 40.0, 10.0
LOWEST, HIGHEST = -2.0, 3.0


def gap_sums(probs: Floats, labels: Labels) -> Floats:
    """Rows, and the sum of confidence minus correctness."""
    return np.array([len(labels), (probs.max(1) - (probs.argmax(1) == labels)).sum()])


def steer(memory: float, sums: Floats) -> tuple[float, float]:
    """One round of the rule: what to remember, and the pressure to broadcast."""
    gap = sums[1] / sums[0]
    # Every model starts far underconfident. Remembering those rounds would make it overshoot later.
    if memory + PROPORTIONAL * gap > LOWEST:
        memory = float(np.clip(memory + INTEGRAL * gap, LOWEST, HIGHEST))
    return memory, float(np.clip(memory + PROPORTIONAL * gap, LOWEST, HIGHEST))
