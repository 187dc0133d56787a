"""`make test-arm`: a site on an emulated 64-bit ARM processor, beside x86 sites and server."""

import os
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

PYTHON = os.environ.get("NUCFL_ARM_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="make test-arm sets up the emulator")


def test_an_arm_site_trains_under_masks_and_keeps_its_own_model(deployed, monkeypatch):
    monkeypatch.setattr("processes.PATIENCE", 1800)
    script = "import platform as p; print(p.machine(), p.python_version())"
    machine = subprocess.check_output([PYTHON, "-c", script], text=True)
    assert machine.startswith("aarch64")
    options = "--approve", "any", "--allow", "held_model:small", "--out", "own"
    arm = deployed.start([PYTHON, "-m", "nucfl", "client", "kits/a", "--data", "a.npz", *options])
    arm.says("Waiting for")
    sites = [arm, deployed.site("b"), deployed.site("c")]
    for process in (deployed.server("strategy.timeout=1200"), *sites):
        process.exits_with(0)
    assert deployed.taking_part() == ["abc"] * 4 and "masked" in deployed.sent("a")
    assert (deployed.folder / "own/report.html").exists()
    deployed.assert_same_as_simulation()
    real, simulated = (
        load_file(deployed.folder / r / "model.safetensors") for r in ("run", "simulated")
    )
    gap = max(np.abs(real[name] - simulated[name]).max() for name in real)
    print(f"\n{machine.strip()}: the weights are within {gap:.1g} of a simulation's.")
