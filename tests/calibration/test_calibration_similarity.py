import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from nucfl.calibration.similarity import REVERSED_CAP, Beta, Similarity

KINDS = ("cosine", "linear-cka", "rbf-cka")


def update(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(s, generator=generator) for s in ((8, 2, 3, 3), (8,), (7, 5), (40, 4))]


def cka_by_definition(x, y, kind):
    def centred_gram(rows):
        rows = rows.flatten(1).double().numpy()
        distances = cdist(rows, rows, "sqeuclidean")
        gram = (
            rows @ rows.T if kind == "linear-cka" else np.exp(-distances / 2 / np.median(distances))
        )
        centring = np.eye(len(rows)) - 1 / len(rows)
        return centring @ gram @ centring

    a, b = centred_gram(x), centred_gram(y)
    return (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_cka_is_the_mean_over_weight_matrices(kind):
    ours, theirs = update(0), update(1)
    scores = [
        cka_by_definition(x, y, kind) for x, y in zip(ours, theirs, strict=True) if x.ndim > 1
    ]
    assert Similarity(kind, ours)(theirs) == pytest.approx(np.mean(scores), abs=1e-5)


def test_cosine_is_over_all_parameters_at_once():
    reference = update(0)
    noisy = [x + y for x, y in zip(reference, update(1), strict=True)]
    expected = torch.cosine_similarity(
        *(torch.cat([t.ravel() for t in u]) for u in (reference, noisy)), 0
    )
    assert Similarity("cosine", reference)(noisy) == pytest.approx(expected.item(), abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [3, 1e-9, 1e9])
def test_scale_does_not_matter(kind, scale):
    assert Similarity(kind, update(0))([scale * x for x in update(0)]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("kind", "beta"), list(zip(KINDS, (0, 1, 1), strict=True)))
def test_an_opposite_update(kind, beta):
    assert Similarity(kind, update(0))([-x for x in update(0)]) == pytest.approx(beta, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_zero_update_gives_zero_and_inputs_stay_untouched(kind):
    given, zero = update(0), [0 * x for x in update(0)]
    assert Similarity(kind, given)(zero) == Similarity(kind, zero)(given) == 0
    torch.testing.assert_close(given, update(0), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_degenerate_tensors_are_skipped(kind):
    frozen = [torch.zeros(4, 4), torch.ones(1, 9), *update(0)]
    assert Similarity(kind, frozen)(frozen) == pytest.approx(1, abs=1e-5)


def weights_through(beta, epochs, steps):
    weights = []
    for _ in range(epochs):
        beta.start_epoch()
        weights += [beta.next_step() for _ in range(steps)]
    return weights


def test_beta_is_measured_after_the_first_step_and_at_each_later_epoch():
    beta = Beta("cosine", iter([0.5, 0.2]).__next__)
    assert weights_through(beta, epochs=2, steps=3) == [0, 0.5, 0.5, 0.2, 0.2, 0.2]
    assert beta.mean == pytest.approx(1.6 / 6)


def test_beta_without_a_previous_update_or_with_a_constant():
    assert weights_through(Beta("cosine", None), 2, 2) == [0] * 4
    assert weights_through(Beta(0.7, None), 2, 2) == [0.7] * 4


def test_the_reversed_weight_is_capped():
    beta = Beta("cosine", iter([0.5, 0.0]).__next__, reverse=True)
    assert weights_through(beta, 2, 2)[1:] == [2, REVERSED_CAP, REVERSED_CAP]
