"""Made-up clinics of unequal size, under the default floors."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax


@pytest.fixture
def clinics(tmp_path):
    """Writes a file for each number of people, each with up to `visits` rows."""

    def write(sizes, classes=2, visits=1, seed=0):
        rng, paths = np.random.default_rng(seed), []
        for number, count in enumerate(sizes):
            x = rng.normal(size=(count, 2))
            odds = np.column_stack([np.zeros(count), 2 * x[:, 0] - 0.5, 2 * x[:, 1] - 1.5])
            chances = softmax(odds[:, :classes], axis=1).cumsum(1)
            frame = pd.DataFrame({"u": x[:, 0], "v": x[:, 1]})
            frame["label"] = np.array(["a", "b", "c"])[(rng.random((count, 1)) > chances).sum(1)]
            frame["sex"] = rng.choice(["f", "m"], count)
            frame["origin"] = rng.choice(["east", "west", "isle"], count, p=[0.55, 0.4, 0.05])
            frame["patient"] = [f"{seed}-{number}-{each}" for each in range(count)]
            frame = frame.loc[frame.index.repeat(rng.integers(1, visits + 1, count))]
            frame["u"] += rng.normal(0, 0.1, len(frame))
            frame.to_csv(path := tmp_path / f"s{seed}{number}.csv", index=False)
            paths.append(str(path))
        return paths

    return write


@pytest.fixture
def base(clinics):
    return {
        "rounds": 2,
        "data": {"sites": clinics([200, 150]), "ignore": ["origin", "patient"], "holdout": 0.25},
        "model": {"name": "linear"},
        "training": {"epochs": 2, "lr": 0.2, "device": "cpu"},
    }
