"""A release split repeated patients and copies as rows, and its runs resume with that split."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from real_sites import RealSites
from record_samples import weights_of

import nucfl
from nucfl.study.config import config_for_resume


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("ede32cb-visits"), tmp_path / "s"))


@pytest.mark.slow
def test_a_simulation_resumes_with_its_own_split_and_inputs():
    nucfl.run({"rounds": 3}, "simulated", "inline", resume=True)
    assert weights_of("simulated") == pytest.approx(np.loadtxt("simulated-resumed.txt"), abs=1e-5)
    nucfl.run({"rounds": 4}, "simulated", "inline", resume=True)


def test_real_sites_resume_with_their_own_split_and_inputs():
    sites = RealSites(["data/north.csv", "data/south.csv"], Path("state"))
    for name in sites.paths:
        sites.start(name, min_rows=5)
    sites.launch(config_for_resume(Path("real"), {"rounds": 3}), Path("real"), resume=True)
    assert weights_of("real") == pytest.approx(np.loadtxt("real-resumed.txt"), abs=1e-5)


def test_a_resume_cannot_take_up_groups():
    with pytest.raises(nucfl.InputError, match=r"data\.group was 'none'"):
        config_for_resume(Path("real"), {"data.group": "mrn"})
