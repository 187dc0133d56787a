"""Labelled rows as their file held them, and their translation to an agreed schema."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nucfl.data.faults import data_error
from nucfl.data.features import Column, Moments, channel_axis
from nucfl.data.fitting import fit_columns, fit_pixels, fit_shape, pixel_range
from nucfl.data.names import in_order, map_labels, match_classes
from nucfl.data.schema import Kind, Schema
from nucfl.errors import listing
from nucfl.runtime.seeds import derive_rng

if TYPE_CHECKING:
    from torch import Tensor

Part = Literal["train", "test"]
_VALUES_PER_CHUNK = 2**20


@dataclass(frozen=True, eq=False)
class Dataset:
    """`x` is uint8 or float32 (a table: numbers, category codes, NaN); `y` indexes `classes`."""

    x: NDArray[Any]
    y: NDArray[np.int64]
    classes: Sequence[str]
    origin: str
    kind: Kind = "array"
    declared: bool = False
    columns: Sequence[Column] = ()
    # Each row's writer, or its value of data.site_column, as a place in `owner_names`.
    owners: NDArray[np.int64] | None = None
    owner_names: Sequence[str] = ()
    # Each row's id under data.group. It is a hash of a patient's identifier, and never leaves.
    groups: NDArray[np.int64] | None = None
    # Other values that go with each row and are not inputs, by name.
    side_columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # These three are as in Schema.
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    codes: Sequence[str] = ()
    spellings: Mapping[str, list[str]] = field(default_factory=dict)
    # Warnings about the file. They name columns and give counts, but quote no cell.
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: ArrayLike) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            owners=None if self.owners is None else self.owners[rows],
            groups=None if self.groups is None else self.groups[rows],
            side_columns={name: values[rows] for name, values in self.side_columns.items()},
        )

    def one_per_group(self, seed: int) -> NDArray[np.int64]:
        """The places of independent rows: one drawn from each group, or all if there are none."""
        if self.groups is None:
            return np.arange(len(self))
        order = derive_rng(seed, "one per group").permutation(len(self))
        return np.sort(order[np.unique(self.groups[order], return_index=True)[1]])

    def note(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def fingerprint(self) -> str:
        """Checkpoints hold digests of this, so its value must never change."""
        layout = (self.x.shape, self.x.dtype.str, list(self.classes), list(self.columns))
        digest = hashlib.sha256(repr(layout).encode())
        for array in (self.x, self.y, *(() if self.groups is None else (self.groups,))):
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def relabel(self, label_map: Mapping[str, str]) -> Self:
        if not label_map:
            return self
        names = map_labels(self.classes, label_map)
        classes = list(dict.fromkeys(names)) if self.declared else in_order(names)
        return replace(self, y=match_classes(names, classes)[self.y], classes=classes)

    def tensors(self, schema: Schema) -> tuple["Tensor", "Tensor"]:
        """Raw rows for the Encoder, and labels as places in the schema's classes."""
        import torch

        fitted = self.conform(schema)
        # Ray hands out read-only arrays, which PyTorch cannot share.
        x = np.require(fitted.x, requirements=["C", "W"])
        return torch.from_numpy(x), torch.from_numpy(fitted.y)

    def conform(self, schema: Schema) -> Self:
        """The same rows with the schema's shape, columns and classes."""
        x: NDArray[Any]
        if self.kind == "table":
            x = fit_columns(self.x, self.columns, schema, self.origin)
        elif self.kind == "images":
            x = fit_pixels(self.x, schema, self.origin)
        else:
            x = fit_shape(self.x, schema, self.origin)
        y = match_classes(self.classes, schema.classes)[self.y]
        if (y < 0).any():
            unknown = listing(self.classes[k] for k in np.unique(self.y[y < 0]))
            raise data_error(
                "bad-labels",
                f"{self.origin} has the labels {unknown}, which are not among the classes that "
                f"the sites hold ({listing(schema.classes)}). Remove them or use data.label_map.",
                "data.label_map",
            )
        return replace(
            self, x=x, y=y, classes=schema.classes, declared=schema.declared, columns=schema.columns
        )

    def describe(self, others: Sequence["Dataset"] = ()) -> Schema:
        """The schema of these training rows, with the categories of `others` too."""
        columns, moments = list(self.columns), _measure(self.x)
        for place, column in enumerate(columns):
            values = np.concatenate([part.x[:, place] for part in (self, *others)])
            if column.kind != "number" or np.isnan(values).all():
                used = compress(column.categories, np.isin(column.codes, values))
                columns[place] = Column.of(column.name, list(used))
                moments[place] = Moments(withheld=moments[place].count)
        return Schema(
            kind=self.kind,
            shape=self.x.shape[1:],
            classes=list(self.classes),
            declared=self.declared,
            columns=columns,
            pixel_range=pixel_range(self.x),
            rows=len(self),
            moments=moments,
            bounds=dict(self.bounds),
            codes=list(self.codes),
        )


def _measure(x: NDArray[Any]) -> list[Moments]:
    """One for each channel of images, or else for each feature."""
    shape = x.shape[1:]
    if len(shape) == 2:
        x = x[..., None]
    elif channel_axis(shape) == 0:
        x = np.moveaxis(x, 1, -1)
    # In chunks, because a float64 copy of all the images would not fit in memory.
    step, axes = max(1, _VALUES_PER_CHUNK // math.prod(shape)), tuple(range(x.ndim - 1))
    chunks = [x[start : start + step] for start in range(0, len(x) + 1, step)]
    count = np.sum([(~np.isnan(chunk)).sum(axes) for chunk in chunks], 0)
    mean = sum(np.nansum(chunk, axes, np.float64) for chunk in chunks) / np.maximum(count, 1)
    squares = np.sum([np.nansum(np.square(chunk - mean), axes) for chunk in chunks], 0)
    return [
        Moments(count=n, mean=m, squares=s) for n, m, s in zip(count, mean, squares, strict=True)
    ]
