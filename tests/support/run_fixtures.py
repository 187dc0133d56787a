"""Fixtures that run a small federation of three sites."""

import itertools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from real_sites import RealSites
from safetensors.numpy import load_file

from nucfl.config.values import merge_config, nest_keys
from nucfl.engines.launch import Simulation, launch
from nucfl.runs.events import RoundFinished
from nucfl.study.config import load_config


def write_rows(path, count, seed, spread=1.5):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(count) % 3)
    np.savez(path, x=(spread * np.eye(3, 4)[y] + rng.normal(size=(count, 4))).astype("f4"), y=y)
    return str(path)


@dataclass
class Run:
    path: Path
    summary: dict

    @property
    def weights(self):
        return load_file(self.path / "model.safetensors")

    @property
    def vector(self):
        return np.concatenate([value.ravel() for _, value in sorted(self.weights.items())])

    @property
    def history(self):
        return list(map(json.loads, (self.path / "rounds.jsonl").read_text().splitlines()))


@pytest.fixture
def rows(tmp_path):
    return lambda name, count, seed=0, **more: write_rows(
        tmp_path / f"{name}.npz", count, seed, **more
    )


@pytest.fixture
def base(rows):
    return {
        "rounds": 3,
        "data": {"sites": [rows("a", 60, 1), rows("b", 90, 2), rows("c", 40, 3)], "holdout": 0.2},
        "model": {"name": "toys:small"},
        "training": {"epochs": 2, "batch_size": 16, "lr": 0.05, "device": "cpu"},
        "privacy": {"min_rows": 1},  # these sites are tiny, and the floors have tests of their own
    }


@pytest.fixture
def run(tmp_path, base):
    """`engine` may also be RealSites. `on_round` gets each round's record as a dict."""
    numbers = itertools.count()

    def go(changes=None, out=None, engine="inline", resume=False, on_round=None, ray_address=None):
        def listen(event):
            if on_round and isinstance(event, RoundFinished):
                on_round(event.record.model_dump())

        out = out or tmp_path / f"run{next(numbers)}"
        config = load_config(merge_config(base, nest_keys(changes or {})))
        if isinstance(engine, RealSites):
            finished = engine.launch(config, out, resume, [listen])
        else:
            finished = launch(config, Simulation(engine, ray_address), out, resume, [listen], False)
        return Run(out, finished.summary.model_dump())

    return go


@pytest.fixture
def real_sites(tmp_path, base):
    """Starts the sites of `base`, or those at the given paths, as `nucfl client` would."""
    return lambda paths=None: RealSites(paths or base["data"]["sites"], tmp_path / "state")


@pytest.fixture
def stock_ray(tmp_path, monkeypatch):
    """Keeps a Ray that nucfl does not start on loopback, and apart from every other Ray."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file, Ray asks the cloud's metadata service where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("cluster_name: test")
    monkeypatch.setenv("HOME", str(tmp_path))
    # A cluster leaves its address in this folder, and Flower's Ray waits on it even once it is
    # dead. tmp_path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield
