"""Made-up tables of patients, and real sites that hold them under the default floor."""

import numpy as np
import pandas as pd
from real_sites import RealSites

from nucfl.protocol.answers import read_answer
from nucfl.protocol.requests import Description

STUDY = {
    "rounds": 1,
    "data": {"label": "outcome", "ignore": ["mrn"], "holdout": 0.2},
    "model": {"name": "linear"},
    "training": {"epochs": 1, "batch_size": 16, "lr": 0.05, "device": "cpu"},
    "evaluation": {"every": 0},
}


def patients(count, seed, visits=1):
    rng, rows = np.random.default_rng(seed), count * visits
    age = rng.integers(20, 90, rows)
    return pd.DataFrame(
        {
            "mrn": np.repeat(10_000 * (seed + 1) + 7 * rng.permutation(count), visits),
            "age": age,
            "pressure": rng.normal(130, 20, rows).round(),
            "creatinine": rng.normal(1, 0.2, rows).round(2),
            "ward": rng.choice(["east", "west"], rows),
            "outcome": np.where((age - 55) / 15 + rng.logistic(size=rows) > 0, "ill", "well"),
        }
    )


def save(folder, **tables):
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return [str(folder / f"{name}.csv") for name in tables]


def floored_sites(paths, state):
    sites = RealSites(paths, state)
    for name in sites.paths:
        sites.start(name, min_rows=5)
    return sites


def description(sites, name):
    return Description.read(read_answer(sites.asked(name, "description")[-1][1], "description"))


def sent_moments(sites, name):
    """A row of count, withheld, mean and squares for each column, as the site last sent them."""
    return [sums for request, sums in sites.answers(name) if request == "input-moments"][-1][
        "moments"
    ]
