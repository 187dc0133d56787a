"""Rows that the model has no business judging, and predictions on their way to an audit."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nucfl
from nucfl.cli.use import predict
from nucfl.errors import InputError
from nucfl.use.audit import audit_file

ACCEPT_ALL = {"max_error": 0.5, "accept_threshold": 0.0, "coverage": 0.9, "set_threshold": 0.3}


@pytest.fixture
def predicted(tmp_path):
    def run_on(run, rows):
        if isinstance(rows, pd.DataFrame):
            rows.to_csv(source := tmp_path / "new.csv", index=False)
        else:
            np.save(source := tmp_path / "new.npy", rows)
        predict(run, source, tmp_path / "out.csv")
        return pd.read_csv(tmp_path / "out.csv", keep_default_na=False)

    return run_on


def test_other_units_huge_values_and_empty_rows_are_referred(
    make_run, predicted, patients, patients_csv, caplog
):
    run = make_run(patients_csv, **ACCEPT_ALL)
    assert set(predicted(run, patients)["decision"]) == {"accept"}
    assert "cannot judge" not in caplog.text
    new = patients[1:4].astype(object).reset_index(drop=True)
    new.loc[0, "age"] *= 12
    new.loc[1, "weight"] = -3e38
    new.loc[2, ["age", "weight", "pain"]] = None
    rows = predicted(run, new)
    assert set(zip(rows["decision"], rows["set"], strict=True)) == {("refer", "cold|flu|well")}
    outside = "outside the training range: "
    assert rows["reason"].tolist() == [f"{outside}age", f"{outside}weight", "mostly empty"]
    assert predicted(make_run(patients_csv), new)["decision"].tolist() == ["refer"] * 3


def test_declared_bounds_are_the_range(make_run, predicted, patients, patients_csv):
    run = make_run(patients_csv, reading={"bounds": {"age": [18, 500]}}, **ACCEPT_ALL)
    rows = predicted(run, patients[:4].assign(age=[17, 18, 500, 501]))
    assert rows["decision"].tolist() == ["refer", "accept", "accept", "refer"]


def test_rare_flags_long_tails_and_usual_gaps_are_not_referred(make_run, predicted, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(4000, 8))).add_prefix("lab")
    frame = frame.mask(rng.random(frame.shape) < 0.85).assign(
        rare=1 * (np.arange(4000) < 3),
        usual=1 * (np.arange(4000) > 3),
        crp=rng.lognormal(1, 1.2, 4000),
        label=rng.integers(0, 2, 4000),
    )
    frame.to_csv(tmp_path / "labs.csv", index=False)
    rows = predicted(make_run(tmp_path / "labs.csv", **ACCEPT_ALL), frame)
    assert set(rows["reason"]) == {"", "outside the training range: crp"}
    assert (rows["decision"] == "refer").mean() < 0.005


def test_a_flag_in_another_coding_is_referred(make_run, predicted, tmp_path):
    frame = pd.DataFrame({"male": [0, 1, 1] * 10, "sex": [1, 1, 2] * 10, "label": [0, 1] * 15})
    frame.to_csv(tmp_path / "a.csv", index=False)
    new = pd.DataFrame({"male": [0, 1, 2, 1], "sex": [2, 1, 1, 0]})
    reasons = predicted(make_run(tmp_path / "a.csv", **ACCEPT_ALL), new)["reason"]
    assert [reason.rpartition(" ")[2] for reason in reasons] == ["", "", "male", "sex"]


def test_images_that_are_blank_or_on_another_scale(make_run, predicted, tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 10, 10))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(20) % 2)
    new = np.stack([x[0], x[1], 50 * x[2], 0 * x[3], x[4]])
    new[1, 0, 0], new[4, 0, 0] = 9, 1e38
    rows = predicted(make_run(tmp_path / "a.npz", **ACCEPT_ALL), new)
    assert rows["decision"].tolist() == ["accept", "accept", "refer", "refer", "refer"]


def test_every_bad_column_of_new_rows_is_named_at_once(make_run, predicted, patients, patients_csv):
    with pytest.raises(
        InputError, match=r"(?s)3 problems.*needs: sex.*weight has big.*age has old"
    ):
        predicted(
            make_run(patients_csv), patients.drop(columns="sex").assign(age="old", weight="big")
        )


@pytest.mark.parametrize(
    ("name", "spell"),
    [("label", {}), ("outcome", {}), ("dx", {"cold": "2", "flu": "1", "well": "0"})],
)
def test_an_audit_of_predictions_finds_the_truth(
    make_run, predicted, patients, tmp_path, name, spell
):
    truth = patients.pop("label")
    patients[name] = truth.replace(spell)
    patients.to_csv(tmp_path / "a.csv", index=False)
    reading = {"label": name, "label_map": {code: word for word, code in spell.items()}}
    run = make_run(tmp_path / "a.csv", reading=reading, **ACCEPT_ALL)
    accuracy = (predicted(run, patients)["label"] == truth).mean()
    result = audit_file(tmp_path / "out.csv", None, None, 10)
    assert result["all_rows"]["accuracy"] == pytest.approx(accuracy)
    assert accuracy < 0.7
    predicted(run, patients.drop(columns=name))
    with pytest.raises(InputError, match=r"own predictions.*--label"):
        audit_file(tmp_path / "out.csv", None, None, 10)


@pytest.mark.parametrize("column", ["label", "died"])
@pytest.mark.parametrize(
    "classes",
    ["-1,1", "0,1", "ill (severe),well", "+ve,-ve", "+,-", "=a,b", "[a],a,.b", "@x,'@y,_z"],
)
def test_an_audit_reads_predictions_whatever_the_classes_are_called(
    make_run, predicted, patients, tmp_path, column, classes
):
    del patients["label"]
    patients[column] = truth = np.resize(classes.split(","), len(patients))
    patients.to_csv(tmp_path / "a.csv", index=False)
    run = make_run(tmp_path / "a.csv", reading={"label": column})
    predicted(run, patients.assign(p_value=0.5, logit_old=1.5, smoker=np.resize([0, 0, 1], 30)))
    model = nucfl.load(run)
    expected = np.array(model.classes)[model.predict_proba(patients).argmax(1)]
    expected = np.mean(expected == truth)
    table = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    trimmed = table.drop(columns=["row", "p_value", "logit_old"])
    trimmed.to_csv(tmp_path / "trimmed.csv", index=False)
    for name in ("out.csv", "trimmed.csv"):
        result = audit_file(tmp_path / name, None, None, 10)
        assert result["all_rows"]["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("dropped", [["confidence"], ["p_well"], ["confidence", "p_well"]])
def test_an_audit_finds_the_truth_in_trimmed_predictions(tmp_path, dropped):
    rows = {"input_label": ["ill", "ill"], "label": ["ill", "well"], "confidence": [0.8, 0.7]}
    frame = pd.DataFrame({**rows, "p_ill": [0.8, 0.3], "p_well": [0.2, 0.7]})
    frame.drop(columns=dropped).to_csv(tmp_path / "p.csv", index=False)
    assert audit_file(tmp_path / "p.csv", None, None, 10)["all_rows"]["accuracy"] == 0.5


def test_an_audit_asks_where_any_flag_could_be_the_truth(tmp_path):
    lines = "smoker,died,label,confidence,p_0,p_1\n0,1,0,0.8,0.8,0.2\n1,1,1,0.7,0.3,0.7\n"
    (tmp_path / "p.csv").write_text(lines)
    with pytest.raises(InputError, match="Is it smoker or died"):
        audit_file(tmp_path / "p.csv", None, None, 10)
    assert audit_file(tmp_path / "p.csv", None, "died", 10)["all_rows"]["accuracy"] == 0.5


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gives_a_message(make_run, patients_csv):
    command = [sys.executable, "-m", "nucfl", "predict", make_run(patients_csv), patients_csv]
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
    assert "No space left" in ended.stderr
