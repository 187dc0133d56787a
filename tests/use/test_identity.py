"""A model says what it is, in the same words wherever it shows."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from patients import STUDY, patients, save
from safetensors import safe_open

import nucfl
from nucfl.cli import main
from nucfl.runs.model import load_model, read_simulated_sites
from nucfl.tasks.identity import identify

RELEASED = Path(__file__).parents[1] / "formats"


@pytest.fixture
def base(tmp_path):
    tables = {name: patients(200, seed) for seed, name in enumerate("ab")}
    return STUDY | {"data": STUDY["data"] | {"sites": save(tmp_path, **tables)}}


@pytest.fixture
def command(capsys):
    def call(*words):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, words)))
        printed = capsys.readouterr()
        assert not end.value.code, printed.err
        return printed

    return call


@pytest.mark.slow
def test_a_real_sites_model_names_the_study_that_its_operator_saw(
    run, real_sites, command, tmp_path
):
    sites, own = real_sites(), tmp_path / "own"
    sites.start("a", own)
    done = run({"evaluation.positive": "ill"}, engine=sites)
    federation, identity = done.summary["identity"], nucfl.load(own).card.identity
    assert f"study {federation['study']} with a, b: approved" in "".join(sites.logs["a"])
    assert identity.federation_model_id == federation["model_id"] != identity.model_id
    words = "outcome = ill", federation["study"], identity.model_id

    with safe_open(own / "model.safetensors", "np") as file:
        assert tuple(file.metadata()[key] for key in ("outcome", "study", "model_id")) == words
    [new] = save(tmp_path, new=patients(100, 5))
    said = command("predict", own, new, "--out", written := tmp_path / "p.csv").err
    for table in (pd.read_csv(written), nucfl.load(own).predict(new)):
        assert list(table)[:3] == ["row", "mrn", "outcome"]
        assert {tuple(row) for row in table.iloc[:, -3:].to_numpy()} == {words}
    command("audit", written, "--out", tmp_path / "audit")
    command("monitor", own, new)
    command("report", done.path)
    files = (own / name for name in ("report.html", "site.json", "monitor/report.html"))
    for text in (said, repr(nucfl.load(own)), *(path.read_text() for path in files)):
        assert all(word in text for word in words)
    assert federation["model_id"] in (done.path / "report.html").read_text()


def test_the_id_follows_all_that_decides_the_outputs_and_nothing_else(run):
    done = run({"decision.coverage": 0.8})
    weights, card = load_model(done.path / "model.safetensors")
    again = run({"decision.coverage": 0.8})
    files = (each.path / "model.safetensors" for each in (done, again))
    assert len({path.read_bytes() for path in files}) == 1

    def id_with(weights=weights, **changes):
        return identify(card.model_copy(update=changes), weights).identity.model_id

    assert id_with(scope={}, held_out=None, rows=1) == done.summary["identity"]["model_id"]
    moments = card.data_schema.moments[::-1]
    sites = {name: nucfl.load(done.path, name).card.identity for name in "ab"}
    ids = [
        id_with(),
        id_with({name: tensor + 1e-6 for name, tensor in weights.items()}),
        id_with(data_schema=card.data_schema.model_copy(update={"moments": moments})),
        id_with(calibrator_values={"temperature": [3.0]}),
        id_with(set_threshold=0.123),
        *(own.model_id for own in sites.values()),
    ]
    assert len(set(ids)) == len(ids)
    assert sites == {n: own.summary.identity for n, own in read_simulated_sites(done.path).items()}


@pytest.mark.parametrize(
    "folder, site, model_id",
    [
        ("run-1", None, "e647e033b8be"),
        ("ede32cb/run", None, "baa2ddbade32"),
        ("ede32cb/run", "south", "c0fc2c6a9654"),
        ("ede32cb/site", None, "cb7b2742a834"),
    ],
)
def test_a_released_model_gets_an_id_that_never_changes(folder, site, model_id, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    identity = nucfl.load(RELEASED / folder, site).card.identity
    assert (identity.model_id, identity.study) == (model_id, None)
    assert identity.outcome.startswith("label")


@pytest.mark.slow
def test_a_released_models_predictions_are_audited_and_its_export_names_it(command, tmp_path):
    onnx = pytest.importorskip("onnx")
    site = shutil.copytree(RELEASED / "ede32cb/site", tmp_path / "site")
    command("predict", site, RELEASED / "ede32cb/data/later.csv", "--out", tmp_path / "p.csv")
    command("audit", tmp_path / "p.csv", "--out", tmp_path / "audit")
    command("export", site, "--out", tmp_path / "m.onnx")
    facts = {
        each.key: json.loads(each.value) for each in onnx.load(tmp_path / "m.onnx").metadata_props
    }
    row = pd.read_csv(tmp_path / "p.csv").iloc[0]
    assert (facts["outcome"], facts["model_id"]) == (row.model_outcome, row.model_id)
