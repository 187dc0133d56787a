"""What `make test-gpu` runs: $NUCFL_TEST_DEVICE against the CPU.

Without that variable the CPU stands in for the GPU, which checks only that these tests work.
"""

import itertools
import json
import os
import tempfile
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tiny_backbones import write_manifest
from torch.nn.modules.module import register_module_forward_hook

from nucfl.engines.launch import Simulation, launch
from nucfl.runtime.devices import choose_device, has_mixed_precision
from nucfl.strategies.algorithms import ALGORITHMS
from nucfl.study.config import load_config

DEVICE = os.environ.get("NUCFL_TEST_DEVICE", "cpu")
NAMES = list(ALGORITHMS) if "NUCFL_TEST_DEVICE" in os.environ else ["scaffold"]
# cuDNN convolves with 10-bit mantissas, which moves an update by a few percent.
TOLERANCE = 0.15
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def device():
    return choose_device(DEVICE)  # a missing GPU is a failure, never a skip


@pytest.fixture
def train(tmp_path):
    numbers = itertools.count()

    def run(on, engine="inline", **changes):
        out, outputs = tmp_path / str(next(numbers)), set()
        convolved_on = set()

        def note(layer, inputs, output):
            if isinstance(layer, torch.nn.Conv2d):
                convolved_on.add(output.device.type)
            if torch.is_grad_enabled() and isinstance(layer, torch.nn.Linear):
                outputs.add((output.device.type, output.dtype))

        settings = {
            "rounds": 2,
            "data": {"limit": 300, "clients": 3, "share": "samples"},
            "model.name": "cnn",
            "training": {"epochs": 1, "batch_size": 32, "device": on},
        }
        with register_module_forward_hook(note):
            launch(load_config(settings | changes), Simulation(engine), out, with_report=False)
        arrays = load_file(out / "model.safetensors")
        lines = (out / "rounds.jsonl").read_text().splitlines()
        return SimpleNamespace(
            weights=np.concatenate([arrays[name].ravel() for name in sorted(arrays)]),
            outputs=outputs,
            convolved_on=convolved_on,
            seconds=json.loads(lines[-1])["seconds"],
        )

    return run


def error_of(found, expected, start):
    """Their distance, as a share of how far training moved the weights."""
    moved = np.linalg.norm(expected.weights - start.weights)
    return np.linalg.norm(found.weights - expected.weights) / moved


@pytest.fixture
def untrained(train):
    return train("cpu", rounds=1, **{"training.lr": 1e-30})


@pytest.mark.parametrize("name", NAMES)
def test_each_algorithm_agrees_with_the_cpu_and_repeats_exactly(train, untrained, device, name):
    found, again, expected = (
        train(on, **{"strategy.name": name}) for on in (DEVICE, DEVICE, "cpu")
    )
    assert (device.type, torch.float32) in found.outputs
    assert error_of(found, expected, untrained) < TOLERANCE
    assert np.array_equal(found.weights, again.weights)


def test_mixed_precision_stays_near_full_precision(train, untrained, device):
    found = train(DEVICE, **{"training.mixed_precision": True})
    dtype = torch.bfloat16 if has_mixed_precision(device) else torch.float32
    assert found.outputs == {(device.type, dtype)}
    assert error_of(found, train("cpu"), untrained) < 0.3


def test_private_training_agrees_with_the_cpu_under_the_same_noise(train, device, monkeypatch):
    monkeypatch.setattr("nucfl.privacy.dp.noise.secrets", SimpleNamespace(token_bytes=bytes))
    # The scaling sums get their noise from OpenDP, which takes no seed.
    monkeypatch.setattr("nucfl.privacy.dp.site.noised", lambda cells, deviation: cells)
    private = {
        "privacy.epsilon": 50,  # so little noise that a wrong gradient would show
        "data.classes": list("0123456789"),
        "data.bounds": {"*": [0, 16]},
        "data.share": "none",
        "model.name": "mlp",
        "calibration.loss": "none",
        "posthoc.method": "none",
    }
    found, expected = train(DEVICE, **private), train("cpu", **private)
    start = train("cpu", **private, **{"training.lr": 1e-30})
    assert found.outputs == {(device.type, torch.float32)}
    assert error_of(found, expected, start) < 0.01


@pytest.mark.parametrize("finetune", [False, True])
def test_a_backbone_agrees_with_the_cpu(train, device, resnet, tmp_path, monkeypatch, finetune):
    sites = [write_manifest(tmp_path, name, 20, seed) for seed, name in enumerate("ab")]
    model = {"backbone": str(resnet), "finetune": finetune}
    changes = {"data": {"sites": sites, "image": "file"}, "model": model, "model.name": "linear"}

    def train_afresh(on, **more):
        monkeypatch.setenv("NUCFL_CACHE", tempfile.mkdtemp(dir=tmp_path))  # no cached features
        return train(on, **changes, **more)

    found, start = train_afresh(DEVICE), train_afresh("cpu", **{"training.lr": 1e-30})
    assert found.convolved_on >= {device.type}
    assert error_of(found, train_afresh("cpu"), start) < TOLERANCE


def test_ray_workers_share_the_device(train, untrained):
    if DEVICE == "cpu" or not find_spec("ray"):
        pytest.skip("tests/simulation has Ray on the CPU")
    expected = train(DEVICE, **{"strategy.name": "scaffold"})
    for name in {DEVICE, "cuda:0" if DEVICE == "cuda" else DEVICE}:
        found = train(name, "ray", **{"strategy.name": "scaffold"})
        assert error_of(found, expected, untrained) < 1e-3


@pytest.mark.parametrize("mixed", [False] if DEVICE == "cpu" else [False, True])
def test_resnet34_trains_and_its_round_is_timed(train, tmp_path, mixed):
    rows = 4 if DEVICE == "cpu" else 10_000
    images = np.random.default_rng(0).integers(0, 256, (rows, 32, 32, 3), np.uint8)
    np.savez(path := tmp_path / "images.npz", x=images, y=np.arange(rows) % 2)
    data = {"source": str(path), "clients": 2, "partition": "iid", "holdout": 0, "test": 0}
    training = {"epochs": 1, "device": DEVICE, "mixed_precision": mixed}
    changes = {"model.name": "resnet34", "calibration.loss": "none"}
    found = train(DEVICE, data=data, training=training, **changes)
    assert np.isfinite(found.weights).all()
    print(f"\nResNet-34 on {DEVICE}, mixed precision {mixed}: {found.seconds:.2f} s a round")
    print(f"of {rows:,} images of 32x32 at 2 sites, with the checkpoint")
