"""Every ratio of docs/speed.md's simulations, in one run. Each contestant gets a new process."""

import argparse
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
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import bare_loop
import numpy as np
import overhead
import pfl_research
import stock_flower
import traffic
import waiting
from product import median_rounds
from workloads import WORKLOADS, Workload

from nucfl.runtime import usable_cpus

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")
logging.getLogger("nucfl").setLevel(logging.ERROR)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def alternate(options, *contestants):
    """Each one's median. They take turns, so that a drift in the machine's speed hits all."""
    turns = [[measure() for measure in contestants] for _ in range(1 if options.short else 3)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def peers(name, options):
    if find_spec("pfl") is None:
        sys.exit("This needs pfl-research. In nucfl's folder, run pip install '.[benchmark]'.")
    workload = WORKLOADS[name]
    ours, pfl, floor = alternate(
        options,
        lambda: apart(median_rounds, [workload.config()])[0],
        lambda: statistics.median(pfl_research.round_seconds(workload, usable_cpus())),
        lambda: statistics.median(bare_loop.round_seconds(workload)),
    )
    yield f"{name}: nucfl {ours:.2f} s, pfl-research {pfl:.2f} s: {pfl / ours:.2f}x"
    yield f"{name}: bare loop {floor:.2f} s, which is {pfl / floor:.2f}x pfl-research"
    if not options.short:
        stock = statistics.median(apart(stock_flower.round_seconds, replace(workload, rounds=2)))
        yield f"{name}: stock Flower {stock:.2f} s: {stock / ours:.2f}x"


def penalty(options):
    for weight, cost in overhead.costs(WORKLOADS["A"], 5 if options.short else 15).items():
        yield f"NUCFL on A with {weight}: {cost:+.0%}"


def eight_bits(options):
    for masks in (False, "updates"):
        yield apart(traffic.compare, "fedavg", masks, [0])


def timed(title, measure, options):
    yield f"{title}: {alternate(options, measure)[0]:.3g} s"


def rounds_against_commit(options):
    with waiting.checkouts(options.against) as folders:
        for name in ("A", "C"):
            config = WORKLOADS[name].config(rounds=5)
            timers = (partial(waiting.round_seconds, folder, config) for folder in folders)
            before, now = alternate(options, *timers)
            there = f"{before:.3g} s at {options.against}"
            yield f"A round of {name}: {now:.3g} s, and {there}: {before / now:.2f}x"


def sampled(options):
    few = Workload("mlp", sites=100, rows=600, epochs=5, rounds=7)
    many = replace(few, sites=10_000, rows=60_000).config(**{"strategy.fraction": 0.01})
    few, many = apart(median_rounds, [few.config(), many])
    yield f"100 of 10,000 sites {many:.2f} s, 100 of 100 {few:.2f} s: {many / few:.2f}x as long"


def server_peak(sites):
    with tempfile.TemporaryDirectory() as folder:
        # What the rows hold has no bearing on the server's memory, so they are few and small.
        images = np.random.default_rng(0).integers(0, 256, (2 * sites, 8, 8, 3), np.uint8)
        np.savez(path := Path(folder, "rows.npz"), x=images, y=np.arange(2 * sites) % 10)
        data = {"source": str(path), "clients": sites, "partition": "iid", "holdout": 0, "test": 0}
        training = {"epochs": 1, "device": "cpu"}
        median_rounds([{"rounds": 2, "data": data, "model.name": "resnet34", "training": training}])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(options):
    few, many = apart(server_peak, 5), apart(server_peak, 50)
    yield f"Server's memory: 50 sites {many:.0f} MB, 5 sites {few:.0f} MB: {many / few:.2f}x"


def startup(options):
    for arguments in (["--help"], ["run", "--set", "strategy.mu=1"]):
        seconds = []
        for _ in range(9):
            started = time.monotonic()
            subprocess.run([sys.executable, "-m", "nucfl", *arguments], capture_output=True)
            seconds.append(time.monotonic() - started)
        yield f"nucfl {' '.join(arguments)}: {statistics.median(seconds):.2f} s"


PARTS = {name: partial(peers, name) for name in WORKLOADS} | {
    "default": partial(timed, "nucfl run", waiting.default_run_seconds),
    "rounds": rounds_against_commit,
    "penalty": penalty,
    "traffic": eight_bits,
    "predict": partial(timed, "predict_proba on one row", waiting.one_row_seconds),
    "sampled": sampled,
    "startup": startup,
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--short", action="store_true", help="one turn, and the main ratios alone")
    parser.add_argument("--against", default="HEAD", help="the commit for the part `rounds`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    skipped = ("rounds", "memory") if options.short else ("rounds",)
    for part in options.parts or [part for part in PARTS if part not in skipped]:
        for line in PARTS[part](options):
            print(line, flush=True)
