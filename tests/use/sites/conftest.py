"""A finished model whose right answers are known: Gaussian classes, and Bayes' rule as weights."""

import numpy as np
import pandas as pd
import pytest
import torch

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool
from nucfl.cli import main
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.schema.merging import merge_schemas
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.monitoring import describe_outputs
from nucfl.evaluation.reference import Reference
from nucfl.evaluation.thresholds import Guarantees, Thresholds, fit_thresholds
from nucfl.models.building import build_module
from nucfl.runs.model import Card, save_model

CLASSES = ["cold", "flu", "well"]


def draw_rows(seed, count, mix=(1 / 3,) * 3, apart=2.0):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, count, p=mix)
    x = apart * np.eye(3)[y] + rng.normal(size=(count, 3))
    return pd.DataFrame(x.round(4), columns=list("abc")).assign(label=np.array(CLASSES)[y])


@pytest.fixture
def draw():
    return draw_rows


@pytest.fixture
def save(tmp_path):
    def write(rows, name="new.csv"):
        rows.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.fixture
def finished(tmp_path, save):
    def make(holdout=400, seed=0, group=None, with_outputs=True, **guarantees):
        schema = merge_schemas(
            {"site": read_site(save(draw_rows(0, 300), "t.csv"), ReadOptions()).describe()}
        )
        module = build_module("linear", schema.encoded_shape, 3)
        mean, deviation = torch.tensor([(m.mean, m.deviation) for m in schema.moments]).T
        weight, bias = module.parameters()
        weight.data, bias.data = 2 * deviation.diag(), 2 * mean
        rows, calibrator = draw_rows(1000 + seed, holdout), Calibrator()
        labels = np.searchsorted(CLASSES, rows.label)
        pool = Pool.of(2 * rows[list("abc")].to_numpy(), labels, print)
        metrics = Evaluator(calibrator, Thresholds(), CLASSES).evaluate(pool)
        card = Card(
            model="linear",
            data_schema=schema,
            reading=ReadOptions(group=group),
            reference=Reference.of(metrics) if with_outputs else Reference(),
            **fit_thresholds(pool, calibrator, Guarantees(**guarantees), CLASSES).thresholds(),
            **describe_outputs(pool, calibrator) if with_outputs else {},
        )
        save_model(tmp_path / "run" / "model.safetensors", module.state_dict(), card)
        return tmp_path / "run"

    return make


@pytest.fixture
def command(capsys):
    """Runs nucfl, and gives its exit status and all that it printed."""

    def go(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, "".join(capsys.readouterr())

    return go
