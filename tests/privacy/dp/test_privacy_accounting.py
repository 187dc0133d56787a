import subprocess
import sys

import dp_accounting as google
import pytest

from nucfl.privacy.dp.accounting import Schedule, affordable_rho, default_delta, noise_multiplier


def training_event(schedule, multiplier, rho):
    step = google.PoissonSampledDpEvent(schedule.rate, google.GaussianDpEvent(multiplier))
    sums = google.GaussianDpEvent((2 * rho) ** -0.5)
    return google.ComposedDpEvent([google.SelfComposedDpEvent(step, schedule.steps), sums])


@pytest.mark.parametrize(
    ("rows", "batch", "rounds", "epsilon"),
    [(5400, 256, 20, 1), (1800, 64, 30, 3), (40, 64, 10, 0.1), (100_000, 64, 2, 8)],
)
def test_a_second_accountant_agrees(rows, batch, rounds, epsilon):
    schedule, delta = Schedule.of(rows, batch, 1, rounds), default_delta(rows)
    rho = 0.05 * affordable_rho(epsilon, delta)
    event = training_event(schedule, noise_multiplier(schedule, epsilon, delta, rho), rho)
    by_renyi = google.rdp.RdpAccountant().compose(event).get_epsilon(delta)
    assert by_renyi == pytest.approx(epsilon, rel=0.03)
    # The privacy loss distribution is nearly exact, so it must not exceed what is claimed.
    exact = google.pld.PLDAccountant(value_discretization_interval=epsilon / 2000)
    assert 0.75 * epsilon < exact.compose(event).get_epsilon(delta) <= epsilon


@pytest.mark.parametrize(("epsilon", "ratio"), [(1, 4.05), (3, 1.49)])
def test_the_noise_of_one_statistic(epsilon, ratio):
    rho = affordable_rho(epsilon, 1e-5)
    assert (2 * rho) ** -0.5 == pytest.approx(ratio, abs=0.01)
    accountant = google.rdp.RdpAccountant().compose(google.ZCDpEvent(rho))
    assert accountant.get_epsilon(1e-5) == pytest.approx(epsilon, rel=0.01)


def test_a_batch_larger_than_the_site_takes_every_row():
    assert Schedule.of(40, 64, epochs=5, rounds=3) == Schedule(1.0, 40, 1, 15)


@pytest.mark.slow
def test_loading_opacus_leaves_the_users_logging_alone():
    script = "import logging, nucfl.privacy.dp.gradient; assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", script], check=True)
