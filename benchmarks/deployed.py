"""Seconds a deployed round: nucfl beside a stock Flower app, three sites on this machine.

    python benchmarks/deployed.py

Both train the same MLP with FedAvg on the same rows, with one thread a site. The stock app is
spared TLS, authentication, a database, evaluation and calibration; nucfl has them all.
"""

import json
import os
import shutil
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

SITES = ("a", "b", "c")
ROWS = 600
EPOCHS = 5
ROUNDS = 5

STOCK_PROJECT = """\
[project]
name = "stock"
version = "1.0.0"

[tool.flwr.app]
publisher = "benchmark"

[tool.flwr.app.components]
serverapp = "deployed_stock:server"
clientapp = "deployed_stock:client"

[tool.flwr.app.config]
rounds = 0
epochs = 0
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stop(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Processes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.log = folder / "log.txt"
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "BENCHMARK_FOLDER": str(folder),
            "OMP_NUM_THREADS": "1",
            "NUCFL_HOME": str(folder / "home"),
            "FLWR_HOME": str(folder / "flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }

    def start(self, command):
        with self.log.open("a") as log:
            process = psutil.Popen(
                command.split(), cwd=self.folder, env=self.environment, stdout=log, stderr=log
            )
        self.callback(stop, process)
        return process

    def run(self, command):
        if self.start(command).wait():
            sys.exit(f"{command} failed:\n{self.log.read_text()}")


def time_nucfl(folder):
    with Processes(folder) as processes:
        address = f"127.0.0.1:{free_port()}"
        processes.run(f"nucfl provision --server {address} --sites {','.join(SITES)} --out kits")
        for site in SITES:
            processes.start(
                f"nucfl client kits/{site} --data {site}.npz --device cpu --approve any"
            )
        processes.run(
            f"nucfl server kits/server --out run --set rounds={ROUNDS} --set data.holdout=0 "
            f"--set training.epochs={EPOCHS} --set data.test_source=test.npz "
            "--set posthoc.method=none"
        )
    rounds = [json.loads(line) for line in (folder / "run/rounds.jsonl").read_text().splitlines()]
    assert all(len(record["clients"]) == len(SITES) for record in rounds)
    return [record["seconds"] for record in rounds]


def time_stock(folder):
    control = free_port()
    # From Flower 1.40, stock nodes speak HTTP to the control port instead of gRPC to their own.
    speaks_grpc = version("flwr").startswith("1.39.")
    fleet = f"127.0.0.1:{free_port() if speaks_grpc else control}"
    option = f"--fleet-api-address {fleet}" if speaks_grpc else ""
    (folder / "flwr").mkdir()
    (folder / "flwr/config.toml").write_text(
        f'[superlink]\ndefault = "here"\n'
        f'[superlink.here]\naddress = "127.0.0.1:{control}"\ninsecure = true\n'
    )
    (folder / "app").mkdir()
    (folder / "app/pyproject.toml").write_text(STOCK_PROJECT)
    shutil.copy(Path(__file__).with_name("deployed_stock.py"), folder / "app")
    with Processes(folder) as processes:
        link = processes.start(f"flower-superlink --insecure {option} --port {control}")
        while not any(connection.laddr.port == control for connection in link.net_connections()):
            time.sleep(0.2)
        for site in SITES:
            processes.start(
                f"flower-supernode --insecure --superlink {fleet} --port {free_port()} "
                f"--node-config site='{site}'"
            )
        processes.run(
            f"flwr run app here --stream --run-config rounds={ROUNDS} --run-config epochs={EPOCHS}"
        )
        trained = folder / "stock.trained"
        if not trained.exists() or len(trained.read_text().split()) != ROUNDS * len(SITES):
            sys.exit(f"The stock app did not train every round:\n{processes.log.read_text()}")
    return json.loads((folder / "stock.json").read_text())


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for site in (*SITES, "test"):
            pixels = rng.integers(256, size=(ROWS, 28, 28), dtype=np.uint8)
            np.savez(folder / f"{site}.npz", x=pixels, y=rng.integers(10, size=ROWS))
        # The first round loads and warms things up, on both sides.
        ours, stock = (statistics.median(run(folder)[1:]) for run in (time_nucfl, time_stock))
    print(f"Deployed round, {len(SITES)} sites, MLP, {ROWS} rows a site, {EPOCHS} epochs")
    print(f"stock Flower {stock:.2f} s, nucfl {ours:.2f} s: {stock / ours:.1f}x faster")


if __name__ == "__main__":
    main()
