"""The ONNX file, run by onnxruntime, against Model.predict_proba."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc import fedcal, posthoc_method
from nucfl.calibration.query import Pool
from nucfl.cli.use import export
from nucfl.config.sections import Config
from nucfl.errors import InputError, RunError
from nucfl.use.predict import Model
from nucfl.use.predict.output import predict_file


def exported(run):
    export(run, run / "model.onnx")
    return onnxruntime.InferenceSession(run / "model.onnx")


def assert_same(session, x, expected):
    [feed] = session.get_inputs()
    assert feed.shape == ["batch", *x.shape[1:]]
    for rows in (slice(1), slice(None)):
        probs = session.run(None, {feed.name: x[rows].astype(np.float32)})[0]
        np.testing.assert_allclose(probs, expected[rows], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("mlp", (8, 8)),
        ("cnn", (37, 9, 3)),
        ("alexnet", (3, 9, 7)),
        pytest.param("resnet34", (8, 8, 3), marks=pytest.mark.slow),
    ],
)
def test_image_models(make_run, make_pixels, model, shape):
    path, x = make_pixels(*shape)
    run = make_run(path, model)
    assert_same(exported(run), x, Model.load(run).predict_proba(x))
    assert b"site-packages" not in (run / "model.onnx").read_bytes()


@pytest.mark.slow
def test_weights_too_large_for_one_file_go_beside_it(make_run, make_pixels, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    path, x = make_pixels(8, 8)
    run = make_run(path)
    assert_same(exported(run), x, Model.load(run).predict_proba(x))
    assert (run / "model.onnx").stat().st_size < (run / "model.onnx.data").stat().st_size
    names = {"model.safetensors", "model.onnx", "model.onnx.data", ".model.onnx.nucfl"}
    assert {path.name for path in run.iterdir()} == names


@pytest.mark.slow
def test_table_with_missing_values_and_categories(make_run, patients, patients_csv):
    run = make_run(patients_csv, reading={"categorical": ["pain"]}, coverage=0.9, set_threshold=0.2)
    session = exported(run)
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert facts["format"] == 3
    assert (facts["classes"], facts["set_threshold"]) == (["cold", "flu", "well"], 0.2)
    assert [column["name"] for column in facts["columns"]] == list(patients)[:4]
    patients.loc[2, ["pain", "sex"]] = np.nan
    age = patients["age"].mean() + 6 * patients["age"].std(ddof=0) * np.array([-1, 1])
    assert facts["ranges"][1] == pytest.approx([0, age[1]])  # its mean keeps well clear of 0
    assert (facts["ranges"][3], facts["fewest_inputs"]) == (None, 2)
    coded = patients.assign(sex=patients["sex"].map(facts["columns"][3]["codes"]))
    assert_same(session, coded.iloc[:, :4].to_numpy(float), Model.load(run).predict_proba(patients))


def fitted(method):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 0.2, (300, 3))
    labels = (8 * logits + rng.gumbel(size=logits.shape)).argmax(1)
    if method == "none":
        return Calibrator()
    if method == "fedcal":
        scaler = fedcal.initial_scaler(3, rng)
        return Calibrator.of(
            method, scaler | {"weight3": rng.normal(0, 2, scaler["weight3"].shape)}
        )
    fit = posthoc_method(method).fit(Pool.of(logits, labels, print), Config())
    return Calibrator.of(method, fit.values)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["none", "temperature", "fedcal", "vector", "matrix", "histogram", "isotonic", "bbq"]
)
def test_every_calibrator(make_run, patients, patients_csv, method):
    patients.drop(columns="sex").to_csv(patients_csv, index=False)
    run = make_run(patients_csv, calibrator=fitted(method))
    x = patients.iloc[:, :3].to_numpy(float)
    assert_same(exported(run), x, Model.load(run).predict_proba(x))


CUSTOM = """
import torch

class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)

class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))

def branching(shape, classes):
    return Branching(shape[0], classes)

def noisy(shape, classes):
    return Noisy(shape[0], classes)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("branching", "cannot export"), ("noisy", "differs")]
)
def test_a_model_that_does_not_survive_export_leaves_no_file(
    make_run, patients_csv, tmp_path, monkeypatch, name, message
):
    (tmp_path / "unexportable.py").write_text(CUSTOM)
    monkeypatch.syspath_prepend(tmp_path)
    run = make_run(patients_csv, f"unexportable:{name}")
    with pytest.raises(RunError, match=message):
        exported(run)
    assert [path.name for path in run.iterdir()] == ["model.safetensors"]


def test_the_model_file_is_never_overwritten(make_run, patients_csv):
    run = make_run(patients_csv)
    with pytest.raises(InputError, match="overwrite"):
        export(run, run / "model.safetensors")


@pytest.mark.slow
def test_the_metadata_gives_predicts_sets_and_flags(make_run, patients_csv, tmp_path):
    sets = {"coverage": 0.9, "per_class": True, "class_thresholds": [0.2, 0.4, 0.0]}
    run = make_run(patients_csv, **sets, sensitivity=0.9, positive=1, risk_threshold=0.33)
    metadata = exported(run).get_modelmeta().custom_metadata_map
    facts = {key: json.loads(value) for key, value in metadata.items()}
    predict_file(run, patients_csv, tmp_path / "out.csv")
    found, probs = pd.read_csv(tmp_path / "out.csv"), Model.load(run).predict_proba(patients_csv)
    assert facts["format"] == 3
    members = probs >= facts["class_thresholds"]
    assert found["set"].tolist() == ["|".join(np.array(facts["classes"])[row]) for row in members]
    assert (
        (found.flagged == "yes") == (probs[:, facts["positive"]] >= facts["risk_threshold"])
    ).all()
    assert found.flagged.nunique() == 2
