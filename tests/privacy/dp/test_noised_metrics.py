import numpy as np
import pytest

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import ece, softmax
from nucfl.calibration.query import StoredPredictions
from nucfl.privacy.dp.query import NoisedBins, summarise_noised

QUERY = NoisedBins(bins=20, calibrator=Calibrator())


def predictions(rng, rows, temperature):
    logits = 2 * rng.standard_normal((rows, 4))
    labels = (softmax(logits).cumsum(1) < rng.random((rows, 1))).sum(1)
    return StoredPredictions(logits * temperature, labels)


def measure(rng, rows, deviation):
    sums = QUERY.compute(rows) | {"variance": deviation**2}
    sums |= {k: sums[k] + rng.normal(0, deviation, s) for k, s in QUERY.cell_shapes().items()}
    return summarise_noised(sums, "raw", 4)


def test_without_noise_the_figures_are_the_plain_ones():
    rng = np.random.default_rng(0)
    rows = predictions(rng, 2000, 2)
    found, probs = measure(rng, rows, 0), softmax(rows.logits)
    assert found["ece"] == pytest.approx(ece(probs, rows.labels))
    assert found["accuracy"] == pytest.approx((probs.argmax(1) == rows.labels).mean())
    assert found["confidence"] == pytest.approx(probs.max(1).mean())


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 500, 5000])
def test_noise_does_not_make_a_calibrated_site_look_miscalibrated(count):
    rng = np.random.default_rng(count)
    found = [measure(rng, predictions(rng, count, 1), 8) for _ in range(100)]
    assert sum(one["ece"] > one["noise_ceiling"] for one in found) <= 10
    assert sum(one["ece_interval"][0] > 0 for one in found) <= 10


def test_real_overconfidence_shows_through_the_noise():
    rng = np.random.default_rng(1)
    found = measure(rng, predictions(rng, 5000, 2), 8)
    assert found["ece_interval"][0] > found["noise_ceiling"]
