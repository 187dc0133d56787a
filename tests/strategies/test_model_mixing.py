from types import SimpleNamespace

import numpy as np
import pytest

from nucfl.strategies.algorithm import Round, Sums
from nucfl.strategies.algorithms.ccvr import CCVR, FeatureMoments, fit_gaussian
from nucfl.strategies.algorithms.population import FedCross, FedMR

MODELS = np.random.default_rng(0).normal(size=(5, 9))


def a_round(sampled=5, number=1):
    return Round(number, sampled, 100, sampled, [4, 2, 3], np.random.default_rng(1))


def test_recombination_deals_whole_layers_and_keeps_the_mean():
    mixed = FedMR().mix(MODELS, a_round())
    assert mixed.mean(0) == pytest.approx(MODELS.mean(0))
    for layer in (slice(0, 4), slice(4, 6), slice(6, 9)):
        assert sorted(mixed[:, layer].tolist()) == sorted(MODELS[:, layer].tolist())
    assert sorted(mixed.tolist()) != sorted(MODELS.tolist())


@pytest.mark.parametrize("number", range(1, 6))
def test_rotation_keeps_the_mean(number):
    mixed = FedCross(keep=0.7, partner="rotation").mix(MODELS, a_round(number=number))
    assert mixed.mean(0) == pytest.approx(MODELS.mean(0))
    assert not np.isclose(mixed, MODELS).any()


def test_two_models_crossed_in_halves_give_their_average():
    mixed = FedCross(keep=0.5).mix(MODELS[:2], a_round(2))
    assert mixed == pytest.approx(np.tile(MODELS[:2].mean(0), (2, 1)))


def test_the_partner_is_the_least_similar_model():
    unit = MODELS / np.linalg.norm(MODELS, axis=1, keepdims=True)
    partners = (unit @ unit.T).argmin(1)
    assert FedCross().mix(MODELS, a_round()) == pytest.approx(
        0.99 * MODELS + 0.01 * MODELS[partners]
    )


def test_a_model_whose_site_failed_is_kept():
    sums = Sums(kept={0: MODELS[3]})
    mean, _ = FedMR().finish({"models": MODELS[:2]}, MODELS[4], sums, a_round(2))
    assert mean == pytest.approx((MODELS[3] + MODELS[1]) / 2)


def test_merged_feature_moments_equal_pooled_ones():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(60, 4)), rng.integers(0, 2, 60)
    parts = [
        FeatureMoments(labels=[0, 1], width=4).compute(
            SimpleNamespace(features=features[p].copy, labels=labels[p], people=None, floor=1)
        )
        for p in np.split(np.arange(60), [1, 20])
    ]
    mean, covariance = fit_gaussian(
        *(sum(p[key][1] for p in parts) for key in ("count", "sum", "products"))
    )
    assert mean == pytest.approx(features[labels == 1].mean(0))
    assert covariance == pytest.approx(np.cov(features[labels == 1].T))


def test_features_can_be_drawn_from_a_singular_covariance():
    covariance = np.array([[4.0, 2.0], [2.0, 1.0]])
    drawn = CCVR(samples=20000).draw(np.array([1.0, -1.0]), covariance, np.random.default_rng(0))
    assert drawn.mean(0) == pytest.approx([1, -1], abs=0.05)
    assert np.cov(drawn.T) == pytest.approx(covariance, abs=0.15)
