"""How far held-out rows may move a model: as far as their evidence goes, and no further."""

import numpy as np

from nucfl.calibration.metrics import softmax
from nucfl.core import Arrays

# A mixture of normal priors around no change. Its peak holds back a fit that is within its own
# noise, and its heavy tails let a clear one through whole.
_SPREADS = np.array([0, 0.1, 0.3, 1, 3, 10])
_WEIGHTS = np.array([0.5, 0.2, 0.15, 0.1, 0.04, 0.01])
# A false alarm replaces a good fit by one that is over three standard errors off.
_FALSE_ALARMS = 0.001


def posterior_mean(estimate: float, precision: float) -> float:
    """Of a change in log-odds, or in the log of their slope. `precision` is 1 / variance."""
    widening = 1 + precision * _SPREADS**2
    evidence = np.log(_WEIGHTS) - (np.log(widening) + precision * estimate**2 / widening) / 2
    return float(estimate * softmax(evidence) @ (1 - 1 / widening))


def is_beyond_chance(gain: float, parameters: int, sums: Arrays) -> bool:
    """The likelihood-ratio test of a fit that lowers the summed log loss by `gain`.

    One person's rows may all err together, so they count as one.
    """
    from scipy.special import chdtri

    return bool(2 * gain * sums["people"] / sums["rows"] > chdtri(parameters, _FALSE_ALARMS))
