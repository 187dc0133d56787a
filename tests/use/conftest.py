"""Run folders with untrained weights: using a model does not depend on how good it is."""

import numpy as np
import pandas as pd
import pytest
import torch

from nucfl.calibration.calibrator import Calibrator
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.schema.merging import merge_schemas
from nucfl.models.building import build_module
from nucfl.runs.model import Card, save_model

HALVING = Calibrator(method="temperature", values={"temperature": [0.5]})


@pytest.fixture
def make_run(tmp_path):
    def make(data, model="mlp", calibrator=HALVING, reading=None, **promises):
        reading = ReadOptions(**reading or {})
        schema = merge_schemas({"site": read_site(data, reading).describe()})
        module = build_module(model, schema.encoded_shape, len(schema.classes), seed=5)
        # Moves any BatchNorm statistics off their initial values.
        rows = torch.randn(4, *schema.encoded_shape, generator=torch.Generator().manual_seed(0))
        module.train()(rows)
        card = Card(
            model=model,
            data_schema=schema,
            reading=reading,
            calibrator_method=calibrator.method,
            calibrator_values=calibrator.values,
            **promises,
        )
        save_model(tmp_path / "run" / "model.safetensors", module.state_dict(), card)
        return tmp_path / "run"

    return make


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "weight": np.where(np.arange(30) % 4, rng.normal(80, 10, 30).round(1), np.nan),
            "age": rng.integers(20, 80, 30),
            "pain": rng.choice([1, 2, 4], 30),
            "sex": rng.choice(["f", "m"], 30),
            "label": np.resize(["flu", "cold", "well"], 30),
        }
    )


@pytest.fixture
def patients_csv(tmp_path, patients):
    patients.to_csv(tmp_path / "patients.csv", index=False)
    return tmp_path / "patients.csv"


@pytest.fixture
def make_pixels(tmp_path):
    def make(*shape):
        x = np.random.default_rng(0).integers(0, 256, (6, *shape), dtype=np.uint8)
        np.savez(tmp_path / "pixels.npz", x=x, y=np.arange(6) % 3)
        return tmp_path / "pixels.npz", x

    return make
