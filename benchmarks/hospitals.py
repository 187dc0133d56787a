"""What `posthoc.shrink` does on the four hospitals.

Usage: python benchmarks/hospitals.py HEART_FOLDER [FIRST_SEED] [SEEDS]
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from product import run_without_floors

from nucfl.config.values import read_toml


def main(heart, first="0", seeds="20"):
    logging.disable(logging.WARNING)
    data = read_toml(Path(__file__).parents[1] / "examples/heart-disease.toml")["data"]
    data = {key: data[key] for key in ("columns", "categorical", "label", "label_map", "map")}
    data["sites"] = [str(path) for path in sorted(Path(heart).glob("processed.*.data"))]
    changes = []
    for seed in range(int(first), int(first) + int(seeds)):
        with tempfile.TemporaryDirectory() as folder:
            values, out = {"seed": seed, "data": data, "model.name": "mlp"}, Path(folder, "heart")
            shrunk = run_without_floors(values, out)
            exact = run_without_floors({**values, "posthoc.shrink": False}, out, resume=True)
            alone = {"posthoc.shrink": True, "posthoc.method": "temperature"}
            fits = shrunk, exact, run_without_floors(values | alone, out, resume=True)
            changes.append([s.calibrated["nll"] - s.raw["nll"] for s in fits])
    for name, own in zip(("shrunk", "exact", "temperature"), np.transpose(changes), strict=True):
        print(
            f"{name}: test log loss changes by {own.mean():+.4f}, and at worst by {own.max():+.4f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
