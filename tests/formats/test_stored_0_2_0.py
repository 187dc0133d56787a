"""What 0.2.0 stored opens whole. README.md describes the samples."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from real_sites import RealSites
from record_samples import COMMON, DEFAULT, PRIVATE, SITES, default_sites, weights_of

import nucfl
from nucfl.use.monitor import monitor_file
from nucfl.use.predict.output import predict_file

PATHS = [f"data/{name}.csv" for name in SITES]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.2.0"), tmp_path / "samples"))


@pytest.fixture
def base():
    return COMMON


@pytest.mark.parametrize(
    ("expected", "model", "rows"),
    [
        ("run", "run", "new"),
        ("site", "site", "new"),
        *((name, f"models/{name}.safetensors", name) for name in ("classes", "time", "findings")),
    ],
)
def test_a_model_gives_the_same_predictions(expected, model, rows):
    predict_file(Path(model), Path(f"data/{rows}.csv"), Path("now.csv"), [])
    before = pd.read_csv(f"expected/{expected}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[before.columns], before, atol=1e-5)


def test_a_simulated_site_keeps_its_own_model():
    risks = nucfl.load("run", "south").predict_proba("data/new.csv")[:, 0]
    assert risks == pytest.approx(pd.read_csv("expected/run-south.csv")["p_ill"], abs=1e-5)


@pytest.mark.slow
def test_a_finished_run_goes_on():
    nucfl.run({"rounds": 6}, "run", "inline", resume=True)
    assert weights_of("run") == pytest.approx(np.loadtxt("expected/run-resumed.txt"), abs=1e-5)


def test_a_monitors_history_counts_no_row_twice():
    stored = json.loads(Path("site/monitor/monitor.json").read_text())["rows_so_far"]
    for name, added in {"new": 0, "later": 80}.items():
        found = monitor_file(Path("site"), Path(f"data/{name}.csv"), None, None, [])[0]
        assert found.rows_so_far == stored + added


@pytest.mark.slow
def test_real_sites_resume_to_the_unbroken_weights_on_their_stored_approval(run):
    sites = default_sites(PATHS, "default", approve=None)
    result = run(DEFAULT | {"strategy.timeout": 1}, Path("default/run"), sites, resume=True)
    assert result.vector == pytest.approx(np.loadtxt("expected/default.txt"), abs=1e-6)


@pytest.mark.slow
def test_a_withdrawal_is_held_against_the_stored_record_of_differences(run):
    pd.read_csv(PATHS[0])[1:].to_csv(PATHS[0], index=False)
    result = run(DEFAULT, engine=default_sites(PATHS, "default", approve="any"))
    stored = json.loads(Path("default/run/rounds.jsonl").read_text().splitlines()[0])
    before, now = (line["clients"]["north"]["examples"] for line in (stored, result.history[0]))
    assert now <= before - 5


@pytest.mark.slow
def test_a_private_run_resumes_within_its_budget_which_then_stays_spent(run, monkeypatch):
    monkeypatch.setenv("NUCFL_HOME", str(Path("private/home").resolve()))
    sites = RealSites(PATHS[:2], Path("private/state"))
    for name in SITES[:2]:
        sites.start(name, epsilon=2)
    assert len(run(PRIVATE, Path("private/run"), sites, resume=True).history) == 3
    with pytest.raises(nucfl.InputError, match="privacy budget"):
        run(PRIVATE | {"privacy.epsilon": 1}, engine=sites)
