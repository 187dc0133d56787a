"""Traffic and accuracy at training.update_bits = 8 against 32, with and without masks."""

import argparse
import logging
import statistics
import tempfile
from contextlib import contextmanager
from pathlib import Path

from workloads import DATA

from nucfl.engines.launch import Simulation, launch
from nucfl.study.config import load_config

logging.getLogger("nucfl").setLevel(logging.ERROR)


def measure(strategy, masks, bits, seed, rounds):
    """The accuracy, and the bytes of the whole run: its last questions and the delivery too."""
    data = {"source": str(DATA), "limit": 3000, "clients": 5}
    values = {"seed": seed, "rounds": rounds, "data": data, "strategy.name": strategy}
    values |= {"training.update_bits": bits, "privacy.secure_aggregation": masks}
    transports = []

    @contextmanager
    def engine(config, folder):
        with Simulation("inline")(config, folder) as started:
            transports.append(started.aggregator.transport)
            yield started

    with tempfile.TemporaryDirectory() as folder:
        summary = launch(
            load_config(values), engine, Path(folder, "run"), with_report=False
        ).summary
    return summary.raw["accuracy"], transports[0].bytes_sent + transports[0].bytes_received


def compare(strategy, masks, seeds, rounds=30):
    runs = {b: [measure(strategy, masks, b, seed, rounds) for seed in seeds] for b in (32, 8)}
    (before, whole), (after, rounded) = (zip(*own, strict=True) for own in runs.values())
    changes = [100 * (new - old) for old, new in zip(before, after, strict=True)]
    return (
        f"8 bits, {strategy}, {'masked' if masks else 'plain'}: {sum(rounded) / sum(whole):.2f} of "
        f"{statistics.mean(whole) / 1e6:.0f} MB; accuracy {statistics.mean(before):.2%}, "
        f"changed by {statistics.mean(changes):+.2f} points "
        f"({min(changes):+.2f} to {max(changes):+.2f})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategies", nargs="*", default=["fedavg", "scaffold"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in options.strategies:
        for masks in (False, "updates"):
            print(compare(name, masks, range(options.seeds)), flush=True)
