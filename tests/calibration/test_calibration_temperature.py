import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from nucfl.calibration import fit_temperature
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.logistic import Logistic
from nucfl.calibration.posthoc.temperature import (
    HIGHEST,
    LOWEST,
    Temperature,
    grid_slopes,
    pooled_temperature,
    shrink_temperature,
    temperature_from_slopes,
)
from nucfl.calibration.query import Pool
from nucfl.config.sections import Config


def federated(logits, labels, parts):
    return temperature_from_slopes(sum(grid_slopes(logits[rows], labels[rows]) for rows in parts))


def test_fit_minimises_the_nll_and_finds_the_true_temperature(outputs):
    logits, labels = outputs(0, rows=20_000, temperature=2.5)
    best = minimize_scalar(
        lambda t: -log_softmax(logits / t, 1)[np.arange(len(labels)), labels].mean(),
        bounds=(0.1, 20),
        options={"xatol": 1e-8},
    )
    assert fit_temperature(logits, labels) == pytest.approx(best.x, abs=1e-5)
    assert best.x == pytest.approx(2.5, rel=0.03)


@pytest.mark.parametrize("cut", range(5))
def test_closed_form_however_the_rows_are_split(cut):
    logits, labels = np.tile([4.0, 0.0], (4, 1)), np.array([0, 0, 0, 1])
    assert federated(logits, labels, np.split(np.arange(4), [cut])) == pytest.approx(
        4 / math.log(3)
    )


@pytest.mark.parametrize("seed", range(30))
def test_summed_slopes_equal_the_pooled_fit_under_any_split(outputs, split, seed):
    rng = np.random.default_rng(seed)
    rows, classes = int(rng.integers(5, 300)), int(rng.integers(2, 30))
    logits, labels = outputs(seed, rows, classes, temperature=np.exp(rng.uniform(-3, 4.5)))
    pooled = pooled_temperature(logits, labels)
    assert federated(logits, labels, split(seed, rows)) == pytest.approx(pooled, abs=1e-4)


def test_doubling_the_logits_doubles_the_temperature(outputs):
    logits, labels = outputs(1)
    doubled = fit_temperature(torch.tensor(2 * logits + 1000), torch.tensor(labels))
    assert doubled == pytest.approx(2 * fit_temperature(logits, labels))


@pytest.mark.parametrize("temperature", [LOWEST, 1.7, HIGHEST])
def test_no_prediction_changes(outputs, temperature):
    logits, _ = outputs(2)
    probs = Calibrator(method="temperature", values={"temperature": [temperature]})(logits)
    assert (probs.argmax(1) == logits.argmax(1)).all()
    assert np.allclose(probs, np.exp(log_softmax(logits / temperature, 1)))


@pytest.mark.parametrize("gap", [1.0, 30.0, 1e4])
def test_only_errors_stop_at_the_bound_with_a_warning(gap):
    logits, labels = np.tile([gap, 0.0], (6, 1)), np.full(6, 1)
    with pytest.warns(RuntimeWarning, match="bound"):
        assert fit_temperature(logits, labels) == HIGHEST
    assert federated(logits, labels, [slice(2), slice(2, 6)]) == HIGHEST


@pytest.mark.parametrize("gap", [1.0, 30.0, 1e4])
def test_a_few_rows_with_no_error_barely_sharpen_the_model(gap):
    logits, labels = np.tile([gap, 0.0], (6, 1)), np.full(6, 0)
    assert federated(logits, labels, [slice(2), slice(2, 6)]) == LOWEST
    with pytest.warns(RuntimeWarning, match="almost no errors"):
        assert 0.9 < fit_temperature(logits, labels) <= 1


@pytest.mark.parametrize("shrink", [True, False])
@pytest.mark.parametrize("rows", [100, 1100, 5000])
def test_many_rows_with_no_error_leave_room_for_about_one(rows, shrink):
    margins, notes = np.random.default_rng(0).uniform(1, 6, rows), []
    pool = Pool.of(np.column_stack([0 * margins, margins]), np.ones(rows, int), notes.append)
    [found] = Temperature().fit(pool, Config(posthoc={"shrink": shrink})).values["temperature"]
    assert 2 * LOWEST < found < 1 and len(notes) == (not shrink)
    assert 0.2 < scipy.special.expit(-margins / found).sum() < 4


