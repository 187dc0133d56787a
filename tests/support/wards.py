"""Made-up patients with the kinds of column that a hospital's export can get wrong."""

import numpy as np
import pandas as pd
import pytest

import nucfl


def ward(count, seed, age=60):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.normal(age, 12, count).clip(18, 99).round(),
            "glucose": rng.normal(110, 20, count).round(),
            "temp": rng.normal(37.2, 0.7, count).round(1),
            "bili": rng.lognormal(0, 1.2, count).round(1) + 0.1,
            "systolic": rng.normal(130, 20, count).round(),
            "pulse": rng.normal(78, 15, count).round(),
            "lactate": rng.lognormal(0.4, 0.5, count).round(1),
            "diabetes": rng.binomial(1, 0.3, count),
            "smoker": rng.choice(["no", "yes"], count, p=[0.7, 0.3]),
            "unit": rng.choice(["heart", "lung", "surgery"], count),
        }
    )
    table.loc[rng.random(count) < 0.04, "bili"] = np.nan
    risk = (table.age - 60) / 15 + (table.glucose - 110) / 25 + (table.smoker == "yes") - 1
    return table.assign(outcome=(risk + rng.logistic(size=count) > 0) * 1)


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    """One finished run of three hospitals, of which one measures no lactate."""
    folder = tmp_path_factory.mktemp("hospitals")
    tables = {"north": ward(700, 1), "south": ward(700, 2, age=68), "west": ward(300, 3)}
    tables["west"]["lactate"] = None
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    data = {"sites": [str(folder / f"{name}.csv") for name in tables], "label": "outcome"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUCFL_HOME", str(folder / "home"))
        nucfl.run({"data": data, "model": {"name": "regression"}}, folder / "run", "inline")
    return folder / "run"
