"""Whole runs with a time to an event, and their models in use."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from follow_up import EFFECTS, HORIZON, followed, save, true_risk
from masked_sites import MaskedSites
from statsmodels.duration.hazard_regression import PHReg

import nucfl
from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.runs.model import read_site_summary
from nucfl.use.adapt import adapt_model
from nucfl.use.monitor import monitor_file
from nucfl.use.predict.export import export_onnx

NEW = followed(2000, 99)
ALL_ROWS = {"data.test": 0, "data.holdout": 0}


@pytest.fixture
def tables():
    return {name: followed(900, seed) for seed, name in enumerate("abc")}


@pytest.fixture
def base(tmp_path, tables):
    data = {"sites": save(tmp_path, **tables), "label": "died", "time": "days"}
    study = {"data": data, "evaluation": {"horizon": HORIZON}, "model": {"name": "regression"}}
    return study | {"training": {"device": "cpu"}}


def pool(tables):
    return pd.concat(own.assign(site=name) for name, own in tables.items()).reset_index()


def by_term(result, key):
    return {own["term"]: own[key] for own in result.summary["coefficients"]}


@pytest.mark.slow
@pytest.mark.parametrize("masks", [False, True])
def test_the_regression_is_coxs_with_sites_as_strata(run, tables, tmp_path, masks):
    tables["b"] = followed(500, 7, level=2, shape=1.5).eval("age = age + 0.5")
    for own in tables.values():
        own["ward"] = np.resize(["east", "east", "west", "north", None], len(own))
    save(tmp_path, **tables)
    result, rows = run(ALL_ROWS | {"privacy.secure_aggregation": masks}), pool(tables)
    x = rows[list(EFFECTS)].assign(
        **{f"ward = {w}": 1 * (rows.ward == w) for w in ("north", "west")}
    )
    x["ward is missing or other"] = 1 * rows.ward.isna()
    pooled = PHReg(rows.days, x, rows.died, strata=rows.site, ties="breslow").fit(tol=1e-12)
    for key, expected in (("estimate", pooled.params), ("se", pooled.bse)):
        assert by_term(result, key) == pytest.approx(dict(zip(x, expected, strict=True)), abs=1e-6)


def test_errors_allow_for_a_patients_repeated_rows(run, tables, tmp_path):
    """A copy of each row adds no information, so the robust errors stay about the same."""
    alone = run(ALL_ROWS)
    twice = {
        name: pd.concat([own.assign(patient=[f"{name}{k}" for k in own.index])] * 2)
        for name, own in tables.items()
    }
    save(tmp_path, **twice)
    grouped = run(ALL_ROWS | {"data.group": "patient"})
    assert by_term(grouped, "estimate") == pytest.approx(by_term(alone, "estimate"), abs=1e-6)
    assert by_term(grouped, "se") == pytest.approx(by_term(alone, "se"), rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("name, error", [("regression", 0.02), ("auto", 0.03), ("mlp", 0.04)])
def test_the_true_risks_and_curves_are_recovered(run, name, error):
    result = run({"model.name": name, "rounds": 8})
    model, grid = nucfl.load(result.path), result.summary["outcome"]["grid"]
    found, probs = model.predict(NEW), model.predict_proba(NEW)
    assert model.classes == ["no event", "event"] and probs[:, 1] == pytest.approx(found.risk)
    assert found.risk.to_numpy() == pytest.approx(found[f"risk_by_{HORIZON}"])
    curves = found[[f"risk_by_{time:g}" for time in grid]].to_numpy()
    assert len(grid) > 5 and (np.diff(curves) > 0).all()
    for time, risks in zip(grid, curves.T, strict=True):
        assert abs(risks - true_risk(NEW, time)).mean() < error * (1 + (time > HORIZON)), time
    low, high = result.summary["survival"]["c_index"]["interval"]
    assert low < 0.705 < high and len(result.summary["survival"]["site_c_indices"]) == 3


def test_the_reports_equation_is_the_model(run):
    result = run({"posthoc.method": "none"})
    summary, row = result.summary, NEW.iloc[0]
    rate = np.exp(sum(value * row[term] for term, value in by_term(result, "estimate").items()))
    at = summary["outcome"]["grid"].index(HORIZON)
    risk = 1 - np.exp(-summary["regression"]["baseline"][at] * rate)
    assert nucfl.load(result.path).predict_proba(NEW[:1])[0, 1] == pytest.approx(risk, abs=1e-5)
    page = " ".join(write_report(result.path).read_text().split())
    assert f"risk by {HORIZON} = 1 - exp(" in page and "Hazard ratio" in page
    assert "A competing event counts as censoring" in page and "Odds ratio" not in page


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fednova", "scaffold", "feddyn"])
def test_nucfl_trains_it_under_each_strategy(run, strategy):
    loss = "mdca" if strategy in ("fedprox", "scaffold") else "dca"
    study = {"model.name": "linear", "rounds": 4, "strategy.name": strategy, "training.epochs": 2}
    result = run(study | {"calibration.loss": loss})
    assert result.summary["mean_beta"] > 0 and result.summary["clinical"]["auroc"] > 0.7
    if strategy == "fedavg":
        assert not np.allclose(result.vector, run(study | {"calibration.loss": "none"}).vector)


@pytest.mark.slow
def test_a_resume_gives_the_same_model_and_keeps_its_horizon(run):
    study = {"model.name": "mlp", "training.epochs": 1, "training.keep": "last"}
    whole, first = run(study | {"rounds": 3}), run(study | {"rounds": 2})
    assert np.array_equal(run(study | {"rounds": 3}, first.path, resume=True).vector, whole.vector)
    with pytest.raises(InputError, match=r"evaluation\.horizon was 365"):
        run(study | {"evaluation.horizon": 90}, first.path, resume=True)


@pytest.mark.parametrize("unit, days, horizon", [("days", 1, 1095), ("months", 30.4, 36)])
def test_a_round_horizon_is_chosen_and_told(run, base, tables, tmp_path, unit, days, horizon):
    del base["evaluation"]
    save(tmp_path, **{n: own.assign(**{unit: own.pop("days") / days}) for n, own in tables.items()})
    summary = run({"data.time": unit}).summary
    assert summary["outcome"]["horizon"] == horizon
    assert f"The horizon is {horizon} ({unit})" in str(summary["notes"])


def test_a_horizon_that_no_site_reaches_is_refused(run):
    with pytest.raises(InputError, match=r"horizon is 50000, but no site follows"):
        run({"evaluation.horizon": 50_000})


def test_a_site_with_shorter_follow_up_trains_and_is_left_out_of_the_figures(run, tables, tmp_path):
    short = tables["c"]
    save(
        tmp_path,
        c=short.assign(died=short.died * (short.days <= 90), days=short.days.clip(upper=90)),
    )
    summary = (result := run()).summary
    assert summary["regression"]["rows"] == 3 * 630 and summary["clinical"]["rows"] == 2 * 180
    assert summary["scope"]["evaluation"]["missing"] == ["c"]
    assert "Too few patients at c are followed to 365" in str(summary["notes"])
    own = nucfl.load(result.path, site="c").predict_proba(NEW)[:, 1]
    assert abs(own - true_risk(NEW)).mean() < 0.03


def test_a_site_that_counts_in_months_stops_the_run_until_it_is_mapped(run, tables, tmp_path):
    save(tmp_path, b=tables["b"].eval("days = days / 32"))
    with pytest.raises(InputError, match="days seems to be in another unit at b"):
        run()
    mapped = run({"data.site_map": {"b": {"days": {"factor": 32}}}})
    assert mapped.summary["clinical"]["rows"] == 540


def test_a_sites_own_model_has_its_own_baseline(run, tmp_path):
    late = {"level": 0.25, "shape": 2.0}
    save(tmp_path, c=followed(1500, 5, **late))
    result = run()
    shared, own = (nucfl.load(result.path, site).predict(NEW) for site in (None, "c"))
    for time in [t for t in result.summary["outcome"]["grid"] if t <= HORIZON][-3:]:
        truth = true_risk(NEW, time, **late)
        errors = [abs(each[f"risk_by_{time:g}"] - truth).mean() for each in (own, shared)]
        assert errors[0] < 0.03 and errors[0] < errors[1] / 2


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["updates", True])
def test_real_sites_give_a_simulations_model_and_keep_their_own(
    run, base, real_sites, tmp_path, masks
):
    sites, study = (
        MaskedSites(base["data"]["sites"], tmp_path / "state") if masks is True else real_sites(),
        {"privacy.secure_aggregation": masks, "model.name": "auto"},
    )
    for name in "abc":
        sites.start(name, out=tmp_path / name, min_rows=5)
    study |= {"rounds": 2, "evaluation.subgroups": ["treated"]}
    real, simulated = run(study, engine=sites), run(study)
    risks = (nucfl.load(each.path).predict_proba(NEW) for each in (real, simulated))
    assert next(risks) == pytest.approx(next(risks), abs=1e-4)
    assert len(real.summary["clinical"]["subgroups"]["treated"]) == 2
    assert bool(real.summary["survival"]["site_curves"]) == (masks is not True)
    assert any("baseline" in line and "masked" in line for line in sites.logs["a"])
    assert read_site_summary(tmp_path / "a").own.survival.c_index.value > 0.6
    assert "C-index" in (tmp_path / "a" / "report.html").read_text()


def test_an_external_site_and_a_servers_files_are_measured(run, tmp_path):
    test, holdout = save(tmp_path, test=followed(700, 11), holdout=followed(700, 12))
    files = {"data.test_source": test, "posthoc.source": holdout, "model.name": "auto", "rounds": 2}
    summary = (result := run(files | {"evaluation.external": ["c"]})).summary
    assert (
        summary["clinical"]["rows"] == 700 and summary["external"]["c"]["clinical"]["rows"] == 900
    )
    assert summary["external"]["c"]["survival"]["c_index"]["value"] == pytest.approx(0.7, abs=0.04)
    assert "(external)" in write_report(result.path).read_text()


@pytest.mark.slow
def test_it_is_exported_adapted_and_monitored(run, tmp_path):
    result, sicker = run({"decision.threshold": 0.4}), {"level": 1.3}
    export_onnx(result.path, tmp_path / "model.onnx", "a")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    times = json.loads(session.get_modelmeta().custom_metadata_map["times"])
    curve, flagged = session.run(["curve", "flagged"], {"input": np.float32(NEW[list(EFFECTS)])})
    found = nucfl.load(result.path, "a").predict(NEW)
    assert curve == pytest.approx(found[[f"risk_by_{t:g}" for t in times]].to_numpy(), abs=1e-5)
    assert flagged.tolist() == (found.flagged == "yes").tolist()

    def look(model, table):
        [path] = save(tmp_path, later=table)
        return monitor_file(model, Path(path), None, None, [])[0]

    assert not look(result.path, followed(1500, 20)).alarm
    recent = look(result.path, followed(500, 21).query("days < 100"))
    assert not any(check.alarm for check in recent.measures) and "horizon" in str(recent.notes)
    first = look(result.path, followed(1500, 22, **sicker)).measures[0]
    assert first.alarm and first.meaning == "The risks are too low"
    [path] = save(tmp_path, new=followed(1500, 23, **sicker))
    adapt_model(result.path, Path(path), own := tmp_path / "own", [])
    assert abs(nucfl.load(own).predict_proba(NEW)[:, 1] - true_risk(NEW, **sicker)).mean() < 0.03
    assert not look(own, followed(1500, 24, **sicker)).alarm
    with pytest.raises(InputError, match=r"decision\.coverage cannot go with a time"):
        adapt_model(result.path, Path(path), own, ["decision.coverage=0.9"])


def test_monitors_reference_is_of_all_rows_and_not_of_those_whose_outcome_is_known(run, tmp_path):
    save(tmp_path, **{name: followed(3000, seed, leaves=250) for seed, name in enumerate("abc")})
    result, [path] = run({"data.holdout": 0.4}), save(tmp_path, later=followed(4000, 9)[[*EFFECTS]])
    for site in (None, "a"):
        assert monitor_file(result.path, Path(path), None, site, [])[0].outputs.distance < 0.05


@pytest.mark.slow
def test_a_second_horizon_is_not_measured_on_the_same_people(run, real_sites):
    sites = real_sites()
    for name in "abc":
        sites.start(name, min_rows=5)
    study = {"privacy.secure_aggregation": "updates"}
    rows = [
        run(study | {"evaluation.horizon": horizon}, engine=sites).summary["clinical"]["rows"]
        for horizon in (365, 365, 366)
    ]
    assert rows[0] == rows[1] >= rows[2] + 30
