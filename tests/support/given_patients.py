"""Patients with a risk that is too extreme, among columns that no model could take."""

import numpy as np
import pandas as pd
from scipy.special import expit

from nucfl.engines.launch import Simulation, launch, prepare

RISK = {"model.name": "given", "model.risk_column": "score", "data.label": "died"}


def patients(rows, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    age, glucose = rng.normal(60, 12, rows).round(1), rng.normal(110, 20, rows).round(1)
    odds = (age - 66) / 12 + (glucose - 110) / 30
    died = (rng.random(rows) < expit(odds + shift)).astype(int)
    return pd.DataFrame(
        {
            "record": [f"R{seed}-{n:05}" for n in range(rows)],
            "age": age,
            "glucose": glucose,
            "sex": rng.choice(["f", "m"], rows),
            "seen": "2024-03-01",
            "note": [f"Seen on the ward by doctor {n} and sent home" for n in range(rows)],
            "later": died,
            "score": expit(1.5 * odds).round(5).clip(1e-5, 1 - 1e-5),
            "died": died,
        }
    )


def write(folder, tables):
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return [str(folder / f"{name}.csv") for name in tables]


def go(study, out, resume=False):
    config = prepare(study, (), out, resume)
    return launch(config, Simulation("inline"), out, resume, with_report=False).summary
