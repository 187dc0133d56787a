"""Labelled rows as their file held them, and their translation to an agreed schema."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nucfl.data.features import Column, Moments, channel_axis
from nucfl.data.fitting import fit_columns, fit_pixels, fit_shape, pixel_range
from nucfl.data.names import in_order, mapped, positions
from nucfl.data.schema import Kind, Schema
from nucfl.errors import InputError, listing

if TYPE_CHECKING:
    from torch import Tensor

_VALUES_PER_CHUNK = 2**20


@dataclass(frozen=True, eq=False)
class Dataset:
    """`x` is uint8 or float32 (in a table: numbers, category codes and NaN); `y` indexes `classes`.

    `owners` indexes `owner_names`: each row's writer, or its value of `data.site_column`.
    """

    x: NDArray[Any]
    y: NDArray[np.int64]
    classes: Sequence[str]
    origin: str
    kind: Kind = "array"
    declared: bool = False
    columns: Sequence[Column] = ()
    owners: NDArray[np.int64] | None = None
    owner_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: ArrayLike) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        owners = None if self.owners is None else self.owners[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], owners=owners)

    def fingerprint(self) -> str:
        layout = (self.x.shape, self.x.dtype.str, list(self.classes), list(self.columns))
        digest = hashlib.sha256(repr(layout).encode())
        for array in (self.x, self.y):
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def relabel(self, label_map: Mapping[str, str]) -> Self:
        if not label_map:
            return self
        names = mapped(self.classes, label_map)
        classes = list(dict.fromkeys(names)) if self.declared else in_order(names)
        return replace(self, y=np.array(positions(names, classes))[self.y], classes=classes)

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
        y = np.array(positions(self.classes, schema.classes), dtype=np.int64)[self.y]
        if (y < 0).any():
            unknown = listing(self.classes[k] for k in np.unique(self.y[y < 0]))
            raise InputError(
                f"{self.origin} has the labels {unknown}, which are not among the classes that "
                f"the sites hold ({listing(schema.classes)}). Remove them or use data.label_map.",
                public="The data has labels that are not among the agreed classes.",
            )
        return replace(
            self, x=x, y=y, classes=schema.classes, declared=schema.declared, columns=schema.columns
        )

    def describe(self, others: Sequence["Dataset"] = (), min_rows: int = 0) -> Schema:
        """The schema of these training rows, with the categories of `others` too."""
        parts = [self, *others]
        columns = [
            _as_used(column, np.concatenate([part.x[:, place] for part in parts]))
            for place, column in enumerate(self.columns)
        ]
        moments = _moments(self.x)
        for place, column in enumerate(columns):
            if column.kind != "number" or moments[place].count < min_rows:
                moments[place] = Moments(count=0, mean=0, squares=0)
        return Schema(
            kind=self.kind,
            shape=self.x.shape[1:],
            classes=list(self.classes),
            declared=self.declared,
            columns=columns,
            pixel_range=pixel_range(self.x),
            rows=len(self),
            moments=moments,
        )


def _as_used(column: Column, values: NDArray[np.float32]) -> Column:
    if np.isnan(values).all():
        return Column(name=column.name, kind="empty")
    if column.kind != "category":
        return column
    used = [column.categories[i] for i in np.flatnonzero(np.isin(column.codes, values))]
    return Column(name=column.name, kind="category", categories=used)


def _moments(x: NDArray[Any]) -> list[Moments]:
    """One for each channel of images, or else for each feature."""
    shape = x.shape[1:]
    if len(shape) == 2:
        x = x[..., None]
    elif channel_axis(shape) == 0:
        x = np.moveaxis(x, 1, -1)
    width = x.shape[-1]
    count, mean, squares = np.zeros((3, width))
    step = max(1, _VALUES_PER_CHUNK // math.prod(shape))
    for start in range(0, len(x), step):
        values = np.array(x[start : start + step].reshape(-1, width).T, np.float64, order="C")
        absent = np.isnan(values)
        values[absent] = 0
        own_count = values.shape[1] - absent.sum(1)
        own_mean = values.sum(1) / np.maximum(own_count, 1)
        values -= own_mean[:, None]
        values[absent] = 0
        share = own_count / np.maximum(count + own_count, 1)
        squares += np.einsum("ij,ij->i", values, values) + count * share * (own_mean - mean) ** 2
        mean += share * (own_mean - mean)
        count += own_count
    parts = zip(count, mean, squares, strict=True)
    return [Moments(count=int(n), mean=m, squares=s) for n, m, s in parts]
