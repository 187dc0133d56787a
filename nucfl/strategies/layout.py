"""Named arrays as one vector of trainable parameters, with the buffers apart."""

from collections.abc import Collection

import numpy as np

from nucfl.errors import InputError, listing
from nucfl.protocol.records import Arrays
from nucfl.strategies.algorithm import Sums, Vector

_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


class Layout:
    def __init__(self, arrays: Arrays, buffers: Collection[str] | None) -> None:
        if buffers is None:
            buffers = [name for name in arrays if name.endswith(_BATCH_NORM)]
        if unknown := set(buffers) - set(arrays):
            raise InputError(f"buffers names arrays that the model lacks: {listing(unknown)}.")
        self._specs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        self.parameters = [n for n, a in arrays.items() if n not in buffers and a.dtype.kind == "f"]
        self.buffers = [name for name in arrays if name not in self.parameters]
        if not self.parameters:
            raise InputError("The model has no floating-point arrays to train.")
        self.sizes = [arrays[name].size for name in self.parameters]

    def flatten(self, arrays: Arrays) -> Vector:
        parts = [arrays[name].reshape(-1) for name in self.parameters]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def unflatten(self, vector: Vector, dtype: type | None = None) -> Arrays:
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        return {
            name: part.reshape(self._specs[name][0]).astype(
                dtype or self._specs[name][1], copy=False
            )
            for name, part in zip(self.parameters, parts, strict=True)
        }

    def assemble(self, vector: Vector, buffers: Arrays) -> Arrays:
        """All arrays in their first order and dtypes."""
        with np.errstate(over="ignore"):  # the caller checks for infinity
            arrays = {**buffers, **self.unflatten(vector)}
        return {name: np.asarray(arrays[name], dtype) for name, (_, dtype) in self._specs.items()}

    def sum_buffers(self, sums: Sums, arrays: Arrays, examples: int) -> None:
        for name in self.buffers:
            if self._specs[name][1].kind == "f":
                sums.add(f"buffer {name}", arrays[name], examples)
            else:
                sums.totals.setdefault(f"copy {name}", arrays[name].copy())

    def mean_buffers(self, sums: Sums) -> Arrays:
        """The plain mean, since extrapolating can make a variance negative. Integers are copied."""
        return {
            name: sums.mean(f"buffer {name}")
            if self._specs[name][1].kind == "f"
            else sums.totals[f"copy {name}"]
            for name in self.buffers
        }

    def check(self, arrays: Arrays, with_buffers: bool = True) -> None:
        """ValueError unless these are finite and shaped like the model."""
        names = self._specs if with_buffers else self.parameters
        if set(arrays) != set(names):
            raise ValueError("its arrays have other names than the model's")
        for name, array in arrays.items():
            if array.shape != (shape := self._specs[name][0]):
                raise ValueError(f"its array {name} has shape {array.shape}, not {shape}")
            if not np.isfinite(array).all():
                raise ValueError("its update holds NaN or infinity, so its training diverged")
