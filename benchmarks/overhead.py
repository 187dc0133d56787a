"""NUCFL's cost over plain training, with the contestants taking turns a round at a time.

On a shared machine the speed drifts by more than this cost, so whole runs cannot resolve it.
The inline engine leaves out Ray's own time, which would only make the cost look smaller.

Usage: python benchmarks/overhead.py [A | B] [TURNS]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS

from nucfl.config.sections import SIMILARITIES
from nucfl.engines.launch import launch
from nucfl.engines.simulation import Simulation
from nucfl.runs.events import RoundFinished
from nucfl.server.experiment import load_config


class TurnOverError(Exception):
    pass


def end_turn(event):
    if isinstance(event, RoundFinished):
        raise TurnOverError(event.record.seconds)


def next_round_seconds(config, folder):
    try:
        launch(config, Simulation("inline"), folder, folder.exists(), [end_turn])
    except TurnOverError as over:
        return over.args[0]
    raise AssertionError("no round was left to run")


def main(name="A", turns="7"):
    penalties = {w: {"calibration.loss": "dca", "calibration.weight": w} for w in SIMILARITIES}
    configs = {
        method: load_config(WORKLOADS[name].config(rounds=1000, **changes))
        for method, changes in {"plain": {}, **penalties}.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        seconds = [
            {method: next_round_seconds(c, Path(folder, method)) for method, c in configs.items()}
            for _ in range(int(turns) + 1)
        ]
    for weight in SIMILARITIES:
        costs = [turn[weight] / turn["plain"] - 1 for turn in seconds[1:]]
        spread = f"{min(costs):+.0%} to {max(costs):+.0%}"
        print(f"{name}: {weight} {statistics.median(costs):+.0%} ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
