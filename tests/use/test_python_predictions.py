"""Model.predict, against the file that `nucfl predict` writes."""

import numpy as np
import pandas as pd
import pytest

import nucfl
from nucfl.cli.use import predict
from nucfl.errors import InputError

GUARANTEES = {"max_error": 0.5, "accept_threshold": 0.4, "coverage": 0.9, "set_threshold": 0.3}


def test_it_returns_what_the_command_writes(make_run, patients, patients_csv, tmp_path):
    run = make_run(patients_csv, **GUARANTEES)
    patients.loc[3, "age"] = 900
    patients.to_csv(patients_csv, index=False)
    predict(run, patients_csv, tmp_path / "out.csv", explain=True)
    written = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert set(written["decision"]) == {"accept", "refer"}
    for source in (patients_csv, patients, patients.to_dict("records"), patients.to_dict("list")):
        found = nucfl.load(run).predict(source, explain=True)
        pd.testing.assert_frame_equal(found, written, check_dtype=False, atol=1e-6)
    found = nucfl.load(run).predict(patients.to_numpy()[:, :4], explain=True)
    pd.testing.assert_frame_equal(found, written.drop(columns="input_label"), check_dtype=False)


def test_one_row_by_its_names(make_run, patients, patients_csv):
    model = nucfl.load(make_run(patients_csv, **GUARANTEES))
    expected = model.predict(patients.drop(columns="label"))[:1]
    row = {"Sex": patients["sex"][0], "age": patients["age"][0], "pain": patients["pain"][0]}
    for source in (row | {"weight": None}, [row | {"weight": np.nan}], patients.iloc[0, :4]):
        pd.testing.assert_frame_equal(model.predict(source), expected, atol=1e-6)
        assert model.predict_proba(source) == pytest.approx(expected.filter(regex="^p_"), abs=1e-6)
    assert list(model.predict(patients[:0].drop(columns="label"))) == list(expected)
    for bad, message in (
        (row, "lacks columns that the model needs: weight"),
        ({}, "lacks columns"),
        (row | {"weight": [70, 80]}, "several values for weight"),
        ([row, 3], "row 2 is not one"),
        ({"age": [1, 2], "sex": ["f"]}, "differ in length"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(bad)


def test_a_frame_keeps_its_index_its_types_and_its_text(make_run, patients, patients_csv):
    patients["label"] = np.resize(["=1+1", "@home"], 30)
    patients.to_csv(patients_csv, index=False)
    new = patients.assign(**{"+note": "=cmd()", "id": 7 * np.arange(30)})[::-2]
    found = nucfl.load(make_run(patients_csv)).predict(new)
    pd.testing.assert_frame_equal(found[["+note", "id"]], new[["+note", "id"]])
    assert set(found["label"]) <= {"=1+1", "@home"}


def test_load_takes_the_keys_of_set(make_run, patients_csv, tmp_path):
    run, new = make_run(patients_csv), tmp_path / "new.csv"
    new.write_text("years;sex;pain;weight\n50;m;1;80,125\n")
    model = nucfl.load(run, reading={"data.decimal": ",", "data.map.age.from": "years"})
    expected = nucfl.load(run).predict({"weight": 80.125, "age": 50, "pain": 1, "sex": "m"})
    pd.testing.assert_frame_equal(model.predict(new), expected)
    with pytest.raises(InputError, match=r"how to read.*data\.sheet"):
        nucfl.load(run, reading={"rounds": 2})
