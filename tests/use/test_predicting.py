"""Model.predict_proba and the predictions file."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import softmax

from nucfl.cli.use import predict
from nucfl.errors import InputError
from nucfl.use.predict import Model


def predicted(run, source, *assignments):
    out = run.parent / "out.csv"
    predict(run, source, out, list(assignments))
    with out.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_probabilities_equal_a_computation_in_numpy(make_run, patients, patients_csv):
    run = make_run(patients_csv, reading={"categorical": ["pain"]})
    numbers = patients[["age", "weight"]]
    scaled = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    hot = pd.get_dummies(patients[["pain", "sex"]].astype(str))
    x = np.column_stack([scaled, hot, patients["weight"].isna()]).astype(float)
    weights = load_file(run / "model.safetensors")
    for layer in (1, 3, 5):
        x = x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
        x = x.clip(0) if layer < 5 else x
    model = Model.load(run)
    assert model.classes == ["cold", "flu", "well"]
    reordered = patients.iloc[:, ::-1].rename(columns=str.upper)
    for source in (patients_csv, str(patients_csv), reordered, patients.to_numpy()[:, :4]):
        np.testing.assert_allclose(model.predict_proba(source), softmax(x / 0.5, 1), atol=1e-6)
    # One row alone has a missing weight, and shows only one of each column's categories.
    np.testing.assert_allclose(model.predict_proba(patients[:1]), softmax(2 * x[:1], 1), atol=1e-6)
    assert model.predict_proba(patients[:0]).shape == (0, 3)


def test_every_form_of_the_same_pixels(make_run, make_pixels, tmp_path):
    path, x = make_pixels(5, 4)
    model = Model.load(make_run(path, "cnn"))
    flat = pd.DataFrame(x.reshape(6, -1))
    np.save(tmp_path / "x.npy", x)
    flat.to_csv(tmp_path / "bare.csv", index=False, header=False)
    flat.to_csv(tmp_path / "numbered.csv", index=False)
    flat.add_prefix("pixel").to_csv(tmp_path / "named.csv", index=False)
    flat.assign(label=1).to_csv(tmp_path / "labelled.csv", index=False)
    (tmp_path / "files").mkdir()
    for number, pixels in enumerate(x):
        Image.fromarray(pixels).convert("RGB").save(tmp_path / "files" / f"{number}.png")
    paths = [path, tmp_path / "x.npy", tmp_path / "files", *tmp_path.glob("*.csv")]
    for source in (flat, flat.to_numpy(), x[:, None], x.tolist(), torch.tensor(x).float(), *paths):
        np.testing.assert_allclose(model.predict_proba(source), model.predict_proba(x), atol=1e-6)
    for bad, message in (
        (x[:, :3], r"takes \(rows, 5, 4\)"),
        (x / 255, "Rescale"),
        (x[0], "shape"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict_proba(bad)


def test_image_files_are_prepared_as_in_training(make_run, tmp_path):
    rng = np.random.default_rng(0)
    for number, name in enumerate(["a/1.png", "a/2.jpg", "b/=3.png"]):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20 + number, 30, 3), dtype=np.uint8)).save(path)
    run = make_run(tmp_path / "photos", "cnn", reading={"image_size": 8})
    rows = predicted(run, tmp_path / "photos")
    assert [row["file"] for row in rows] == ["a/1.png", "a/2.jpg", "b/=3.png"]
    small = np.asarray(Image.open(path).resize((8, 8), Image.Resampling.BICUBIC))
    expected = Model.load(run).predict_proba(small[None])[0, 0]
    [alone] = predicted(run, path)
    assert alone["file"] == "'=3.png"
    assert [float(r["p_a"]) for r in (rows[2], alone)] == pytest.approx([expected] * 2, abs=1e-6)


def test_sets_and_decisions_follow_the_thresholds(make_run, patients_csv):
    probs = Model.load(make_run(patients_csv)).predict_proba(patients_csv)
    middle = float(np.sort(probs.max(1))[15])
    promises = {"max_error": 0.1, "accept_threshold": middle, "coverage": 0.9}
    rows = predicted(make_run(patients_csv, set_threshold=middle, **promises), patients_csv)
    own = ["label", "confidence", "p_cold", "p_flu", "p_well", "set", "decision", "reason"]
    own += ["model_outcome", "model_study", "model_id"]
    assert list(rows[0]) == ["row", "input_label", *own]
    for row, p in zip(rows, probs, strict=True):
        label = ["cold", "flu", "well"][p.argmax()]
        assert (row["label"], float(row["confidence"])) == (label, pytest.approx(p.max()))
        expected = (label, "accept") if p.max() >= middle else ("", "refer")
        assert (row["set"], row["decision"]) == expected
    assert sum(row["decision"] == "accept" for row in rows) == 15


def test_an_unsupported_promise_accepts_nothing(make_run, patients_csv, caplog):
    rows = predicted(make_run(patients_csv, max_error=0.01, coverage=0.99), patients_csv)
    assert {(row["set"], row["decision"]) for row in rows} == {("cold|flu|well", "refer")}
    assert "every row is referred" in caplog.text


def test_users_text_stays_text(make_run, patients, patients_csv):
    patients["label"] = np.resize(["=1+1", "@home"], 30)
    patients["+id"] = np.resize(["007", "=cmd()", "-2.5", 'a,"b"\nc', "-x"], 30)
    patients.to_csv(patients_csv, index=False)
    rows = predicted(make_run(patients_csv, reading={"ignore": ["+id"]}), patients_csv)
    assert [row["'+id"] for row in rows[:5]] == ["007", "'=cmd()", "-2.5", 'a,"b"\nc', "'-x"]
    assert {row["label"] for row in rows} <= {"'=1+1", "'@home"}


def test_files_without_a_header(make_run, patients, patients_csv, tmp_path):
    patients.to_csv(bare := tmp_path / "bare.data", index=False, header=False)
    patients.iloc[:, :4].to_csv(new := tmp_path / "new.data", index=False, header=False, sep=";")
    model = Model.load(make_run(bare, reading={"columns": list(patients)}))
    for source in (bare, new, patients_csv, pd.read_csv(bare, header=None)):
        np.testing.assert_array_equal(model.predict_proba(source), model.predict_proba(patients))


def test_new_categories_and_gaps_are_reported(make_run, patients, patients_csv, caplog):
    model = Model.load(make_run(patients_csv))
    odd = model.predict_proba(patients.assign(sex="x", age=None))
    assert "no site named x" in caplog.text
    assert "30 unseen category: sex; missing, unlike in training: age" in caplog.text
    usual = model.predict_proba(patients.assign(sex="?", age=patients["age"].mean()))
    np.testing.assert_allclose(odd, usual, atol=1e-6)
    assert model.predict_proba([[80, 50, 1, "m"], [None] * 4]).sum(1) == pytest.approx([1, 1])
    assert "(1 mostly empty). The first is data row 2." in caplog.text


def test_set_settles_an_ambiguous_input(make_run, patients_csv, tmp_path, capsys):
    run, new = make_run(patients_csv), tmp_path / "new.csv"
    new.write_text("age;sex;pain;weight\n50;m;1;80,125\n")
    with pytest.raises(InputError, match=r"row 2, column weight.*data\.decimal"):
        predict(run, new)
    with pytest.raises(InputError, match="only says how to read"):
        predict(run, new, None, ["rounds=2"])
    predict(run, new, None, ["data.decimal=,"])
    written = pd.read_csv(io.StringIO(capsys.readouterr().out)).filter(like="p_")
    np.testing.assert_allclose(written, Model.load(run).predict_proba([[80.125, 50, 1, "m"]]))


def test_bad_input_and_destinations(make_run, patients, patients_csv, tmp_path):
    run = make_run(patients_csv)
    model, before = Model.load(run), patients_csv.read_bytes()
    (link := tmp_path / "link.csv").symlink_to(patients_csv)
    attempts = {
        "lacks columns that the model needs: age": lambda: model.predict_proba(
            patients.drop(columns="age")
        ),
        "age has old, where the model takes a number": lambda: model.predict_proba(
            patients.assign(age="old")
        ),
        "sex should be text": lambda: model.predict_proba(np.ones((2, 4))),
        "columns weight, age, pain, sex": lambda: model.predict_proba(np.ones((2, 3))),
        "does not exist": lambda: predict(run, tmp_path / "absent.csv"),
        "a run wrote": lambda: predict(tmp_path, patients_csv),
        "patients.csv would overwrite": lambda: predict(run, link, patients_csv),
        "safetensors would overwrite": lambda: predict(run, link, run / "model.safetensors"),
        "is a folder": lambda: predict(run, link, tmp_path),
        "Cannot write": lambda: predict(run, link, patients_csv / "out.csv"),
    }
    for message, attempt in attempts.items():
        with pytest.raises(InputError, match=message):
            attempt()
    assert patients_csv.read_bytes() == before
