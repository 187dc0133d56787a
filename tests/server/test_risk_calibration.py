from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import statsmodels.api as sm

import nucfl
from nucfl import InputError
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.splits import split_site
from nucfl.use.predict.export import export_onnx

EXACT = {"posthoc.shrink": False}


def patients(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype("f4")
    return x, (x[:, 0] + x[:, 1] - 1.5 + rng.logistic(size=count) > 0).astype(int)


@pytest.fixture
def base(base, tmp_path):
    for seed, name in enumerate(["a", "b", "c", "file"]):
        x, y = patients(400, seed)
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    # One short round leaves the model far from calibrated, and the sites have their floors.
    return {**base, "rounds": 1, "training": {"epochs": 1, "device": "cpu"}, "privacy": {}}


def holdouts(base):
    sites = zip("abc", base["data"]["sites"], strict=True)
    splits = [split_site(read_site(Path(p), ReadOptions()), name, 0, 0.2, 0.2) for name, p in sites]
    return [np.concatenate([getattr(each.holdout, part) for each in splits]) for part in "xy"]


def assert_is_the_pooled_fit(result, x, y, errors=1e-4):
    """To within so many of its standard errors."""
    margins = np.diff(nucfl.load(result.path).logits(x))
    expected = sm.Logit(y, sm.add_constant(margins)).fit(disp=0)
    posthoc = result.summary["posthoc"]
    assert (posthoc["method"], posthoc["rows"]) == ("logistic", len(y))
    found = [posthoc["intercept"], 1 / result.summary["temperature"]]
    assert (np.abs(found - expected.params) < errors * expected.bse).all()
    risks = nucfl.load(result.path).predict_proba(x)[:, 1]
    assert risks == pytest.approx(expected.predict(), abs=errors / 10)


@pytest.mark.parametrize("masked", [False, True])
def test_real_sites_and_masked_ones_give_the_pooled_fit(run, base, real_sites, masked):
    changes = {**EXACT, "model.name": "linear", "training.lr": 0.05, "privacy.min_rows": 1}
    engine = "inline" if masked else real_sites()
    result = run(changes | {"privacy.secure_aggregation": masked}, engine=engine)
    assert_is_the_pooled_fit(result, *holdouts(base))


def test_the_floors_move_it_by_a_fraction_of_its_error(run, base):
    result = run({**EXACT, "model.name": "linear", "training.lr": 0.05})
    assert_is_the_pooled_fit(result, *holdouts(base), errors=0.2)


def test_a_file_on_the_server_gives_it_too(run, tmp_path):
    changes = {"model.name": "linear", "posthoc.source": str(tmp_path / "file.npz")}
    assert_is_the_pooled_fit(run(EXACT | changes | {"training.lr": 0.05}), *patients(400, 3))


def test_donated_rows_fit_it(run):
    posthoc = run({"posthoc.source": "donated", "data.share": "samples"}).summary["posthoc"]
    assert (posthoc["method"], posthoc["rows"]) == ("logistic", 15)


def test_the_default_makes_the_mean_risk_right_and_a_regression_stays_its_equation(run):
    x, y = patients(5000, 9)
    assert nucfl.load(run().path).predict_proba(x)[:, 1].mean() == pytest.approx(y.mean(), abs=0.04)
    summary = run({"model.name": "regression"}).summary
    assert (summary["temperature"], summary["posthoc"]["intercept"]) == (1, 0)


@pytest.mark.slow
def test_onnx_has_the_intercept(run, tmp_path):
    result, (x, _) = run(), patients(50, 9)
    export_onnx(result.path, tmp_path / "risk.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "risk.onnx").run(
        ["probabilities"], {"input": x}
    )
    assert result.summary["posthoc"]["intercept"]
    assert exported == pytest.approx(nucfl.load(result.path).predict_proba(x), abs=1e-5)


def test_a_private_run_gets_a_temperature_and_refuses_only_an_explicit_choice(run):
    private = {"privacy.epsilon": 8, "data.classes": ["0", "1"], "data.bounds": {"*": [-4, 4]}}
    assert run(private).summary["posthoc"]["method"] == "temperature"
    assert run(private | {"posthoc.method": "auto"}).summary["posthoc"]["method"] == "temperature"
    with pytest.raises(InputError, match="no noised form"):
        run(private | {"posthoc.method": "logistic"})


def test_three_classes_need_a_named_risk(run, rows):
    sites = {"data.sites": [rows("x", 60), rows("y", 60, 1)], "posthoc.method": "logistic"}
    with pytest.raises(InputError, match=r"Name it in evaluation\.positive"):
        run(sites)
