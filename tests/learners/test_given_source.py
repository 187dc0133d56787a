"""A finished model, validated at other sites."""

import shutil

import numpy as np
import pandas as pd
import pytest
from given_patients import go, patients, write
from sklearn.metrics import log_loss, roc_auc_score

import nucfl
from nucfl.errors import InputError, RunError
from nucfl.learners.given.learner import GivenModel
from nucfl.protocol.records import to_record
from nucfl.study.config import load_real_config, planned_config, study_terms

FIRST = {"model.name": "regression", "data.label": "died", "data.inputs": ["age", "glucose", "sex"]}
FIRST |= {"posthoc.shrink": False}


def given(source, **more):
    return {"model.name": "given", "model.source": str(source), **more}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    paths = write(folder, {"a": patients(400, 1), "b": patients(400, 2, 0.5)})
    go({**FIRST, "data.sites": paths}, folder / "run")
    return folder / "run"


@pytest.fixture
def tables():
    return {"east": patients(500, 3, 1.5), "west": patients(400, 4, 1.0)}


def test_it_is_judged_with_its_calibration_and_can_be_given_again(first, tables, tmp_path):
    paths, pooled = write(tmp_path, tables), pd.concat(tables.values())
    for source, out in ((first, tmp_path / "second"), (tmp_path / "second", tmp_path / "third")):
        summary = go(given(source / "model.safetensors", **{"data.sites": paths}), out)
        risks, measured = nucfl.load(source).predict_proba(pooled)[:, 1], summary.given.metrics
        assert measured.clinical.expected == pytest.approx(risks.sum(), rel=1e-5)
        assert measured.clinical.log_loss == pytest.approx(log_loss(pooled.died, risks), rel=1e-4)
        assert measured.clinical.auroc == pytest.approx(
            roc_auc_score(pooled.died, risks), abs=0.004
        )
        model = nucfl.load(out)
        assert model.predict_proba(pooled)[:, 1].mean() == pytest.approx(
            pooled.died.mean(), abs=0.04
        )
        paths = write(
            tmp_path, tables := {f"{n}2": patients(400, len(t), 1.2) for n, t in tables.items()}
        )
        pooled = pd.concat(tables.values())
    shares, risks = model.explain(pooled[:5]), model.predict_proba(pooled[:5])
    assert shares.log_odds.to_numpy() == pytest.approx(np.log(risks[:, 1] / risks[:, 0]), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.drop(columns="glucose"), "lacks columns that the model needs: glucose"),
        (
            lambda t: t.assign(glucose=t.glucose / 18),
            r"(?s)glucose looks like.*site_map.west.glucose",
        ),
        (lambda t: t.assign(sex=t.sex.map({"f": "w", "m": "h"})), "sex"),
        (lambda t: t.assign(died=t.died + 1), "label_map"),
        (lambda t: t.assign(died=1 - t.died), "the wrong way round .*at west"),
    ],
)
def test_the_files_are_held_to_the_model(first, tables, tmp_path, change, words):
    tables["west"] = change(tables["west"])
    with pytest.raises(InputError, match=words):
        go(given(first, **{"data.sites": write(tmp_path, tables)}), tmp_path / "run")


def test_its_own_training_rows_stop_under_any_name(first, tables, tmp_path):
    tables["west"] = pd.concat([tables["west"], patients(400, 1)[:60]])
    study = given(first, **{"data.sites": write(tmp_path, tables)})
    with pytest.raises(InputError, match=r'(?s)of 460 at west.*confirm = \["training_rows"\]'):
        go(study, tmp_path / "run")
    assert go({**study, "data.confirm": ["training_rows"]}, tmp_path / "run").given.metrics


def test_the_hash_is_approved_and_resumed_and_not_the_path(first, tables, tmp_path):
    copy, paths = shutil.copy(first / "model.safetensors", tmp_path), write(tmp_path, tables)
    go(given(copy, **{"data.sites": paths}), run := tmp_path / "run")
    same, copied, other = (
        study_terms(planned_config(load_real_config(given(path)))) for path in (first, copy, run)
    )
    assert same == copied != other and str(first) not in str(same)
    assert go({"model.source": str(first), "posthoc.shrink": False}, run, resume=True).posthoc
    shutil.copy(run / "model.safetensors", copy)
    with pytest.raises(InputError, match="is not the model that this study began with"):
        go({"model.source": copy}, run, resume=True)


def start(real_sites, paths, **policy):
    sites = real_sites(paths)
    for name in sites.paths:
        sites.start(name, **{"min_rows": 5, **policy})
    return sites


@pytest.mark.slow
def test_a_real_site_knows_its_rows_and_checks_the_hash(tables, tmp_path, real_sites, monkeypatch):
    paths = write(tmp_path, {"a": patients(300, 1), "b": patients(300, 2)})
    start(real_sites, paths).launch(load_real_config(FIRST), tmp_path / "first")
    config = load_real_config(given(shutil.copy(tmp_path / "first/model.safetensors", tmp_path)))
    with pytest.raises(InputError, match="that the given model was trained on"):
        start(real_sites, paths).launch(config, tmp_path / "same")
    sites = start(real_sites, write(tmp_path, tables))
    assert sites.launch(config, tmp_path / "new").summary.given.metrics.clinical.rows == 900

    def tamper(self, model, initialise=GivenModel.initialise):
        initialise(self, model)
        model.network.weights.add_(0.1)
        model.record = to_record(model.network.arrays())

    monkeypatch.setattr(GivenModel, "initialise", tamper)
    with pytest.raises(RunError, match=r"model\.source_hash"):
        sites.launch(config, tmp_path / "other")


def test_custom_code_and_many_classes(run, rows, real_sites, tmp_path):
    source, paths = run().path, [rows("x", 80, 7), rows("y", 80, 8)]
    config = load_real_config(given(source, **{"data.holdout": 0}))
    with pytest.raises(InputError, match="--allow"):
        start(real_sites, paths, allow=[]).launch(config, tmp_path / "refused")
    summary = start(real_sites, paths, min_rows=1).launch(config, tmp_path / "new").summary
    x, y = (np.concatenate([np.load(path)[key] for path in paths]) for key in "xy")
    assert summary.raw["nll"] == pytest.approx(log_loss(y, nucfl.load(source).predict_proba(x)))
