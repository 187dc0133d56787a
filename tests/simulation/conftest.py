import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nucfl.config.values import merged, nested
from nucfl.engines.simulation import simulate
from nucfl.runs.folder import RunFolder
from nucfl.server.experiment import load_config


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
        return RunFolder(self.path).history()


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
    }


@pytest.fixture
def run(tmp_path, base):
    numbers = itertools.count()

    def go(changes=None, out=None, engine="inline", **options):
        out = out or tmp_path / f"run{next(numbers)}"
        config = load_config(merged(base, nested(changes or {})))
        return Run(out, simulate(config, out, engine, **options))

    return go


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
