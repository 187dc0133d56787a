import ctypes
import ipaddress
import os
import platform
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from nucfl.engines import blocks
from nucfl.engines.ray_grid import RayGrid, plan_ray_workers
from nucfl.engines.ray_start import start_ray
from nucfl.errors import InputError

STATEFUL = {"strategy.name": "scaffold", "model.name": "toys:normed"}


def from_each_process(read):
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, psutil.ZombieProcess):
            yield read(process)


def listening():
    sockets = [c for each in from_each_process(psutil.Process.net_connections) for c in each]
    addresses = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
    return {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in addresses}


def record_block_sizes(monkeypatch):
    def make(block, messages, updates, true=blocks.Block.__init__):
        sizes.append(len(messages))
        true(block, messages, updates)

    sizes = []
    monkeypatch.setattr(blocks.Block, "__init__", make)
    return sizes


@pytest.mark.slow
def test_blocks_give_the_same_weights_on_any_workers_as_sites_one_by_one(run, rows, monkeypatch):
    data = {"sites": [], "source": rows("all", 1500), "clients": 50, "partition": "iid"}
    settings = {**STATEFUL, "data": data, "rounds": 2, "training.epochs": 1}
    sizes = record_block_sizes(monkeypatch)
    inline = run(settings)
    assert sizes == ([3] * 16 + [2]) * 2
    monkeypatch.undo()
    assert np.array_equal(run(settings, engine="ray").vector, inline.vector)

    monkeypatch.setattr(blocks, "block_size", lambda updates: 1)
    singly = run(settings)
    np.testing.assert_allclose(inline.vector, singly.vector, rtol=0, atol=1e-6)
    for ours, theirs in zip(inline.history, singly.history, strict=True):
        assert ours["metrics"]["count"] == theirs["metrics"]["count"]
        for key in ("bytes_sent", "bytes_received"):
            assert ours[key] == theirs[key]
        for name, site in theirs["clients"].items():
            assert ours["clients"][name] == pytest.approx(site, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "expected"), [(268, [2] * 16), (267, [])])
def test_a_large_model_is_not_summed_in_blocks(run, rows, monkeypatch, limit, expected):
    sizes = record_block_sizes(monkeypatch)
    monkeypatch.setattr(blocks, "_MOST_MODEL_BYTES", limit)  # the model has 67 float32 weights
    data = {"sites": [], "source": rows("all", 640), "clients": 32, "partition": "iid"}
    run({"data": data, "rounds": 1, "training.epochs": 1})
    assert sizes == expected


@pytest.mark.slow
@pytest.mark.parametrize("how", ["nan", "raise"])
def test_a_failing_site_costs_its_block_nothing(run, rows, monkeypatch, how):
    sites = [rows(f"s{index:02}", 8, index) for index in range(35)]
    settings = {
        "rounds": 1,
        "data": {"sites": [*sites, rows("ill", 7)], "holdout": 0, "test": 0},
        "calibration": {"loss": "toys:fails_on_seven_rows", "how": how},
    }
    blocked = run(settings)
    assert list(blocked.history[0]["left_out"]) == ["ill"]
    assert len(blocked.history[0]["clients"]) == 35
    monkeypatch.setattr(blocks, "block_size", lambda updates: 1)
    np.testing.assert_allclose(blocked.vector, run(settings).vector, rtol=0, atol=1e-7)


