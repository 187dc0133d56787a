"""The data sets that have a name: scikit-learn's digits, and those that torchvision fetches."""

import os
from dataclasses import replace
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from nucfl.data.arrays import from_arrays
from nucfl.data.dataset import Dataset
from nucfl.errors import InputError

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "emnist": "EMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}


def cache_folder() -> Path:
    return Path(os.environ.get("NUCFL_DATA") or "~/.cache/nucfl").expanduser()


def read_built_in(name: str, emnist_split: str) -> tuple[Dataset, Dataset | None]:
    """Training rows, and the test set if there is one."""
    if name == "digits":
        return _read_digits(), None
    return _fetch(name, emnist_split, train=True), _fetch(name, emnist_split, train=False)


def declare_digits(digits: Dataset) -> Dataset:
    """Their classes and range are published, so a private run need not be told them."""
    return replace(digits, declared=True, bounds=digits.bounds or {"0": (0.0, 16.0)})


def _read_digits() -> Dataset:
    """Read scikit-learn's own file, since importing that package takes seconds."""
    package = Path(str(getattr(find_spec("sklearn"), "origin", ""))).parent
    rows = np.loadtxt(package / "datasets" / "data" / "digits.csv.gz", delimiter=",")
    return from_arrays(rows[:, :-1].reshape(-1, 8, 8), rows[:, -1].astype(np.int64), "digits")


def _fetch(name: str, emnist_split: str, train: bool) -> Dataset:
    from torchvision import datasets

    options: dict[str, Any] = {"split": emnist_split} if name == "emnist" else {}
    folder = cache_folder()
    try:
        source = getattr(datasets, _TORCHVISION[name])(
            folder, train=train, download=True, **options
        )
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(
            f"Cannot download {name} into {folder} ({cause}). Connect to the network, or set "
            "NUCFL_DATA to a folder where torchvision has saved it, or give data.source the path "
            "of an idx folder or an .npz file."
        ) from error
    x, y, classes = np.asarray(source.data), np.asarray(source.targets), list(source.classes)
    if name == "mnist":
        classes = [str(digit) for digit in range(10)]
    if name == "emnist":
        # Its files hold each image transposed, and count the letters from 1.
        x = np.ascontiguousarray(x.swapaxes(1, 2))
        if emnist_split == "letters":
            y, classes = y - 1, classes[1:]
    return from_arrays(x, y, name, classes)