def test_a_calibrated_model_keeps_its_temperature_unless_the_rows_clearly_disagree(outputs):
    def fit(seed, temperature):
        pool = Pool.of(*outputs(seed, 300, temperature=temperature), print)
        return Temperature(is_calibrated=True).fit(pool, Config()).values["temperature"].item()

    assert [fit(seed, 1) for seed in range(20)] == [1] * 20
    assert fit(0, 0.5) == pytest.approx(0.5, rel=0.15)


def test_a_badly_overconfident_model_is_mended_in_full_on_a_few_hundred_rows(outputs):
    exact, ours = shrunk(*outputs(0, 300, classes=2, temperature=7))
    assert ours == pytest.approx(exact, rel=0.03) and exact == pytest.approx(7, rel=0.2)


def test_equal_logits_leave_the_temperature_at_one():
    assert fit_temperature(np.zeros((4, 3)), [0, 1, 2, 0]) == 1


@pytest.mark.parametrize("method", [Temperature(), Logistic(1)], ids=["temperature", "logistic"])
@pytest.mark.parametrize("shrink", [True, False])
@pytest.mark.parametrize("widest", [6, 0.6, 0.06])
def test_the_lower_bound_is_never_delivered(method, shrink, widest):
    rng, notes = np.random.default_rng(1), []
    margins, labels = rng.uniform(0, widest, 5000), (rng.random(5000) < 0.5).astype(int)
    log_odds = margins * (2 * labels - 1)
    pool = Pool.of(np.column_stack([0 * margins, log_odds]), labels, notes.append)
    values = method.fit(pool, Config(posthoc={"shrink": shrink})).values
    [found] = values["temperature"]
    assert found > 1.01 * LOWEST and "caution" in notes[-1]
    trained, held, bound = (np.logaddexp(0, -margins / t).sum() for t in (1, found, LOWEST))
    assert trained - held > 0.96 * (trained - bound)
    risks = scipy.special.expit(log_odds / found + values.get("bias", [0, 0])[1])
    assert risks.mean() == pytest.approx(labels.mean(), abs=0.01)


def shrunk(logits, labels):
    exact = temperature_from_slopes(slopes := grid_slopes(logits, labels))
    return exact, shrink_temperature(exact, slopes)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.4, 1.2, 3])
@pytest.mark.parametrize("rows", [10, 60, 400])
def test_the_shrunk_temperature_is_the_posterior_mode(outputs, rows, temperature):
    logits, labels = outputs(0, rows, temperature=temperature)
    exact, ours = shrunk(logits, labels)
    points = np.linspace(0, np.log(exact), 4001)
    nll = [
        -scipy.special.log_softmax(logits / np.exp(t), 1)[np.arange(rows), labels].sum()
        for t in points
    ]
    probs = scipy.special.softmax(scaled := logits / exact, 1)
    information = ((probs * scaled**2).sum(1) - (probs * scaled).sum(1) ** 2).sum()
    posterior = nll - max(0, 1 - information / 250) * scipy.stats.t.logpdf(points, 4, scale=0.2)
    assert ours == pytest.approx(np.exp(points[posterior.argmin()]), rel=2e-3)


def test_shrinking_lowers_the_loss_on_new_rows_when_few_rows_fit_a_calibrated_model(outputs):
    logits, labels = outputs(99, 5000, temperature=1)
    fits = np.array([shrunk(*outputs(seed, 30, temperature=1)) for seed in range(30)])
    losses = [
        [-scipy.special.log_softmax(logits / t, 1)[np.arange(5000), labels].mean() for t in each]
        for each in (*fits.T, [1])
    ]
    exact, ours, best = map(np.mean, losses)
    assert ours - best < 0.4 * (exact - best)


@pytest.mark.parametrize("rows", [900, 1000, 5000])
def test_with_many_errors_it_is_the_exact_fit(outputs, rows):
    exact, ours = shrunk(*outputs(0, rows, temperature=3))
    assert ours == exact


@pytest.mark.parametrize("temperature", [0.3, 1, 8])
def test_many_classes_give_the_exact_temperature_in_one_pass(outputs, temperature):
    logits, labels = outputs(0, rows=600, classes=400, temperature=temperature, spread=3)
    logits[0, (labels[0] + 1) % 400] = -1e4  # a masked class
    found = temperature_from_slopes(grid_slopes(logits, labels))
    assert found == pytest.approx(fit_temperature(logits, labels), rel=1e-5)
