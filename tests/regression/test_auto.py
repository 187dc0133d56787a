"""What the default model comes to, and how near it is to the truth that made the rows."""

import numpy as np
import pandas as pd
import pytest
from patients import save
from scipy.special import expit

import nucfl


def draw(rows, seed):
    """Risk is lowest at a normal temperature, and rises with the logarithm of a long tail."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"heat": rng.normal(37, 1, rows), "wait": rng.lognormal(0, 1.5, rows)})
    risk = expit(1.5 * abs(table.heat - 37) + 0.8 * np.log(table.wait) - 1.5)
    return table.assign(noise=rng.normal(size=rows), label=(rng.random(rows) < risk) * 1), risk


@pytest.fixture
def auto(run, tmp_path):
    def go(table, changes=None):
        half = len(table) // 2
        sites = save(tmp_path, a=table[:half], b=table[half:])
        study = {"model.name": "auto", "data.sites": sites, "privacy.min_rows": 5, "rounds": 1}
        return run(study | {"training.batch_size": 256} | (changes or {}))

    return go


@pytest.mark.parametrize("outlier", [1.0, 1e7])
def test_it_bends_and_a_long_tail_does_not_wreck_it(auto, outlier):
    (table, _), (new, risk) = draw(3000, 0), draw(2000, 1)
    table.loc[:2, "wait"] = outlier
    done = auto(table)
    predicted = nucfl.load(done.path).predict_proba(new)
    truth = np.c_[1 - risk, risk]
    # A straight regression is 0.12 from the truth.
    assert (truth * np.log(truth / predicted)).sum(1).mean() < 0.01
    assert (done.summary["model"], done.summary["coefficients"]) == ("regression+mlp", [])


def test_a_rare_outcome_with_a_few_very_ill_patients_does_not_throw_the_steps_off(auto, caplog):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"pressure": rng.normal(130, 20, 8000), "shock": rng.random(8000) < 0.02})
    risk = expit(-4.5 + 4 * table.shock + 0.15 * (100 - table.pressure).clip(lower=0))
    caplog.set_level("INFO", "nucfl")
    done = auto(table.assign(label=(rng.random(8000) < risk) * 1), {"data.holdout": 0})
    losses = [float(line.split()[-1]) for line in caplog.messages if "Regression, step" in line]
    assert 3 < len(losses) < 10 and max(np.diff(losses)) < 1e-3
    assert abs(nucfl.load(done.path).predict_proba(table)[:, 1] - risk).mean() < 0.005


def test_columns_of_noise_are_shrunk_away(auto):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1400, 25))).add_prefix("x")
    done = auto(table[:400].assign(label=rng.integers(2, size=400)), {"data.holdout": 0})
    # An unpenalised straight regression's risks would have a deviation of 0.15.
    assert nucfl.load(done.path).predict_proba(table[400:])[:, 1].std() < 0.07
    assert done.summary["model"] == "regression"


@pytest.mark.parametrize(
    "changes, model, words",
    [
        ({"data.share": "none"}, "linear", "share = statistics, which is not the policy of a, b"),
        (
            {"privacy.epsilon": 3, "data.classes": ["0", "1"], "data.bounds": {"*": [-5, 45]}},
            "linear",
            "a private run",
        ),
    ],
)
def test_where_newton_cannot_serve_it_says_what_it_chose(auto, changes, model, words):
    summary = auto(draw(200, 0)[0], changes).summary
    assert summary["model"] == model and summary["regression"] is None
    assert any(f"The model is {model}" in note and words in note for note in summary["notes"])


@pytest.mark.parametrize("count, model", [(100, "linear"), (400, "mlp")])
def test_a_table_that_is_too_wide_gets_a_network_only_with_enough_rows(
    auto, monkeypatch, count, model
):
    monkeypatch.setattr("nucfl.learners.regression.sums.MOST_COEFFICIENTS", 20)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(count, 30))).add_prefix("x")
    summary = auto(table.assign(label=(table.x0 + table.x1 + table.x2 > 0) * 1)).summary
    assert summary["model"] == model and "31 coefficients" in " ".join(summary["notes"])


def test_arrays_get_a_network_and_a_named_model_is_kept(run, auto):
    assert run({"model.name": "auto", "rounds": 1}).summary["model"] == "mlp"
    summary = auto(draw(200, 0)[0], {"model.name": "mlp"}).summary
    assert summary["model"] == "mlp" and summary["regression"] is None
