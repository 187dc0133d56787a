"""run-1 was written by format 1, from the rows below. Never write it again: add a run-2."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import nucfl
from nucfl.report import write_report
from nucfl.runs.folder import RunFolder

STORED = Path(__file__).with_name("run-1")


def write_sites(folder):
    for site, count in (("north", 80), ("south", 50)):
        lines = [
            f"{20 + i * 7 % 40},{'abc'[i % 3]},{'ill' if i * 7 % 40 + i % 11 > 24 else 'well'}"
            for i in range(count)
        ]
        (folder / f"{site}.csv").write_text("\n".join(["age,ward,label", *lines]))
    return [str(folder / "north.csv"), str(folder / "south.csv")]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def test_a_stored_model_predicts_as_it_did(stored, tmp_path):
    probs = nucfl.load(stored).predict_proba(write_sites(tmp_path)[1])
    assert probs[:, 0] == pytest.approx(np.loadtxt(stored / "south-p-ill.txt"), abs=1e-5)


def test_a_stored_run_gets_its_report(stored):
    assert "north" in write_report(stored).read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_stored_checkpoint_resumes_to_the_weights_that_its_release_reached(stored, tmp_path):
    before = RunFolder(stored).history()
    changes = {"rounds": 4, "data.sites": write_sites(tmp_path)}
    summary = nucfl.run(changes, stored, "inline", resume=True)
    assert summary["rounds"] == 4 and not any("state" in note for note in summary["notes"])
    assert RunFolder(stored).config_values()["posthoc"]["shrink"] is False
    assert RunFolder(stored).history()[0] == before[0]
    weights = sorted(load_file(stored / "model.safetensors").items())
    reached = np.loadtxt(STORED.with_name("run-1-resumed.txt"))
    assert np.concatenate([w.ravel() for _, w in weights]) == pytest.approx(reached, abs=1e-6)


def test_a_newer_format_is_refused_by_name(stored):
    path = stored / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'format\\": 1', b'format\\": 9', 1))
    with pytest.raises(nucfl.InputError, match="has format 9"):
        nucfl.load(stored)


@pytest.mark.slow
def test_tiny_simulated_sites_keep_their_columns_of_numbers(tmp_path):
    data = {"source": write_sites(tmp_path)[0], "clients": 20, "partition": "iid"}
    summary = nucfl.run({"rounds": 1, "data": data}, tmp_path / "run", "inline")
    schema = nucfl.load(summary["out"]).card.data_schema
    assert (schema.columns[0].kind, schema.moments[0].count) == ("number", schema.rows)
