"""How much of an ECE is noise. Everything here needs only the summed bins."""

from typing import Any

import numpy as np

from nucfl.calibration.metrics import Floats, binned_ece

_DRAWS = 2000


def ece_uncertainty(top: Floats) -> dict[str, Any]:
    """A 95% bootstrap interval, and the mean and 95th percentile of a perfect model's ECE."""
    rng = np.random.default_rng(0)
    rows, summed, correct = top[:, top[0] > 0]
    count = int(rows.sum())
    confidence = np.clip(summed / rows, 0, 1)

    perfect = rng.binomial(rows.astype(np.int64), confidence, (_DRAWS, len(rows)))
    floors = np.abs(perfect - summed).sum(1) / count

    cells = rng.multinomial(count, np.concatenate([correct, rows - correct]) / count, _DRAWS)
    right, wrong = np.split(cells, 2, axis=1)
    resampled = np.abs(right - (right + wrong) * confidence).sum(1) / count
    # Noise only adds to a small ECE, so the resamples' own quantiles would lie above the truth, and
    # often above the estimate. Their distance from the estimate is what carries over, and on the
    # low side the whole of a perfect model's ECE may be noise too.
    estimate = binned_ece(top)
    margin = float(np.quantile(np.abs(resampled - estimate), 0.95))
    ceiling = float(np.quantile(floors, 0.95))
    low = max(0.0, estimate - max(margin, ceiling))
    return {
        "ece_interval": [low, min(1.0, estimate + margin)],
        "noise_floor": float(floors.mean()),
        "noise_ceiling": ceiling,
        "bins": dict(zip(("count", "confidence", "correct"), top.tolist(), strict=True)),
    }
