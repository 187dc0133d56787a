"""An honest made-up table, and what a user does with the error about a spoilt one."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import ReadOptions
from nucfl.data import read
from nucfl.data.memory import InMemory
from nucfl.errors import InputError


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    age, glucose = rng.normal(60, 12, rows).round(1), rng.normal(110, 15, rows).round()
    odds = (age - 60) / 12 + (glucose - 110) / 15 + rng.logistic(size=rows)
    bmi = rng.normal(27, 4, rows).round(2)
    return pd.DataFrame({"age": age, "glucose": glucose, "bmi": bmi, "label": (odds > 0) * 1})


def read_frame(frame, **keys):
    return read(InMemory(frame), ReadOptions(**keys))


def refusal(frame, **keys):
    with pytest.raises(InputError) as error:
        read_frame(frame, **keys)
    return error.value


def pasted(error):
    return tomllib.loads(str(error).partition("\n\n")[2])["data"]
