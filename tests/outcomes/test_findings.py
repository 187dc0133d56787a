"""Whole runs with several findings, and their models in use."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
from follow_up import FINDINGS, examined, save, true_findings
from masked_sites import MaskedSites
from PIL import Image
from sklearn.metrics import roc_auc_score
from tiny_backbones import bert, write_notes

import nucfl
from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.runs.model import read_site_summary
from nucfl.use.adapt import adapt_model
from nucfl.use.monitor import monitor_file
from nucfl.use.predict.export import export_onnx
from nucfl.use.predict.guarantees import log_guarantees

NAMES, NEW = list(FINDINGS), examined(2000, 99, unknown=0)


@pytest.fixture
def tables():
    return {name: examined(700, seed) for seed, name in enumerate("abc")}


@pytest.fixture
def base(tmp_path, tables):
    data = {"sites": save(tmp_path, **tables), "label": NAMES}
    return {"data": data, "model": {"name": "regression"}, "training": {"device": "cpu"}}


def error_of(model, shift=0.0):
    return abs(model.predict_proba(NEW) - true_findings(NEW, shift)).mean()


def as_lists(table, separator="|"):
    cells = table[NAMES].apply(lambda row: separator.join(row.index[row == 1]), axis=1)
    return table[["a", "b"]].assign(found=cells.replace("", "No Finding"))


@pytest.mark.parametrize("masks", [False, True])
def test_each_findings_regression_is_that_of_its_known_rows(run, tables, masks):
    result = run({"data.test": 0, "data.holdout": 0, "privacy.secure_aggregation": masks})
    for name in NAMES:
        known = pd.concat(tables.values()).dropna(subset=name)
        pooled = sm.Logit(known[name], sm.add_constant(known[["a", "b"]])).fit(disp=0)
        own = [each for each in result.summary["coefficients"] if each["outcome"] == name]
        assert [each["estimate"] for each in own] == pytest.approx(pooled.params.tolist(), abs=1e-6)
        assert [each["se"] for each in own] == pytest.approx(pooled.bse.tolist(), abs=1e-6)


def test_each_finding_is_measured_on_its_known_rows(run, tmp_path):
    [path] = save(tmp_path, test=(test := examined(900, 8)))
    result = run({"data.test_source": path, "posthoc.shrink": False})
    model = nucfl.load(result.path)
    assert model.classes == NAMES
    assert len({own.calibrator.intercept for own in model.card.findings.values()}) == 3
    for name, risks in zip(NAMES, model.predict_proba(test).T, strict=True):
        found, known = result.summary["findings"][name]["clinical"], test[name].notna()
        assert (found["rows"], found["observed"]) == (known.sum(), test[name].sum())
        assert found["expected"] == pytest.approx(risks[known].sum(), rel=1e-5)
        assert found["auroc"] == pytest.approx(
            roc_auc_score(test[name][known], risks[known]), abs=2e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fednova", "scaffold", "feddyn"])
def test_nucfl_trains_it_though_a_site_never_looks_for_one(run, tables, tmp_path, strategy):
    save(tmp_path, c=tables["c"].assign(effusion=None))
    loss = "dca" if strategy in ("fedprox", "scaffold") else "mdca"
    result = run(
        {"model.name": "mlp", "rounds": 4, "strategy.name": strategy, "calibration.loss": loss}
    )
    assert result.summary["mean_beta"] > 0 and error_of(nucfl.load(result.path)) < 0.05
    assert list(result.summary["findings"]["effusion"]["clinical"]["sites"]) == ["a", "b"]


@pytest.mark.slow
def test_lists_in_one_cell_give_the_same_model_as_columns(run, tmp_path):
    tables = {name: examined(400, seed, unknown=0) for seed, name in enumerate("abc")}
    tables["c"]["nodule"] = 0.0  # so no cell of that site names it
    save(tmp_path, **tables)
    columns = nucfl.load(run({"posthoc.method": "none"}).path).predict(NEW[["a", "b"]])
    save(tmp_path, **{name: as_lists(own, "; ") for name, own in tables.items()})
    study = {"data.label": "found", "data.label_separator": ";", "posthoc.method": "none"}
    lists = nucfl.load(run(study).path).predict(NEW[["a", "b"]])
    risks = [f"p_{name}" for name in NAMES]
    assert lists[risks].to_numpy() == pytest.approx(columns[risks].to_numpy(), abs=1e-6)


@pytest.mark.slow
def test_a_finding_of_a_few_people_shapes_nothing_and_is_named_as_too_rare(run, tables, tmp_path):
    def fit(people):
        rare = {name: own.assign(**{"<b>rare": 0}) for name, own in tables.items()}
        rare["a"].loc[people, "<b>rare"] = 1
        save(tmp_path, **rare)
        study = {"model.name": "mlp", "rounds": 1, "data.test": 0, "posthoc.method": "none"}
        return run(study | {"data.label": [*NAMES, "<b>rare"], "privacy.min_rows": 5})

    result = fit([1, 2, 3])
    assert "too few cases to learn <b>rare" in str(result.summary["notes"])
    risks = nucfl.load(result.path).predict_proba(NEW)[:, 3]
    assert np.ptp(risks) == 0 and risks[0] < 0.005
    assert risks[0] == nucfl.load(fit([]).path).predict_proba(NEW)[0, 3]
    assert "<b>rare" not in write_report(result.path).read_text()


@pytest.mark.slow
@pytest.mark.renders
def test_each_finding_has_its_own_threshold_in_predict_and_in_onnx(run, tmp_path):
    result = run({"decision.sensitivity": 0.8, "data.holdout": 0.5})
    found, card = nucfl.load(result.path).predict(NEW), nucfl.load(result.path).card
    assert len({own.risk_threshold for own in card.findings.values()}) == 3
    flags = found[[f"flagged_{name}" for name in NAMES]].eq("yes").to_numpy()
    for name, flagged in zip(NAMES, flags.T, strict=True):
        assert 0.8 <= flagged[NEW[name] == 1].mean() < 0.97
    export_onnx(result.path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    risks, flagged = session.run(
        ["probabilities", "flagged"], {"input": np.float32(NEW[["a", "b"]])}
    )
    assert risks == pytest.approx(found[[f"p_{name}" for name in NAMES]].to_numpy(), abs=1e-5)
    assert np.array_equal(flagged, flags)
    page = write_report(result.path).read_text()
    assert page.index('id="overview"') < page.index('id="model-card"') and "Flagged from" in page
    [path] = save(tmp_path, later=NEW.assign(nodule=NEW.nodule.to_numpy()[::-1]))
    checks = monitor_file(result.path, Path(path), None, None, [])[0].guarantees
    assert [check.name for check in checks if check.alarm] == ["Not flagged, though nodule"]


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["updates", True])
def test_real_sites_each_correct_each_finding(run, base, real_sites, tables, tmp_path, masks):
    few = tables["b"].assign(nodule=tables["b"].nodule.where(tables["b"].index < 4))
    save(tmp_path, b=few, c=examined(1200, 5, shift=[1.5, 0, 0]))
    sites = (
        MaskedSites(base["data"]["sites"], tmp_path / "state") if masks is True else real_sites()
    )
    for name in "abc":
        sites.start(name, out=tmp_path / name, min_rows=5)
    study = {"privacy.secure_aggregation": masks, "model.name": "auto", "rounds": 2}
    result = run(study, engine=sites)
    assert any("known for fewer than 5 of its people" in line for line in sites.logs["b"])
    own, shared = (
        error_of(nucfl.load(path), [1.5, 0, 0]) for path in (tmp_path / "c", result.path)
    )
    assert own < 0.035 and own < shared * 0.7
    assert read_site_summary(tmp_path / "c").own.findings["oedema"].clinical.rows > 150
    assert "oedema" in (tmp_path / "c" / "report.html").read_text()
    assert error_of(nucfl.load(run(study).path, "c"), [1.5, 0, 0]) == pytest.approx(own, abs=2e-3)


@pytest.mark.slow
def test_it_is_monitored_and_adapted_by_finding(run, tmp_path):
    result, shift = run({"evaluation.external": ["c"]}), [0, 1.5, 0]
    assert result.summary["external"]["c"]["findings"]["nodule"]["clinical"]["auroc"] > 0.65
    assert "which took no part" in write_report(result.path).read_text()
    usual, changed = map(
        Path, save(tmp_path, usual=examined(900, 7), changed=examined(900, 8, shift))
    )
    assert not monitor_file(result.path, usual, None, None, [])[0].alarm
    checks = monitor_file(result.path, changed, None, None, [])[0].measures
    assert [check.name for check in checks if check.alarm] == ["effusion: Observed / expected"]
    adapt_model(result.path, changed, tmp_path / "own", [])
    assert error_of(nucfl.load(tmp_path / "own"), shift) < 0.035
    with pytest.raises(InputError, match="Only one risk can be explained"):
        nucfl.load(result.path).explain(NEW[:2])


def test_a_manifest_of_images_with_groups(run, tmp_path):
    rng = np.random.default_rng(0)
    has = rng.random((240, 2)) < 0.4
    for number, (top, bottom) in enumerate(has):
        pixels = rng.integers(0, 100, (8, 8)) + 120 * np.repeat([top, bottom], 4)[:, None]
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number}.png")
    cells = ["|".join(np.array(["Mass", "Edema"])[row]) or "No Finding" for row in has]
    table = pd.DataFrame({"file": [f"{k}.png" for k in range(240)], "found": cells})
    table["patient"] = np.arange(240) // 2
    data = {
        "sites": save(tmp_path, a=table[:120], b=table[120:]),
        "image": "file",
        "group": "patient",
    }
    data |= {"label": "found", "label_separator": "|"}
    model = nucfl.load(run({"data": data, "model.name": "auto", "rounds": 6}).path)
    assert model.classes == ["Edema", "Mass"]
    assert roc_auc_score(has[:120, ::-1], model.predict_proba(tmp_path / "a.csv")) > 0.95


def test_texts_through_a_backbone(run, tmp_path):
    notes = pd.concat(
        pd.read_csv(write_notes(tmp_path / "notes.csv", 80, seed)) for seed in range(2)
    ).reset_index(drop=True)
    kinds = pd.get_dummies(notes.pop("label"), dtype=int).add_prefix("is_")
    table = notes.join(kinds.mask(np.eye(*kinds.shape, dtype=bool)))
    data = {"sites": save(tmp_path, a=table[:80], b=table[80:]), "text": "note", "label": [*kinds]}
    model = {"name": "auto", "backbone": str(bert(tmp_path / "bert"))}
    found = nucfl.load(run({"data": data, "model": model, "rounds": 10, "training.lr": 0.05}).path)
    assert roc_auc_score(kinds[:80], found.predict_proba(tmp_path / "a.csv")) > 0.8


@pytest.mark.slow
def test_a_table_in_memory_is_cut_into_sites_and_resumed(tmp_path):
    study = {"data.label": NAMES, "data.clients": 6, "rounds": 1, "training.device": "cpu"}
    first = nucfl.run(study, tmp_path / "run", "inline", data=(table := examined(1500, 3)))
    again = nucfl.run({"rounds": 2}, tmp_path / "run", "inline", resume=True, data=table)
    assert first["regression"] == again["regression"] and list(again["findings"]) == NAMES
    assert error_of(nucfl.load(tmp_path / "run")) < 0.035


def test_a_note_about_the_whole_run_is_told_once(run, base, real_sites):
    sites = real_sites()
    sites.offline.add("c")
    summary = run({"evaluation.external": ["c"], "strategy.timeout": 0.1}, engine=sites).summary
    assert sum("external site c was not evaluated" in note for note in summary["notes"]) == 1


def test_one_cell_that_is_filled_in_does_not_restart_the_monitor(run, tmp_path):
    result, seen = run(), examined(600, 7)
    filled = seen.copy()
    filled.loc[seen.nodule.isna().idxmax(), "nodule"] = 0
    for path in save(tmp_path, earlier=examined(600, 8), seen=seen, filled=filled):
        found = monitor_file(result.path, Path(path), None, None, [])[0]
    assert found.relabelled == 1 and found.counted_before > 500


def test_a_tiny_site_is_withheld_along_with_the_next_smallest(run, tmp_path):
    save(tmp_path, a=examined(40, 0, unknown=0), b=examined(300, 1))
    sites = run().summary["sites"]
    assert [name for name, own in sites.items() if own.get("withheld")] == ["a", "b"]


def test_a_sites_model_says_which_thresholds_are_not_its_own(run, tmp_path, caplog):
    save(tmp_path, a=examined(80, 0), b=examined(1500, 1, shift=[1.5, 0, 0]))
    result = run({"decision.sensitivity": 0.8, "data.holdout": 0.5})
    caplog.set_level("INFO")
    log_guarantees(nucfl.load(result.path, "a").card)
    assert "uses the federation's" in caplog.text and "The guarantees hold" not in caplog.text

    [path] = save(tmp_path, other=examined(900, 9).drop(columns="oedema"))
    adapt_model(result.path, Path(path), tmp_path / "own", [])
    own = nucfl.load(tmp_path / "own").card.findings["oedema"]
    assert own.borrows("flags") and not own.fallback.is_covered
    assert read_site_summary(tmp_path / "own").lacks_guarantee
