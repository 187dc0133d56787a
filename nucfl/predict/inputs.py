"""New rows, in any form that a user may have them, as raw rows for the Encoder."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nucfl.config.data import Reading
from nucfl.data import arrays, images
from nucfl.data.fitting import fit_pixels, fit_shape, misfit, picture_layout
from nucfl.data.reading import opening
from nucfl.data.schema import Schema
from nucfl.data.tables.table import Cells
from nucfl.data.tables.unlabelled import read_flat_rows, read_rows
from nucfl.errors import InputError, listing

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class Inputs:
    """`files` name the rows that are images; `carried` are a table's unused columns."""

    raw: NDArray[Any]
    files: Sequence[str] = ()
    carried: Sequence[Cells] = ()


def read_inputs(source: Any, schema: Schema, reading: Reading) -> Inputs:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        with opening(path):
            inputs = _from_path(path, schema, reading)
    elif isinstance(source, pd.DataFrame):
        inputs = _from_table(source, schema, reading)
    else:
        inputs = _from_array(_as_array(source), schema, reading, "The input")
    _warn_of_gaps(inputs.raw, schema)
    return inputs


def _as_array(source: Any) -> NDArray[Any]:
    if isinstance(source, torch.Tensor):
        tensor = source.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        return np.asarray(source)
    except ValueError as error:
        raise InputError("The input's rows differ in length. Give them all one shape.") from error


def _from_path(path: Path, schema: Schema, reading: Reading) -> Inputs:
    if path.is_dir():
        held = [path / "test.npz", *arrays.idx_files(path, "test", "images")]
        if test := next((file for file in held if file.exists()), None):
            log.info(f"Predicting the folder's test set, {test.name}.")
            return _from_path(test, schema, reading)
        if not (files := images.image_files(path)):
            raise misfit(str(path), "holds no images. For a table or an array, name the file.")
        return _from_images(files, path, schema)
    suffix = path.suffix.lower()
    if suffix in images.SUFFIXES:
        return _from_images([path], path.parent, schema)
    if suffix == ".npz":
        x = arrays.load_array(path, _input_key(path))
    elif suffix == ".npy":
        x = arrays.load_array(path)
    elif re.search(r"[-.]idx\d", path.name):
        x = arrays.read_idx(path)
    else:
        return _from_table(path, schema, reading)
    return _from_array(x, schema, reading, str(path))


def _input_key(path: Path) -> str:
    keys = arrays.npz_keys(path)
    known = [key for key in ("x", "X", "test_images", "x_test") if key in keys]
    if not known and len(keys) != 1:
        raise InputError(f"{path} holds {listing(keys) or 'nothing'}. Save the inputs as x.")
    if known and "test" in known[0]:
        log.info(f"Predicting the file's test set, {known[0]}.")
    return (known or keys)[0]


def _from_images(files: list[Path], folder: Path, schema: Schema) -> Inputs:
    size, _ = picture_layout(schema, str(folder))
    raw = fit_pixels(images.thumbnails(files, size), schema, str(folder))
    return Inputs(raw, files=[file.relative_to(folder).as_posix() for file in files])


def _from_table(source: Path | pd.DataFrame, schema: Schema, reading: Reading) -> Inputs:
    read = read_rows if schema.kind == "table" else read_flat_rows
    raw, unused = read(source, schema, reading)
    return Inputs(raw, carried=unused)


def _from_array(x: NDArray[Any], schema: Schema, reading: Reading, origin: str) -> Inputs:
    if schema.kind == "images" and x.ndim in (3, 4) and x.shape[3:] in ((), (3,)):
        pixels = x.dtype == np.uint8
        return Inputs(fit_pixels(x, schema, origin) if pixels else fit_shape(x, schema, origin))
    if schema.kind != "table":
        return Inputs(fit_shape(x, schema, origin))
    names = [column.name for column in schema.columns]
    if x.shape[1:] != schema.shape:
        raise InputError(
            f"{origin} has the shape {x.shape}, but the model takes (rows, {len(names)}), with "
            f"the columns {listing(names, most=30)}. A DataFrame is matched by name."
        )
    worded = [column.name for column in schema.columns if not column.coded_by_value]
    if worded and x.dtype.kind in "biuf":
        raise InputError(
            f"{origin} holds only numbers, but {listing(worded)} should be text. Pass a DataFrame."
        )
    return _from_table(pd.DataFrame(x, columns=names), schema, reading)


def _warn_of_gaps(raw: NDArray[Any], schema: Schema) -> None:
    if schema.is_image:
        return
    absent = np.isnan(raw)
    if len(blank := np.flatnonzero(absent.all(1)) + 1):
        log.warning(f"Data rows with no input at all, counted from 1: {listing(blank, most=5)}.")
    gaps = absent.any(0)
    new = sorted(i for i in set(schema.numeric_features) - set(schema.gap_features) if gaps[i])
    if new:
        names = [schema.columns[i].name if schema.columns else f"feature {i}" for i in new]
        log.warning(
            f"Some rows lack {listing(names)}, which no training row did. The training mean "
            "stands in, so trust those rows' confidence less."
        )