def test_a_run_reaches_the_start_of_ray_before_it_loads_pytorch(tmp_path):
    script = (
        "import sys, nucfl.cli, nucfl.engines.launch as engine\n"
        "engine.start_ray = lambda *_, **__: sys.exit(10 + ('torch' in sys.modules))\n"
        "nucfl.cli.main(['run', '--engine=ray'])"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 10


@pytest.mark.slow
@pytest.mark.oldest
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
@pytest.mark.oldest
def test_the_site_of_a_killed_worker_runs_again_to_the_same_weights(run, tmp_path, caplog):
    marker = tmp_path / "marker"
    settings = {
        **STATEFUL,
        "calibration": {"loss": "toys:ends_its_process_once", "marker": str(marker)},
    }
    on_ray = run(
        settings, engine="ray", on_round=lambda line: line["round"] == 1 and marker.touch()
    )
    assert not marker.exists() and "runs again" in caplog.text
    assert np.array_equal(on_ray.vector, run(settings).vector)


@pytest.mark.slow
def test_nothing_outlives_a_driver_that_is_killed():
    script = "from nucfl.engines.ray_start import start_ray\nwith start_ray(None): input('up\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as driver:
        assert driver.stdout.readline() == b"up\n"
        processes = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    _, left = psutil.wait_procs(processes, timeout=10)
    assert len(processes) > 3 and all(each.status() == psutil.STATUS_ZOMBIE for each in left)


@pytest.mark.slow
def test_a_site_that_ends_every_worker_is_left_out(run, rows):
    sites = [rows("x", 32), rows("y", 48, 1), rows("ill", 7)]
    settings = {
        "rounds": 1,
        "data": {"sites": sites, "holdout": 0, "test": 0},
        "calibration": {"loss": "toys:fails_on_seven_rows", "how": "exit"},
    }
    [line] = run(settings, engine="ray").history
    assert list(line["clients"]) == ["x", "y"] and "Ray worker" in line["left_out"]["ill"]


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs malloc_trim")
def test_memory_levels_off_with_100_sites_and_10_a_round(run, tmp_path):
    rng = np.random.default_rng(0)
    wide = tmp_path / "wide.npz"  # 1,000 columns make the MLP 1 MB
    np.savez(wide, x=rng.normal(size=(1000, 1000)).astype("f4"), y=np.arange(1000) % 3)
    settings = {
        "rounds": 120,
        "data": {"sites": [], "source": str(wide), "clients": 100, "partition": "iid"},
        "model.name": "mlp",
        "strategy.fraction": 0.1,
        "training.epochs": 1,
        "training.keep": "last",  # or all 100 sites would judge every round
        "calibration.weight": "cosine",
        "evaluation.every": 0,
    }
    early, late = range(20, 41, 2), range(100, 121, 2)
    held = {}

    def measure(record):
        if record["round"] in (*early, *late):
            ctypes.CDLL(None).malloc_trim(0)  # the allocator keeps up to 450 MB of free space
            held[record["round"]] = sum(from_each_process(lambda p: p.memory_full_info().uss))

    run(settings, engine="ray", on_round=measure)
    # Some free space outlasts a trim, so compare floors. Keeping the replies would add 800 MB.
    assert min(held[r] for r in late) - min(held[r] for r in early) < 200e6


TWO_NODES = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for folder in sys.argv[1:]:
    os.mkdir(folder)
    os.chdir(folder)
    cluster.add_node(num_cpus=1, num_gpus=1, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(tmp_path, stock_ray):
    """Two Ray nodes of one CPU and a pretended GPU, each with a working folder of its own."""
    command = [sys.executable, "-c", TWO_NODES, tmp_path / "head", tmp_path / "other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:
        address = ray.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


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

    # A run begins on the first worker that is ready, and this one could end before the second is.
    def start_and_wait(grid, start=RayGrid._start_worker):
        worker = start(grid)
        grid._ray.get(worker.starting)
        return replace(worker, starting=None)

    monkeypatch.setattr(RayGrid, "_start_worker", start_and_wait)
    spread = run(settings, engine="ray", ray_address=cluster, on_round=remove_the_files)
    assert np.array_equal(spread.vector, inline.vector) and not spread.summary["notes"]
    assert all((tmp_path / node / "trained-here").exists() for node in ("head", "other"))


@pytest.mark.slow
def test_a_cpu_that_another_job_holds_is_not_counted_on(run, cluster):
    import ray

    @ray.remote(num_cpus=1)
    class Busy:
        def start(self): ...

    with start_ray(cluster):
        busy = Busy.remote()
        ray.get(busy.start.remote())
        [line] = run({"rounds": 1}, engine="ray").history
    assert list(line["clients"]) == ["a", "b", "c"]


@pytest.mark.slow
def test_a_cluster_hides_no_gpu_from_workers_that_open_one_by_name(cluster):
    with start_ray(cluster) as ray:
        plan = plan_ray_workers("cuda:1", sampled=1, is_local=False)
        with closing(RayGrid([], None, plan, {})) as grid:
            call = grid._pool[0].actor.__ray_call__
            assert ray.get(call.remote(lambda _: os.environ.get("CUDA_VISIBLE_DEVICES"))) != ""


@pytest.mark.slow
@pytest.mark.parametrize("part", ["raylet", "ray_node"])
def test_the_death_of_rays_own_node_is_explained(tmp_path, part):
    settings = "rounds=500", "data.clients=1", "data.limit=200", "training.epochs=1"
    command = [sys.executable, "-m", "nucfl", "run", "--engine=ray", f"--out={tmp_path / 'run'}"]
    command += [f"--set={setting}" for setting in settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        assert any("Round 1/" in line for line in driver.stderr)
        family = psutil.Process(driver.pid).children(recursive=True)
        try:
            [victim] = [
                p for p in family if part in (p.name(), "".join(p.cmdline()).rpartition(".")[2])
            ]
            victim.kill()
            assert any("has died" in line and "--resume" in line for line in driver.stderr)
        finally:
            for process in (driver, *family):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_a_cluster_that_this_machine_cannot_join_is_bad_input(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Version mismatch: The cluster was started with Python 3.12")

    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read when ray is first imported
    monkeypatch.setattr("ray.init", refuse)
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        with pytest.raises(InputError, match=r"one of its nodes.*Python 3\.12"), start_ray(address):
            pass


@pytest.mark.slow
def test_sites_share_fewer_workers_after_memory_runs_out(run, tmp_path, caplog):
    loss = {"loss": "toys:runs_out_of_memory_once", "marker": str(tmp_path / "marker")}
    on_ray = run({"calibration": loss}, engine="ray")
    assert "Memory ran out" in caplog.text and not any(r.get("left_out") for r in on_ray.history)
    assert np.array_equal(on_ray.vector, run({"calibration": loss}).vector)
