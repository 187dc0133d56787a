"""The package as it leaves the checkout: a wheel, and `flwr run`."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_holds_all_that_a_run_needs(tmp_path, source):
    from hatchling.builders.wheel import WheelBuilder

    if source == "wheel":
        package = next(
            WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
        )
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", "."]
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options, package], cwd=tmp_path)
    script = (
        "import nucfl; print(nucfl.__file__); "
        "nucfl.run({'rounds': 1, 'training.epochs': 1}, 'out', 'inline')"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.startswith(str(tmp_path)) and (tmp_path / "out/report.html").exists()


@pytest.mark.oldest
def test_flwr_run_trains_one_site_a_supernode(tmp_path, stock_ray):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, control_port = a.getsockname()[1], b.getsockname()[1]
    home = str(tmp_path / "flwr")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": home,
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "FLWR_LOCAL_CONTROL_API_PORT": str(control_port),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_ADDRESS": "local",
    }
    settings = f"out='{tmp_path / 'out'}' set='rounds=2 strategy.name=scaffold'"
    command = ["flwr", "run", str(ROOT), "--stream", "--run-config", settings]
    command += ["--federation-config", "num-supernodes=3"]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    finally:
        # Flower leaves its SuperLink running. Only those that this test started have this home.
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FLWR_HOME") == home:
                    process.kill()
    assert (tmp_path / "out/report.html").exists(), done.stdout + done.stderr
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert len(summary["sites"]) == 3 and not summary["notes"] and summary["raw"]["accuracy"] > 0.5
