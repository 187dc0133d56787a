"""The runs whose results are pinned. pinned.json holds what commit a5edd78 gave for each."""

import numpy as np
from safetensors.numpy import load_file
from torch import nn

import nucfl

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
    "buffers": {"model.name": "pinned:normed", "strategy.name": "fednova"},
    "server's test set": {"data.test_source": "x"},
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


def numbers(value, path=""):
    """A summary's single values by path. Bootstrapped ones jump on the least rounding."""
    if not isinstance(value, dict):
        return {path: value}
    skipped = ("bins", "risk_curve", "ece_interval", "noise_floor", "noise_ceiling")
    kept = {
        key: item for key, item in value.items() if key not in (*skipped, "source", "out", "notes")
    }
    return {k: v for key, item in kept.items() for k, v in numbers(item, f"{path}/{key}").items()}


def outcome(name, folder, extra=None):
    other = _write_rows(folder / "other.npz", 150)
    config = {
        "rounds": 3,
        "data.sites": [_write_rows(folder / f"{n}.npz", n) for n in (80, 120, 60)],
        "data.holdout": 0.4,
        "data.share": "samples",
        "model.name": "pinned:small",
        "training": {"epochs": 2, "batch_size": 16, "lr": 0.05, "device": "cpu"},
        "decision": {"max_error": 0.5, "coverage": 0.8},
        **{key: other if value == "x" else value for key, value in RUNS[name].items()},
        **(extra or {}),
    }
    summary = nucfl.run(config, folder / "run", "inline")
    summary["sites"] = {"80": summary["sites"].get("80")}
    weights = load_file(folder / "run/model.safetensors")
    vector = np.concatenate([value.ravel() for _, value in sorted(weights.items())])
    return {"weights": vector.tolist(), **numbers(summary)}
