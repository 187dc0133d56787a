"""Any supported file or folder as a Dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nucfl.config.data import BUILT_IN_DATA, Reading
from nucfl.data.arrays import Part, idx_files, read_idx_folder, read_npz
from nucfl.data.dataset import Dataset
from nucfl.data.fitting import misfit
from nucfl.data.images import read_image_folder, split_folder
from nucfl.errors import InputError, suggestion
from nucfl.runtime.seeds import derive_rng


def read_dataset(path: Path, reading: Reading) -> Dataset:
    """A site's rows. The limit takes no run's seed, so a site holds the same rows in every run."""
    return limit_rows(read_source(path, reading, with_test=False)[0], reading.limit, seed=0)


def read_source(path: Path, reading: Reading, with_test: bool) -> tuple[Dataset, Dataset | None]:
    """All training rows, and the test set that comes with them, if it is wanted."""
    train = _read(path, reading, "train")
    if train is None:
        raise misfit(str(path), "holds a test set but no training rows.")
    return train, _read(path, reading, "test") if with_test else None


def read_test_set(path: Path, reading: Reading) -> Dataset:
    """Rows that stay on the server: the path's test part if it has one, or else all of it."""
    dataset = _read(path, reading, "test") or _read(path, reading, "train", at_site=False)
    if dataset is None:
        raise misfit(str(path), "has no rows.")
    return dataset


def limit_rows(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    if limit is None or limit >= len(dataset):
        return dataset
    return dataset.take(np.sort(derive_rng(seed, "limit").permutation(len(dataset))[:limit]))


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Report a missing or unreadable file as bad input."""
    try:
        if not path.exists():
            beside = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
            hint = suggestion(path.name, [*beside, *BUILT_IN_DATA])
            raise InputError(
                f"{path} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}",
                public="The data path does not exist.",
            )
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}.",
            public="The data cannot be read.",
        ) from error


def _read(path: Path, reading: Reading, part: Part, at_site: bool = True) -> Dataset | None:
    with opening(path):
        if path.is_dir():
            dataset = _read_folder(path, reading, part)
        elif path.suffix.lower() == ".npz":
            dataset = read_npz(path, part)
        elif part == "test":
            return None
        else:
            from nucfl.data.tables.labelled import read_table

            return read_table(path, reading, at_site)
    return None if dataset is None else dataset.relabel(reading.label_map)


def _read_folder(folder: Path, reading: Reading, part: Part) -> Dataset | None:
    if (folder / "train.npz").exists():
        train = folder / "train.npz"
        if part == "train":
            return read_npz(train, "train")
        test = folder / "test.npz"
        return read_npz(test, "train", classes_from=train) if test.exists() else None
    if any(idx_files(folder, name, "images") for name in ("train", "test")):
        return read_idx_folder(folder, part)
    images = split_folder(folder, part)
    return None if images is None else read_image_folder(images, reading.image_size)
