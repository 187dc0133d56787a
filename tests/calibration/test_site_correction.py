import numpy as np
import pytest
from scipy.integrate import quad
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from nucfl.calibration.site_correction import (
    choose_correction,
    class_mix_bias,
    estimate_class_mix,
    fit_bias,
    fit_correction,
    mix_differs,
)

EVEN = np.full(4, 0.25)
SKEWED = np.array([0.7, 0.2, 0.09, 0.01])


def population(seed, rows, mix, apart=1.5):
    """Gaussian classes in this mix, and the probabilities that are right for an even mix."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(mix), rows, p=mix)
    x = rng.normal(size=(rows, len(mix))) + apart * np.eye(len(mix))[labels]
    return softmax(apart * x, 1), labels


def nll(probs, labels):
    return -np.log(probs[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("source", [None, EVEN])
def test_no_rows_change_nothing(source):
    correction = fit_correction(np.zeros((0, 4)), np.zeros(0, int), source=source)
    assert correction.scale == pytest.approx(1)
    assert correction.bias == pytest.approx(np.zeros(4), abs=1e-12)


def test_the_bias_is_the_optimum_that_scipy_finds():
    probs, labels = population(0, 200, SKEWED)
    scores = np.log(probs)
    bias, _ = fit_bias(probs, labels, np.zeros(4), 0.5)

    def loss(b):
        return -log_softmax(scores + b, 1)[np.arange(200), labels].sum() + b @ b / (2 * 0.5**2)

    assert bias == pytest.approx(minimize(loss, np.zeros(4)).x, abs=1e-4)
    assert bias.sum() == pytest.approx(0, abs=1e-8)
    surplus = softmax(scores + bias, 1).sum(0) - np.bincount(labels, minlength=4)
    assert surplus == pytest.approx(-bias / 0.5**2, abs=1e-3)


def test_without_a_pull_mean_probabilities_are_the_class_frequencies():
    probs, labels = population(1, 500, SKEWED)
    bias, _ = fit_bias(probs, labels, np.zeros(4), 1e3)
    mean = softmax(np.log(probs) + bias, 1).mean(0)
    assert mean == pytest.approx(np.bincount(labels) / 500, abs=1e-5)


def test_the_evidence_is_the_integral_over_the_prior():
    probs, labels = population(2, 60, [0.8, 0.2])
    scores, spread = np.log(probs), 0.7

    def density(gap):  # of the difference between the two biases, which is all that counts
        likelihood = log_softmax(scores + np.array([gap, 0]), 1)[np.arange(60), labels].sum()
        return np.exp(likelihood - gap**2 / (4 * spread**2)) / np.sqrt(4 * np.pi * spread**2)

    exact = np.log(quad(density, -8, 8, epsabs=0)[0])
    exact -= scores[np.arange(60), labels].sum()
    assert fit_bias(probs, labels, np.zeros(2), spread)[1] == pytest.approx(exact, abs=0.02)


def test_with_many_classes_the_diagonal_gives_almost_the_exact_fit(monkeypatch):
    mix = np.random.default_rng(0).dirichlet(np.full(120, 0.3))
    probs, labels = population(8, 1000, mix, apart=3)
    quick = fit_correction(probs, labels)(probs)
    monkeypatch.setattr("nucfl.calibration.site_correction._MOST_CLASSES_FOR_HESSIAN", 120)
    assert np.abs(quick - fit_correction(probs, labels)(probs)).max() < 0.02
    assert nll(quick, labels) < nll(probs, labels) - 0.1


@pytest.mark.parametrize("source", [None, EVEN])
def test_many_rows_recover_bayes_rule_and_the_temperature(source):
    probs, labels = population(3, 6000, SKEWED)
    overconfident = softmax(2 * np.log(probs), 1)
    correction = fit_correction(overconfident, labels, source=source)
    right = probs * SKEWED / (probs @ SKEWED)[:, None]
    assert correction.scale == pytest.approx(0.5, abs=0.04)
    assert np.abs(correction(overconfident) - right).mean() < 0.01


@pytest.mark.parametrize("source", [None, EVEN])
def test_thirty_rows_cost_little_where_nothing_differs_and_gain_where_the_mix_does(source):
    def change(mix):
        probs, labels = population(99, 5000, mix)
        fits = [fit_correction(*population(seed, 30, mix), source=source) for seed in range(15)]
        return np.mean([nll(fit(probs), labels) for fit in fits]) - nll(probs, labels)

    assert change(EVEN) < 0.02
    assert change(SKEWED) < -0.15


def test_a_correction_is_used_where_the_mix_differs_and_seldom_where_nothing_does():
    def chosen(mix):
        return [choose_correction(*population(seed, 60, mix), 50, EVEN) for seed in range(20)]

    assert sum(map(bool, chosen(EVEN))) <= 6
    assert sum(map(bool, chosen(SKEWED))) >= 19
    probs, labels = population(0, 60, SKEWED)
    assert choose_correction(probs, labels) == fit_correction(probs, labels)


def test_one_persons_rows_do_not_vouch_for_each_other():
    probs, labels = np.full((400, 2), 0.5), np.repeat([1, 1, 1, 0], 100)
    assert choose_correction(probs, labels) is not None
    assert choose_correction(probs, labels, groups=np.arange(400) // 100) is None


@pytest.mark.parametrize("rows", [0, 1])
def test_rows_too_few_to_cross_validate_get_no_correction(rows):
    assert choose_correction(*population(0, rows, SKEWED), source=EVEN) is None


def test_a_class_mix_that_the_inputs_explain_is_not_counted_twice():
    rng = np.random.default_rng(4)
    risk = 1 / (1 + np.exp(-rng.normal(2, 1.5, 1000)))  # right already, for sicker patients
    probs, labels = np.stack([1 - risk, risk], 1), (rng.random(1000) < risk).astype(int)
    corrected = fit_correction(probs, labels, source=np.full(2, 0.5))(probs)
    assert corrected[:, 1].mean() == pytest.approx(risk.mean(), abs=0.02)


def test_training_rows_never_fit_the_scale_but_their_class_mix_counts():
    _, labels = population(5, 300, SKEWED)
    memorised = softmax(12.0 * np.eye(4)[labels], 1)
    correction = fit_correction(memorised, labels, trained_on=300, source=EVEN)
    assert correction.scale == pytest.approx(1)
    assert correction.bias[0] - correction.bias[2] > 0.8


def test_an_absent_class_and_a_probability_of_zero_stay_finite():
    probs = np.tile([[1.0, 0.0, 0.0], [0.5, 0.5, 0.0]], (50, 1))
    corrected = fit_correction(probs, np.ones(100, int))(probs)
    assert np.isfinite(corrected).all()
    assert corrected[1, 1] > 0.9


def test_the_source_rows_show_no_shift():
    probs, _ = population(6, 300, EVEN)
    assert estimate_class_mix(probs, probs.mean(0)) == pytest.approx(probs.mean(0), abs=1e-9)


def test_plain_em_finds_the_maximum_of_the_likelihood():
    probs, _ = population(7, 2000, SKEWED)
    best = minimize(lambda x: -np.log(probs @ (softmax(x) / EVEN)).sum(), np.zeros(4)).x
    mix = estimate_class_mix(probs, EVEN, prior_rows=0)
    assert mix == pytest.approx(softmax(best), abs=1e-5)
    assert mix == pytest.approx(SKEWED, abs=0.03)
    shifted = softmax(np.log(probs) + class_mix_bias(EVEN, mix), 1)
    assert shifted.mean(0) == pytest.approx(mix, abs=1e-6)


def test_only_a_real_shift_is_called_one():
    def called(seed, mix):
        probs, _ = population(seed, 100, mix)
        source = population(1000 + seed, 100, EVEN)[0].mean(0)
        return mix_differs(probs, source, estimate_class_mix(probs, source), 100)

    assert np.mean([called(seed, EVEN) for seed in range(200)]) < 0.08
    assert all(called(seed, SKEWED) for seed in range(20))
