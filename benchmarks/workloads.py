"""The workloads, and the rows that every contestant trains on."""

import gzip
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

# Debian's dataset-fashion-mnist puts the idx files here.
DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
BATCH, LR, MOMENTUM, WEIGHT_DECAY = 64, 0.01, 0.9, 1e-4


@dataclass(frozen=True)
class Workload:
    model: str
    sites: int
    rows: int
    epochs: int
    rounds: int  # timed ones, after one to warm up

    def config(self, **changes):
        return {
            "rounds": self.rounds + 1,
            "data": {
                "source": str(DATA),
                "limit": self.rows,
                "clients": self.sites,
                "partition": "iid",
                "holdout": 0,
            },
            "model.name": self.model,
            "training": {"epochs": self.epochs, "keep": "last", "device": "cpu"},
            "calibration.loss": "none",
            "posthoc.method": "none",
            "evaluation.every": 0,
            **changes,
        }


WORKLOADS = {
    "A": Workload("mlp", sites=20, rows=12_000, epochs=5, rounds=7),
    "B": Workload("cnn", sites=20, rows=6_000, epochs=2, rounds=2),
    "C": Workload("mlp", sites=500, rows=20_000, epochs=1, rounds=7),
}


@cache
def _training_set():
    def read(name, offset):
        return np.frombuffer(gzip.decompress((DATA / name).read_bytes()), np.uint8, offset=offset)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images, read("train-labels-idx1-ubyte.gz", 8).astype(np.int64)


def site_rows(workload, site):
    return [array[: workload.rows][site :: workload.sites].copy() for array in _training_set()]


def site_tensors(workload, site):
    images, labels = map(torch.from_numpy, site_rows(workload, site))
    return (images[:, None] / 255 - 0.286) / 0.353, labels


def make_model(name):
    """nucfl's MLP or CNN, as a PyTorch user would write it."""
    if name == "mlp":
        hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))
    return nn.Sequential(
        *[nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)],
    )
