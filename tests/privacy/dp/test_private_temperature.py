import numpy as np
import pytest

from nucfl.calibration.metrics import softmax
from nucfl.privacy.dp.query import gaps, temperature_from_gaps


def mean_gaps(temperature, rows=20_000):
    rng = np.random.default_rng(0)
    logits = 2.5 * rng.standard_normal((rows, 10))
    labels = (softmax(logits).cumsum(1) < rng.random((rows, 1))).sum(1)
    return gaps(logits * temperature, labels) / rows


@pytest.mark.parametrize("truth", [0.5, 1, 2, 5])
def test_without_noise_the_true_temperature_is_found(truth):
    assert temperature_from_gaps(mean_gaps(truth)) == pytest.approx(truth, rel=0.03)


def test_ten_sites_noise_on_5000_rows_moves_it_little():
    exact, noise, rng = mean_gaps(2), 4 * 4.05 * 10**0.5 / 5000, np.random.default_rng(1)
    fits = [temperature_from_gaps(exact + rng.normal(0, noise, 16), noise) for _ in range(200)]
    low, high = np.quantile(fits, [0.05, 0.95])
    assert 1.9 < low < high < 2.1


def test_gaps_that_are_all_noise_leave_the_model_nearly_alone():
    rng = np.random.default_rng(2)
    fits = [temperature_from_gaps(rng.normal(0, 0.15, 16), 0.15) for _ in range(200)]
    assert 0.9 < min(fits) < max(fits) < 1.15


def test_a_gap_that_never_crosses_stops_at_an_end():
    assert temperature_from_gaps(np.full(16, 0.1)) == pytest.approx(8)
    assert temperature_from_gaps(np.full(16, -0.1)) == pytest.approx(0.25)


@pytest.mark.parametrize("noise", [0, 0.002, 0.02])
def test_rows_with_no_error_do_not_send_it_to_the_end(noise):
    rng = np.random.default_rng(3)
    margins = rng.uniform(3, 8, 1100)
    exact = gaps(np.column_stack([0 * margins, margins]), np.ones(1100, int)) / 1100
    fits = [
        temperature_from_gaps(exact + rng.normal(0, noise, 16), noise, rows=1100) for _ in range(50)
    ]
    assert np.quantile(fits, 0.1) > 0.45  # where the rows would hold half an error
