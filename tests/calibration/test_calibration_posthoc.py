import numpy as np
import pytest
import torch
from scipy.special import comb, softmax
from scipy.stats import betabinom
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from nucfl.calibration import ece
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc import fedcal, posthoc_method
from nucfl.calibration.posthoc.binning import fit_bbq, fit_isotonic, fit_smoothed_histogram
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.config.sections import Config
from nucfl.core import Federation

METHODS = ("temperature", "vector", "matrix", "histogram", "isotonic", "bbq")


def fit_pooled(method, logits, labels, bins):
    config = Config(evaluation={"bins": bins})
    fit = posthoc_method(method).fit(Pool.of(logits, labels, print), config)
    return Calibrator.of(method, fit.values)


def look_up(steps, scores):
    edges, heights = steps
    return heights[np.searchsorted(edges, scores)]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_repairs_an_overconfident_model_on_new_rows(outputs, method):
    calibrator = fit_pooled(method, *outputs(0, 3000, temperature=3), bins=20)
    logits, labels = outputs(1, 5000, temperature=3)
    assert ece(calibrator(logits), labels) < 0.35 * ece(softmax(logits, 1), labels)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_few_rows_and_absent_classes_still_give_probabilities(outputs, method, rows):
    logits, labels = outputs(0, rows, temperature=30)
    probs = fit_pooled(method, logits, labels % 2, bins=20)(outputs(1, temperature=30)[0])
    assert np.allclose(probs.sum(1), 1)
    assert probs.min() >= 0


def test_richer_scalings_fit_at_least_as_well(outputs):
    logits, labels = outputs(0)
    logits = logits * [1, 2, 1, 0.5, 1] + [0, 1, 0, 0, -2]
    nll = [log_loss(labels, fit_pooled(m, logits, labels, 20)(logits)) for m in METHODS[:3]]
    assert nll[0] > nll[1] > nll[2]
    regression = LogisticRegression(C=1e12, tol=1e-8, max_iter=5000).fit(logits, labels)
    assert nll[2] == pytest.approx(log_loss(labels, regression.predict_proba(logits)), abs=1e-5)


def test_histogram_binning_gives_each_bins_share_or_its_midpoint():
    probs = np.array([[0.9, 0.1]] * 4)
    calibrator = fit_pooled("histogram", np.log(probs), np.array([0, 0, 0, 1]), 4)
    found = calibrator(np.log([[0.8, 0.2], [0.7, 0.3]]))
    assert np.allclose(found, [[0.75, 0.25], [0.625, 0.375]])


def test_histogram_binning_from_summed_counts_is_the_pooled_fit(outputs, split):
    logits, labels = outputs(0)

    class Sites(Federation):
        def each(self, query):
            for rows in split(0, 500):
                yield "site", query.compute(StoredPredictions(logits[rows], labels[rows]))

    summed = Calibrator.of("histogram", posthoc_method("histogram").fit(Sites(), Config()).values)
    assert np.allclose(summed(logits), fit_pooled("histogram", logits, labels, 20)(logits))


def test_isotonic_pools_adjacent_violators():
    scores = np.array([0.1, 0.2, 0.3, 0.4])
    steps = fit_isotonic(scores, np.array([0.0, 1, 0, 1]))
    assert look_up(steps, scores).tolist() == [0, 0.5, 0.5, 1]
    assert look_up(steps, [0, 1]).tolist() == [0, 1]


def test_isotonic_calibrator_matches_scikit_learn_with_tied_scores(outputs):
    logits, labels = outputs(0, 300)
    logits, labels = np.vstack([logits, logits[:100]]), np.append(labels, labels[100:200])
    probs = softmax(logits, 1)
    theirs = np.column_stack(
        [IsotonicRegression().fit_transform(probs[:, k], 1.0 * (labels == k)) for k in range(5)]
    )
    ours = fit_pooled("isotonic", logits, labels, 20)(logits)
    assert np.allclose(ours, theirs / theirs.sum(1, keepdims=True), atol=1e-4)


def test_bbq_with_one_candidate_is_the_smoothed_histogram():
    edges, heights = fit_bbq(np.array([0.1, 0.4, 0.5, 0.7, 0.9]), np.array([0.0, 1, 1, 1, 1]))
    assert (edges.tolist(), heights.tolist()) == ([], [pytest.approx(5 / 7)])


