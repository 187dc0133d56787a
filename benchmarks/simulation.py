"""nucfl on Ray beside a stock Flower app and a bare loop.

Usage: python benchmarks/simulation.py [A] [B] [C] [scale] [memory] [startup]
Each contestant runs in a new process. A figure is the median round, without the first.
"""

import logging
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, Workload

import nucfl
from nucfl.config.sections import SIMILARITIES

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")
logging.getLogger("nucfl").setLevel(logging.ERROR)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def product_seconds(config):
    from nucfl.engines.launch import launch
    from nucfl.engines.simulation import Simulation
    from nucfl.runs.folder import RunFolder
    from nucfl.server.experiment import load_config

    with tempfile.TemporaryDirectory() as folder:
        launch(load_config(config), Simulation("ray"), Path(folder, "run"), with_report=False)
        return [record.seconds for record in RunFolder(Path(folder, "run")).history()[1:]]


def medians(configs):
    from nucfl.engines.ray_start import start_ray

    with start_ray(None):
        return [statistics.median(product_seconds(config)) for config in configs]


def rounds(name):
    import bare_loop
    import stock_flower

    workload = WORKLOADS[name]
    weights = SIMILARITIES if name != "C" else ()
    penalties = [{"calibration.loss": "dca", "calibration.weight": weight} for weight in weights]
    configs = [workload.config(**changes) for changes in [{}, *penalties]]
    ours, *with_nucfl = apart(medians, configs)
    stock = statistics.median(apart(stock_flower.round_seconds, workload))
    bare = statistics.median(apart(bare_loop.round_seconds, workload))
    print(
        f"{name}: nucfl {ours:.2f} s; stock Flower {stock:.2f} s ({stock / ours:.2f}x ours); "
        f"bare loop {bare:.2f} s (ours is {ours / bare:.2f}x)",
        flush=True,
    )
    for weight, seconds in zip(weights, with_nucfl, strict=True):
        print(f"{name}: with {weight} {seconds:.2f} s ({seconds / ours - 1:+.0%})", flush=True)


def scale():
    few, many = apart(medians, [Workload("mlp", n, 40 * n, 1, 3).config() for n in (100, 1000)])
    print(f"scale: 100 sites {few:.2f} s; 1,000 sites {many:.2f} s ({many / few:.1f}x)", flush=True)


def server_peak(sites):
    with tempfile.TemporaryDirectory() as folder:
        # What the rows hold has no bearing on the server's memory, so they are few and small.
        images = np.random.default_rng(0).integers(0, 256, (2 * sites, 8, 8, 3), np.uint8)
        np.savez(path := Path(folder, "rows.npz"), x=images, y=np.arange(2 * sites) % 10)
        data = {"source": str(path), "clients": sites, "partition": "iid", "holdout": 0, "test": 0}
        training = {"epochs": 1, "device": "cpu"}
        product_seconds({"rounds": 2, "data": data, "model.name": "resnet34", "training": training})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    few, many = apart(server_peak, 5), apart(server_peak, 50)
    print(f"memory: 5 sites {few:.0f} MB; 50 sites {many:.0f} MB ({many / few:.2f}x)", flush=True)


def startup():
    for arguments in (["--help"], ["run", "--set", "strategy.mu=1"]):
        seconds = []
        for _ in range(9):
            started = time.monotonic()
            subprocess.run([sys.executable, "-m", nucfl.__name__, *arguments], capture_output=True)
            seconds.append(time.monotonic() - started)
        print(
            f"startup: nucfl {' '.join(arguments)} {statistics.median(seconds):.2f} s", flush=True
        )


if __name__ == "__main__":
    others = {"scale": scale, "memory": memory, "startup": startup}
    for name in sys.argv[1:] or [*WORKLOADS, *others]:
        if name in WORKLOADS:
            rounds(name)
        elif name in others:
            others[name]()
        else:
            sys.exit(__doc__)
