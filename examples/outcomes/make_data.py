"""Writes made-up patients beside this file, for the two studies here."""

from pathlib import Path

import numpy as np
import pandas as pd

ROWS, rng = 3000, np.random.default_rng(0)
age, smoker = rng.normal(65, 10, ROWS).round(), rng.integers(0, 2, ROWS)
hospital = rng.choice(["north", "south", "west"], ROWS)
patients = pd.DataFrame({"hospital": hospital, "age": age, "smoker": smoker})
frailty = 0.06 * (age - 65) + 0.6 * smoker + 0.4 * (hospital == "west")

death, last_contact = rng.exponential(1500 / np.exp(frailty)), rng.uniform(100, 1500, ROWS)
followed = patients.assign(days=np.minimum(death, last_contact).round(), died=death < last_contact)
followed.to_csv(Path(__file__).with_name("follow-up.csv"), index=False)

log_odds = {"oedema": 0.1 * (age - 75), "effusion": frailty - 1.5, "nodule": 2 * smoker - 3}
for name, own in log_odds.items():
    is_read = rng.random(ROWS) < 0.8
    patients[name] = np.where(is_read, rng.logistic(size=ROWS) < own, np.nan)
patients.to_csv(Path(__file__).with_name("findings.csv"), index=False)
