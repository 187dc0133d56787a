"""The class mix of unlabelled rows, by expectation-maximisation (Saerens et al. 2002).

It assumes that each class looks as it did in the federation, and that only the mix differs.
"""

import numpy as np

from nucfl.calibration.metrics import Floats

_TOLERANCE = 1e-8
_MOST_STEPS = 5000


def estimate_class_mix(probs: Floats, source: Floats, prior_rows: float | None = None) -> Floats:
    """The likeliest mix, pulled toward `source` by `prior_rows` rows (by default, one a class).

    `source` is the mean of the same model's probabilities on the federation's holdout. Label
    frequencies in its place would turn any bias of the model into a false shift.
    """
    pull = probs.shape[1] if prior_rows is None else prior_rows
    ratios = probs / source
    mix = source
    for _ in range(_MOST_STEPS):
        expected_rows = mix * (ratios.T @ (1 / (ratios @ mix)))
        mix, before = (expected_rows + pull * source) / (len(probs) + pull), mix
        if np.abs(mix - before).max() < _TOLERANCE:
            break
    return mix


def mix_differs(probs: Floats, source: Floats, mix: Floats, source_rows: float) -> bool:
    """Whether `mix` explains the rows better than `source` by more than chance would, at 5%.

    This is the likelihood-ratio test, widened because `source` is itself from `source_rows` rows.
    """
    from scipy.special import chdtri

    log_ratio = np.log(probs @ (mix / source)).sum()
    return bool(2 * log_ratio / (1 + len(probs) / source_rows) > chdtri(len(source) - 1, 0.05))
