"""Small runs of every method. baseline.json holds the weights and the summary that each gives.

After a change that is meant to move them, renew the file with `python tests/formats/baseline.py`.
"""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from torch import nn

import nucfl

BASELINE = Path(__file__).with_name("baseline.json")
MASKED = {"privacy.secure_aggregation": True}
BUFFERS = {"model.name": "baseline:normed", "strategy.name": "fednova"}
ALGORITHMS = ["fedavg", "fedprox", "fednova", "scaffold", "feddyn", "fedsam", "fedspeed"]
ALGORITHMS += ["fedmr", "fedcross", "fedlc", "ccvr", "centralised"]
LOSSES = ["none", "mdca", "global-dca", "focal", "flsd", "label-smoothing", "brier", "mmce", "mbls"]
FROM_SITES = ["none", "fedcal", "fedcal-temperature", "histogram"]
FROM_A_FILE = ["temperature", "vector", "matrix", "histogram", "isotonic", "bbq"]
RUNS = {
    **{name: {"strategy.name": name} for name in ALGORITHMS},
    **{f"loss {name}": {"calibration.loss": name} for name in LOSSES},
    **{f"weight {name}": {"calibration.weight": name} for name in ("cosine", "rbf-cka", 0.5)},
    "reversed": {"calibration.reverse": True, "calibration.scale": 0.5},
    **{f"posthoc {name}": {"posthoc.method": name, "posthoc.rounds": 2} for name in FROM_SITES},
    **{
        f"{name} on a file": {"posthoc.method": name, "posthoc.source": "x"} for name in FROM_A_FILE
    },
    "donated": {"posthoc.source": "donated"},
    "sampled": {"strategy.name": "scaffold", "strategy.fraction": 0.7, "rounds": 4},
    "buffers": BUFFERS,
    "server's test set": {"data.test_source": "x"},
    "best round": {"training.keep": "best", "training.lr": 0.5, "rounds": 5},
    "masked fedavg": MASKED,
    "masked scaffold": MASKED | {"strategy.name": "scaffold"},
    "masked buffers": MASKED | BUFFERS,
    "table": {"data.sites": "tables"},
    "masked table": MASKED | {"data.sites": "tables"},
    "private": {
        "privacy.epsilon": 2,
        "data.classes": ["0", "1", "2"],
        "data.bounds": {"*": [-5, 5]},
    },
}


def small(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 4), nn.Tanh(), nn.Linear(4, classes))


def normed(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, classes)
    )


def _write_rows(path, count):
    rng = np.random.default_rng(count)
    y = rng.permutation(np.arange(count) % 3)
    np.savez(path, x=(1.5 * np.eye(3, 4)[y] + rng.normal(size=(count, 4))).astype("f4"), y=y)
    return str(path)


def _write_table(path, count):
    """Write a table with numbers and categories, both of which have missing values."""
    rng = np.random.default_rng(count)
    age, ward = rng.normal(60, 12, count).round(), rng.choice(["east", "north", "west"], count)
    ill = (age - 60) / 8 + (ward == "east") + rng.logistic(size=count) > 0
    table = pd.DataFrame({"age": age, "ward": ward, "glucose": rng.normal(110, 20, count).round(1)})
    table = table.mask(rng.random(table.shape) < 0.1)
    table.assign(label=np.where(ill, "ill", "well")).to_csv(path, index=False)
    return str(path)


def flatten(value, path=""):
    """Return a summary's values by path, without prose, paths or bootstrapped values.

    A bootstrapped value or a hash jumps on the least difference in rounding.
    """
    if isinstance(value, list) and any(isinstance(item, dict | float) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    skipped = ("bins", "risk_curve", "ece_interval", "noise_floor", "noise_ceiling")
    skipped += ("source", "out", "notes", "privacy", "thresholds", "model_id")
    kept = {key: item for key, item in value.items() if key not in skipped}
    return {k: v for key, item in kept.items() for k, v in flatten(item, f"{path}/{key}").items()}


def measure(name, folder):
    other, sizes = _write_rows(folder / "other.npz", 150), (80, 120, 60)
    files = {"x": other, "tables": [_write_table(folder / f"{n}.csv", n) for n in sizes]}
    config = {
        "rounds": 3,
        "data.sites": [_write_rows(folder / f"{n}.npz", n) for n in sizes],
        "data.holdout": 0.4,
        "data.share": "samples",
        "model.name": "baseline:small",
        "training.epochs": 2,
        "training.batch_size": 16,
        "training.lr": 0.05,
        "training.device": "cpu",
        "decision": {"max_error": 0.5, "coverage": 0.8},
        "privacy.min_rows": 1,  # exact sums, which the floors would blur
        **{k: files.get(v, v) if isinstance(v, str) else v for k, v in RUNS[name].items()},
    }
    with patch("nucfl.report.write_report"):  # drawing would take most of the time
        summary = nucfl.run(config, folder / "run", "inline")
    if "privacy.epsilon" in config:  # its noise is secret, so only its accounting repeats
        return flatten({key: summary["privacy"][key] for key in ("epsilon", "delta", "sites")})
    if "table" not in name:  # these are long, and the runs on a table cover them
        del summary["by_class"], summary["clinical"]
    summary["sites"] = {"80": summary["sites"].get("80")}
    weights = load_file(folder / "run/model.safetensors")
    vector = np.concatenate([value.ravel() for _, value in sorted(weights.items())])
    return {"weights": vector.tolist(), **flatten(summary)}


def renew():
    lines = []
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            text = json.dumps(measure(name, Path(folder)))
        rounded = json.loads(text, parse_float=lambda digits: float(f"{float(digits):.9g}"))
        lines.append(f" {json.dumps(name)}: {json.dumps(rounded)}")
    BASELINE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    renew()
