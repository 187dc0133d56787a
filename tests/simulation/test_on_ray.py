import ipaddress
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

STATEFUL = {"strategy.name": "scaffold", "model.name": "toys:normed"}


def listening():
    addresses = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, psutil.ZombieProcess):
            sockets = process.net_connections()
            addresses |= {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
    return {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in addresses}


def test_ray_gives_the_same_weights_as_inline_and_listens_on_loopback(run):
    addresses = set()
    started = run({**STATEFUL, "rounds": 1})
    on_ray = run(
        STATEFUL, started.path, "ray", resume=True, on_round=lambda _: addresses.update(listening())
    )
    assert np.array_equal(on_ray.vector, run(STATEFUL).vector)
    assert not on_ray.summary["notes"]
    assert addresses and all(address.is_loopback for address in addresses)


@pytest.mark.slow
def test_a_worker_that_dies_costs_only_its_sites_update(run, rows):
    sites = [rows("x", 32), rows("y", 48), rows("ill", 7)]
    settings = {
        "rounds": 2,
        "data": {"sites": sites, "holdout": 0, "test": 0},
        "calibration": {"loss": "toys:fails_on_seven_rows", "how": "exit"},
    }
    for line in run(settings, engine="ray").history:
        assert list(line["clients"]) == ["x", "y"] and "Ray worker" in line["left_out"]["ill"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def cluster(tmp_path):
    """Two Ray nodes of one CPU, each with a working folder of its own."""
    port, nodes = free_port(), []
    start = [str(Path(sys.executable).with_name("ray")), "start", "--block", "--num-cpus=1"]
    start += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
    environment = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        roles = {
            "head": ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={temp}"],
            "other": [f"--address=127.0.0.1:{port}"],
        }
        roles["head"] += ["--disable-usage-stats", "--ray-client-server-port=" + str(free_port())]
        try:
            for name, role in roles.items():
                (folder := tmp_path / name).mkdir()
                with (folder / "log").open("w") as log:
                    options = {"stdout": log, "stderr": log, "cwd": folder}
                    nodes.append(
                        psutil.Popen(
                            start + role, env=environment | {"PYTHONUNBUFFERED": "1"}, **options
                        )
                    )
                deadline = time.monotonic() + 120
                while "Ray runtime started" not in (text := (folder / "log").read_text()):
                    assert time.monotonic() < deadline and nodes[-1].poll() is None, text
                    time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            for process in [p for node in nodes for p in (node, *node.children(recursive=True))]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.slow
def test_data_and_state_reach_two_nodes_that_share_no_folder(
    run, base, cluster, tmp_path, monkeypatch
):
    settings = {**STATEFUL, "calibration.loss": "toys:notes_its_folder"}
    monkeypatch.chdir(tmp_path)
    inline = run(settings)

    def remove_the_files(record):
        for path in base["data"]["sites"]:
            Path(path).unlink(missing_ok=True)

    spread = run(settings, engine="ray", ray_address=cluster, on_round=remove_the_files)
    assert np.array_equal(spread.vector, inline.vector) and not spread.summary["notes"]
    assert all((tmp_path / node / "trained-here").exists() for node in ("head", "other"))
