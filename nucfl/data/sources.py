"""The one place where a source is opened, for training, prediction and audits alike."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nucfl.config.data import BUILT_IN_DATA, ReadOptions
from nucfl.data import arrays
from nucfl.data.arrays import Arrays
from nucfl.data.faults import data_error, malformed
from nucfl.data.images.folders import Images
from nucfl.data.images.pictures import is_image_file
from nucfl.data.memory import InMemory
from nucfl.data.tables.header import Header
from nucfl.errors import suggestion

if TYPE_CHECKING:
    from nucfl.data.tables.table import Table

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".p")


@contextmanager
def open_source(
    path: Path | InMemory, header: Header, reading: ReadOptions
) -> Iterator["Arrays | Images | Table"]:
    """What the path holds. Arrays and images are read later, so use them inside the block."""
    if isinstance(path, InMemory):
        yield path.open(reading)
        return
    try:
        if not path.exists():
            beside = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
            hint = suggestion(path.name, [*beside, *BUILT_IN_DATA])
            hint = hint if hint.startswith("Did") else "Check the path."
            raise data_error("unreadable", f"{path} does not exist. {hint}")
        yield _open(path, header, reading)
    except OSError as error:
        message = f"Cannot read {error.filename or path}: {error.strerror or error}."
        raise data_error("unreadable", message) from error


def _open(path: Path, header: Header, reading: ReadOptions) -> "Arrays | Images | Table":
    suffix = path.suffix.lower()
    if path.is_dir():
        return arrays.open_folder(path) or Images(path)
    if is_image_file(path):
        return Images(path)
    if suffix == ".npz":
        return arrays.open_npz(path)
    if suffix == ".npy":
        return Arrays(path, {"x": partial(arrays.load_array, path)})
    if re.search(r"[-.]idx\d", path.name):
        return Arrays(path, {"x": partial(arrays.read_idx, path)})
    if suffix in _PICKLES:
        raise malformed(path, "is a pickle, which is never opened. Save it with numpy.savez.")
    # Imported late, because pandas is slow to load and only tables need it.
    from nucfl.data.tables.formats import open_table

    return open_table(path, header, reading)
