"""New rows, in any form that a user may have them, as raw rows for the Encoder."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.arrays import NamedArrays
from nucfl.data.images.files import ImageFiles
from nucfl.data.images.folders import ImageFolder, image_files
from nucfl.data.memory import as_array
from nucfl.data.reading import open_source
from nucfl.data.schema.conform import compact, conform_pixels, conform_shape
from nucfl.data.schema.schema import Schema
from nucfl.data.storage.rows import Rows
from nucfl.data.tables.contents import read_paths, read_texts
from nucfl.data.tables.formats import from_frame
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.unlabelled import input_header, read_rows
from nucfl.errors import InputError, listing
from nucfl.models.backbones.inputs import Contents
from nucfl.models.backbones.module import Backbone
from nucfl.use.predict.backbone import read_contents
from nucfl.use.predict.few_rows import read_few_rows
from nucfl.use.predict.referrals import find_reasons

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class Inputs:
    """`files` name the rows that are images; `carried` are a table's unused columns."""

    raw: Rows
    carried: Sequence[Cells] = ()
    files: Sequence[str] = ()
    reasons: Sequence[str] = ()  # why each row is referred whatever its confidence, or ""


def read_inputs(
    source: Any,
    schema: Schema,
    options: ReadOptions,
    backbone: Backbone | None = None,
    carry: bool = True,
) -> Inputs:
    """Without `carry`, the caller has no use for a table's other columns."""
    if isinstance(source, str | os.PathLike):
        inputs = _from_path(Path(source).expanduser(), schema, options, backbone)
    elif isinstance(source, pd.DataFrame):
        inputs = _from_frame(source, schema, options, backbone, carry)
    else:
        inputs = _from_array(as_array(source, "The input"), schema, options, backbone, "The input")
    if not backbone:
        _warn_of_gaps(inputs.raw, schema)
    reasons = find_reasons(inputs.raw, schema)
    reasons = [given or found for given, found in zip_longest(inputs.reasons, reasons)]
    _warn_of_referrals(reasons)
    return replace(inputs, reasons=reasons)


def _from_path(
    path: Path, schema: Schema, options: ReadOptions, backbone: Backbone | None
) -> Inputs:
    with open_source(path, input_header(schema, options), options) as source:
        if isinstance(source, ImageFolder):
            return _from_images(path, schema, options, backbone)
        if isinstance(source, NamedArrays):
            return _from_array(_find_inputs(source), schema, options, backbone, str(path))
        return _from_table(source, schema, options, backbone)


def _find_inputs(arrays: NamedArrays) -> NDArray[Any]:
    only = list(arrays.loaders) if len(arrays.loaders) == 1 else []
    if not (key := arrays.find("test_images", "x", "X", "x_test", *only)):
        raise InputError(f"{arrays.path} holds {listing(arrays.loaders)}. Save the inputs as x.")
    if "test" in key:
        log.info(f"Predicting the test set of {arrays.path}.")
    return arrays.load(key)


def _from_images(
    path: Path, schema: Schema, options: ReadOptions, backbone: Backbone | None
) -> Inputs:
    folder, files = (path, image_files(path)) if path.is_dir() else (path.parent, [path])
    if not files:
        raise InputError(f"{path} holds no images. For a table or an array, name the file.")
    paths = np.array([str(file) for file in files], dtype=object)
    inputs = _from_files(paths, schema, options, backbone, str(path))
    return replace(inputs, files=[file.relative_to(folder).as_posix() for file in files])


def _from_files(
    paths: NDArray[Any],
    schema: Schema,
    options: ReadOptions,
    backbone: Backbone | None,
    origin: str,
) -> Inputs:
    files = ImageFiles(paths, origin, options.bounds.get(PIXELS))
    return _from_contents(files, schema, backbone, origin)


def _from_contents(
    contents: Contents, schema: Schema, backbone: Backbone | None, origin: str
) -> Inputs:
    raw, blank = read_contents(contents, schema, backbone, origin)
    return Inputs(raw, reasons=["blank" if is_blank else "" for is_blank in blank])


def _from_table(
    table: Table, schema: Schema, options: ReadOptions, backbone: Backbone | None
) -> Inputs:
    if not (options.image or options.text or backbone):
        return Inputs(*read_rows(table, schema, options))
    header, named = input_header(schema, options), [c for c in table.columns if c.name]
    if (cells := table.find(header.names[0])) is None or not (options.image or options.text):
        raise header.not_found(table.origin, [cells.heading for cells in named])
    if options.image:
        inputs = _from_files(read_paths(table, cells), schema, options, backbone, table.origin)
        return replace(inputs, carried=named)
    texts = read_texts(table, cells, blanks_allowed=True)
    inputs = _from_contents(texts, schema, backbone, table.origin)
    return replace(inputs, carried=[other for other in named if other is not cells])


def _from_frame(
    frame: pd.DataFrame,
    schema: Schema,
    options: ReadOptions,
    backbone: Backbone | None,
    carry: bool = False,
) -> Inputs:
    if list(frame.columns) == list(range(frame.shape[1])) and schema.kind == "table":
        # Unnamed columns are in the schema's order, or in that of files with no header.
        header = input_header(schema, options)
        if fitting := [n for n in (header.names, *header.layouts) if len(n) == frame.shape[1]]:
            frame = frame.set_axis(fitting[0], axis=1)
    if not carry and (raw := read_few_rows(frame, schema, options)) is not None:
        return Inputs(raw)
    return _from_table(from_frame(frame, "The input"), schema, options, backbone)


def _from_array(
    x: NDArray[Any], schema: Schema, options: ReadOptions, backbone: Backbone | None, origin: str
) -> Inputs:
    if x.ndim == 1 and x.dtype.kind in "OUT" and (backbone or schema.kind == "images"):
        # A list of texts, or of image files.
        column = options.text or options.image or "image"
        options = options if options.text else options.model_copy(update={"image": column})
        return _from_frame(pd.DataFrame({column: x}), schema, options, backbone)
    if backbone:
        return _from_contents(compact(x, origin), schema, backbone, origin)
    if schema.kind == "images" and x.dtype == np.uint8 and x.ndim > 2 and x.shape[3:] in ((), (3,)):
        return Inputs(conform_pixels(x, schema, origin))
    if schema.kind != "table":
        return Inputs(conform_shape(x, schema, origin))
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
    return _from_frame(pd.DataFrame(x, columns=names), schema, options, None)


def _warn_of_gaps(raw: Rows, schema: Schema) -> None:
    if schema.is_image:
        return
    gaps = np.isnan(np.asarray(raw)).any(0)
    new = sorted(
        i for i in set(schema.numeric_features) - set(schema.features_with_missing) if gaps[i]
    )
    if new:
        names = [schema.columns[i].name if schema.columns else f"feature {i}" for i in new]
        log.warning(
            f"Some rows lack {listing(names)}, which no training row did. The training mean "
            "stands in, so trust those rows' confidence less."
        )


def _warn_of_referrals(reasons: list[str]) -> None:
    counts = Counter(filter(None, reasons))
    if not counts:
        return
    kinds = "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common(3))
    first = next(row for row, reason in enumerate(reasons, start=1) if reason)
    many = counts.total() >= max(5, len(reasons) / 10)
    log.warning(
        f"The model cannot judge {counts.total():,} of {len(reasons):,} rows, whatever its "
        f"confidence ({kinds}). The first is data row {first}."
        + (" So many suggest another unit or coding, which spoils the rest too." if many else "")
    )
