"""Fixtures that make up a model's outputs."""

import numpy as np
import pytest


@pytest.fixture
def outputs():
    """Logits and labels of a model whose best temperature is known."""

    def draw(seed, rows=500, classes=5, temperature=2.0, spread=2.0):
        rng = np.random.default_rng(seed)
        truth = rng.normal(0, spread, (rows, classes))
        return truth * temperature, (truth + rng.gumbel(size=truth.shape)).argmax(1)

    return draw


@pytest.fixture
def split():
    """Row indices dealt to sites of very unequal sizes, some of them empty."""

    def deal(seed, rows):
        rng = np.random.default_rng(seed)
        cuts = np.sort(rng.integers(0, rows + 1, rng.integers(1, 12)))
        return np.split(rng.permutation(rows), np.append(0, cuts))

    return deal