def test_bbq_weighs_its_candidates_by_their_beta_binomial_evidence():
    scores, hits = np.linspace(0.05, 0.95, 10), np.array([0.0, 0, 1, 0, 0, 1, 1, 0, 1, 1])

    def evidence(ones, rows, middle):
        return betabinom.pmf(ones, rows, 2 * middle, 2 - 2 * middle) / comb(rows, ones)

    one, two = evidence(5, 10, 0.5), evidence(1, 5, 0.25) * evidence(4, 5, 0.75)
    assert fit_smoothed_histogram(scores, hits, 2)[1] == pytest.approx(np.log(two))
    expected = (one * 0.5 + two * np.array([1.5 / 7, 5.5 / 7])) / (one + two)
    assert look_up(fit_bbq(scores, hits), [0.2, 0.8]) == pytest.approx(expected)


@pytest.mark.parametrize("steps", [1, 2, 3, 8, 9, 100])
def test_the_written_out_search_equals_numpys(steps):
    rng = np.random.default_rng(steps)
    edges = np.vstack([[-1.0, -1.0], np.sort(rng.random((steps - 1, 2)), 0)])
    heights, logits = rng.uniform(0.1, 1, (steps, 2)), rng.normal(0, 2, (200, 2))
    probs = softmax(logits, 1)
    found = np.column_stack([look_up((edges[1:, k], heights[:, k]), probs[:, k]) for k in (0, 1)])
    values = {"edges": torch.tensor(edges), "heights": torch.tensor(heights)}
    ours = posthoc_method("isotonic").apply(values, torch.tensor(logits))
    assert np.allclose(ours, found / found.sum(1, keepdims=True))


def random_scaler(seed):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(0, 0.2, v.shape) for k, v in fedcal.initial_scaler(5, rng).items()}


def test_fedcal_starts_as_the_identity(outputs):
    logits, _ = outputs(0)
    scaler = fedcal.initial_scaler(5, np.random.default_rng(0))
    assert np.allclose(Calibrator.of("fedcal", scaler)(logits), softmax(logits, 1))


@pytest.mark.parametrize("seed", range(5))
def test_fedcal_never_changes_the_ranking(outputs, seed):
    logits, _ = outputs(seed)
    probs = Calibrator.of("fedcal", random_scaler(seed))(logits)
    assert (probs.argsort(1) == logits.argsort(1)).all()
    assert not np.allclose(probs, softmax(logits, 1), atol=0.05)


def test_matching_a_permuted_scaler_recovers_the_original():
    scaler, rng = random_scaler(0), np.random.default_rng(1)
    first, second = rng.permutation(64), rng.permutation(64)
    permuted = {
        "weight1": scaler["weight1"][first],
        "bias1": scaler["bias1"][first],
        "weight2": scaler["weight2"][second][:, first],
        "bias2": scaler["bias2"][second],
        "weight3": scaler["weight3"][:, second],
        "bias3": scaler["bias3"],
    }
    for name, value in fedcal.align(permuted, scaler).items():
        np.testing.assert_array_equal(value, scaler[name])


def test_fedcal_rounds_repair_an_overconfident_model(outputs):
    scaler = fedcal.initial_scaler(5, np.random.default_rng(0))
    for _ in range(10):
        local = [
            fedcal.train_scaler(scaler, *outputs(site, 200, temperature=3)) for site in range(3)
        ]
        scaler = {name: np.mean([each[name] for each in local], 0) for name in scaler}
    logits, labels = outputs(9, 5000, temperature=3)
    assert ece(Calibrator.of("fedcal", scaler)(logits), labels) < 0.35 * ece(
        softmax(logits, 1), labels
    )


@pytest.mark.parametrize("method", ["vector", "matrix"])
def test_scaling_on_rows_with_no_error_leaves_room_for_some(outputs, method):
    logits, _ = outputs(0, 100, classes=2)
    probs = fit_pooled(method, logits, logits.argmax(1), bins=20)(logits)
    assert 0.5 < probs.min(1).sum() < 10
