"""predict --explain, against a regression's own terms and against Shapley's formula."""

import logging
import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.cli import main
from nucfl.cli.use import predict
from nucfl.errors import InputError
from nucfl.runs.model import load_model, save_model
from nucfl.use.audit import audit_file
from nucfl.use.audit.outputs import RiskOptions
from nucfl.use.predict import Model

INPUTS = ["weight", "age", "pain", "sex"]
SHARES = [f"share_{name}" for name in INPUTS]


@pytest.fixture
def make_model(make_run, patients, tmp_path):
    """Its weights are random, and in a regression every number bends."""

    def make(name, classes=2, table=patients, **card):
        labels = np.resize(["flu", "cold", "well"][:classes], len(table))
        table.assign(label=labels).to_csv(path := tmp_path / "train.csv", index=False)
        run = make_run(path, name, reading={"categorical": ["pain"]}, **card)
        state, stored = load_model(run / "model.safetensors")
        for key, value in state.items():
            if key.endswith(("ends", "gains")):
                value[:, 0] = 1
            elif "terms" not in key:
                value.normal_(0, 0.1 if "mlp" in name else 0.5)
        save_model(run / "model.safetensors", state, stored)
        return run

    return make


def log_odds(model, table, target):
    return logit(model.predict_proba(table)[np.arange(len(table)), target])


def mix(table, baseline, kept):
    return table.assign(**{name: baseline[name] for name in INPUTS if name not in kept})


@pytest.mark.parametrize("name", ["linear", "regression"])
def test_a_regressions_share_is_what_its_column_alone_adds(make_model, patients, name):
    correction = SiteCorrection(scale=0.7, bias=[0.4, -0.9])
    model = Model.load(make_model(name, correction=correction, commonest={"sex": "m"}))
    table = model.explain(patients)
    baseline = table.attrs["baseline"]
    means = patients[["weight", "age"]].mean().round(1).to_dict()
    assert baseline == pytest.approx(means | {"pain": "1", "sex": "m"}, abs=0.06)
    assert table.attrs["exact"] and set(table["explained"]) == {"flu"}
    start = log_odds(model, mix(patients, baseline, []), 1)
    np.testing.assert_allclose(table["baseline"], start, atol=1e-5)
    for column in INPUTS:
        alone = log_odds(model, mix(patients, baseline, [column]), 1) - start
        np.testing.assert_allclose(table[f"share_{column}"], alone, atol=1e-5)
    assert (table["share_sex"][patients["sex"] == "m"] == 0).all()


def test_a_linear_share_is_its_coefficient_times_the_distance(make_model, patients):
    model = Model.load(make_model("linear", positive=0))
    table, weight = model.explain(patients), model.module[-1].weight.detach()
    slope = float(weight[0, 0] - weight[1, 0]) / patients["age"].std(ddof=0) / 0.5
    distance = patients["age"] - table.attrs["baseline"]["age"]
    np.testing.assert_allclose(table["share_age"], slope * distance, atol=1e-5)


STEPS = {"edges": [[0.0] * 3, [0.3] * 3, [0.4] * 3], "heights": [[0.1] * 3, [0.3] * 3, [0.7] * 3]}


@pytest.mark.parametrize(
    "name, card, is_exact",
    [
        ("regression", {}, True),
        ("linear", {"positive": 2}, True),
        ("linear", {"calibrator": Calibrator(method="histogram", values=STEPS)}, False),
        ("regression+mlp", {}, False),
    ],
)
def test_with_three_classes_they_add_up_to_the_delivered_risk(
    make_model, patients, name, card, is_exact
):
    model = Model.load(make_model(name, 3, **card))
    table = model.explain(patients)
    target = card.get("positive", model.predict_proba(patients).argmax(1))
    assert (table["explained"] == np.array(model.classes)[target]).all()
    total = table["baseline"] + table[SHARES].sum(axis=1)
    np.testing.assert_allclose(total, log_odds(model, patients, target), atol=1e-8)
    start = log_odds(model, mix(patients, table.attrs["baseline"], []), target)
    np.testing.assert_allclose(table["baseline"], start, atol=1e-5)
    assert table.attrs["exact"] == is_exact


def test_a_networks_shares_are_near_the_exact_shapley_values(make_model, patients):
    model = Model.load(make_model("mlp"))
    table = model.explain(patients)
    sets = [kept for size in range(5) for kept in combinations(INPUTS, size)]
    worth = {
        frozenset(kept): log_odds(model, mix(patients, table.attrs["baseline"], kept), 1)
        for kept in sets
    }
    exact = np.column_stack(
        [
            sum(
                (worth[kept | {name}] - worth[kept]) / (4 * math.comb(3, len(kept)))
                for kept in worth
                if name not in kept
            )
            for name in INPUTS
        ]
    )
    assert np.abs(table[SHARES].to_numpy() - exact).mean() < 0.05 * np.abs(exact).mean()
    np.testing.assert_allclose(model.explain(patients[7:8])[SHARES], table[SHARES][7:8], atol=1e-5)
    assert model.explain(patients[:0]).shape == (0, 7)


@pytest.mark.parametrize("name, words", [("linear", "are exact"), ("mlp", "are approximate")])
def test_the_file_gains_columns_and_the_log_states_the_baseline(
    make_model, patients, tmp_path, caplog, name, words
):
    hostile = {"age": '=cmd("x"), \r\n@1', "weight": "+p_flu"}
    named = patients.rename(columns=hostile)
    run, out = make_model(name, table=named), tmp_path / "out.csv"
    named.loc[0, "+p_flu"] = 1e30
    new = named.assign(baseline="mine", share_sex="too", label=np.resize(["flu", "cold"], 30))
    new.to_csv(source := tmp_path / "new.csv", index=False)
    predict(run, source, out)
    plain = pd.read_csv(out)
    with caplog.at_level(logging.INFO, "nucfl"):
        predict(run, source, out, explain=True)
    table = pd.read_csv(out)
    shares = table.filter(regex="^share_")
    assert shares.shape == (30, 4) and np.isfinite(shares).all(axis=None)
    assert not any(heading.startswith(("=", "+", "@")) for heading in table)
    assert set(table["input_baseline"]) == {"mine"} and set(table["input_share_sex"]) == {"too"}
    assert table["p_flu"].equals(plain["p_flu"]) and table["decision"][0] == "refer"
    total = table["baseline"] + shares.sum(axis=1)
    np.testing.assert_allclose(torch.tensor(total.to_numpy()).sigmoid(), table["p_flu"], atol=1e-6)
    assert words in caplog.text and "pain = 1, sex = f." in caplog.text
    audited = audit_file(out, None, "input_label", 20, RiskOptions())["raw"]
    assert audited["accuracy"] == pytest.approx((table["label"] == new["label"]).mean())


def test_images_are_refused_before_they_are_read(make_run, make_pixels, capsys):
    path, x = make_pixels(5, 4)
    run = make_run(path, "linear")
    with pytest.raises(InputError, match="this one reads images"):
        Model.load(run).explain(x)
    with pytest.raises(SystemExit) as stop:
        main(["predict", str(run), "nowhere", "--explain"])
    assert stop.value.code == 2 and "without --explain" in capsys.readouterr().err
