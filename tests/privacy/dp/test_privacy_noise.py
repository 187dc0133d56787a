import numpy as np
import pytest
import torch
from scipy import stats

from nucfl.privacy.dp.noise import UNITS, SecretStream, noise_deviation, noised


def draws(count, deviation=1.0):
    values = torch.zeros(count)
    SecretStream().add_noise(values, deviation)
    return values.double().numpy()


def test_gradient_noise_is_normal_with_the_stated_deviation():
    values = draws(1_000_001, 3.0) / 3
    assert stats.kstest(values, "norm").statistic < 0.005
    assert values.std() == pytest.approx(1, abs=0.005)
    assert 25 < (np.abs(values) > 4).sum() < 120  # 63 are expected
    for lag in (1, 2**15, 2**16):
        assert abs(np.corrcoef(values[:-lag], values[lag:])[0, 1]) < 0.007


def test_no_seed_repeats_the_noise_or_the_sampling():
    def attempt():
        torch.manual_seed(0)
        np.random.seed(0)
        return draws(50), SecretStream().sample(500, 0.5).numpy(), noised(np.zeros(50), 1.0)

    for first, second in zip(attempt(), attempt(), strict=True):
        assert not np.array_equal(first, second)


def test_the_last_bits_of_a_gradient_do_not_survive():
    values = torch.rand(1000) * 1e-3
    SecretStream().add_noise(values, 2.0)
    assert torch.equal(values * 128, (values * 128).round())


def test_rows_are_sampled_independently():
    stream = SecretStream()
    batches = [stream.sample(200, 0.1) for _ in range(3000)]
    sizes = np.array([len(batch) for batch in batches])
    assert sizes.mean() == pytest.approx(20, abs=0.5)
    assert sizes.var() == pytest.approx(18, abs=3)  # a fixed size would have none
    assert np.abs(torch.cat(batches).bincount().numpy() - 300).max() < 110
    assert stream.sample(7, 1.0).tolist() == list(range(7))


def test_statistics_leave_as_whole_units_with_the_stated_noise():
    values = noised(np.full(20_000, np.pi), 5.0)
    assert np.array_equal(values * UNITS, np.rint(values * UNITS))
    assert values.mean() == pytest.approx(np.pi, abs=0.25)
    assert values.std() == pytest.approx(5, rel=0.03)


def test_opendp_agrees_with_the_cost_of_the_noise():
    import opendp.prelude as dp

    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="f64")
    mechanism = dp.m.make_gaussian(*space, scale=noise_deviation(4, 16, 0.03) * UNITS)
    assert mechanism.map(4.0 * UNITS + 4) == pytest.approx(0.03, rel=1e-9)
