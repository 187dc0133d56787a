"""Made-up patients with a known hazard, and with known risks of several findings."""

import numpy as np
import pandas as pd
from scipy.special import expit

HORIZON = 365
EFFECTS = {"age": 0.7, "marker": -0.4, "treated": -0.5}
FINDINGS = {"oedema": (-1.0, 1.2, 0.0), "effusion": (-0.5, 0.0, -1.0), "nodule": (-2.0, 0.7, 0.7)}


def true_risk(table, time=HORIZON, level=0.55, shape=0.8):
    rates = level * np.exp(table[list(EFFECTS)] @ pd.Series(EFFECTS))
    return -np.expm1(-rates.to_numpy() * (time / HORIZON) ** shape)


def followed(count, seed, level=0.55, shape=0.8, leaves=1350):
    """Whole days, so that many are tied. About 40% are censored."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 3)).round(2), columns=list(EFFECTS))
    table["treated"] = 1 * (table.treated > 0)
    rates = level * np.exp(table @ pd.Series(EFFECTS))
    event = np.ceil(HORIZON * (rng.exponential(size=count) / rates) ** (1 / shape))
    left = np.ceil(rng.exponential(leaves, count))
    return table.assign(days=np.minimum(event, left), died=1 * (event <= left))


def true_findings(table, shift=0.0):
    x = np.column_stack([np.ones(len(table)), table.a, table.b])
    return expit(x @ np.array(list(FINDINGS.values())).T + shift)


def examined(count, seed, shift=0.0, unknown=0.2):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 2)).round(2), columns=["a", "b"])
    found = 1.0 * (rng.random((count, 3)) < true_findings(table, shift))
    table[list(FINDINGS)] = np.where(rng.random((count, 3)) < unknown, np.nan, found)
    return table


def save(folder, **tables):
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return [str(folder / f"{name}.csv") for name in tables]
