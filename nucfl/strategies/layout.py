"""A model's named arrays as one vector of trainable parameters, with the buffers apart."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from nucfl.errors import InputError, listing
from nucfl.protocol.records import Arrays
from nucfl.strategies.algorithm import Sums, Vector

_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


class ParameterLayout:
    def __init__(self, arrays: Arrays, buffers: Collection[str] | None) -> None:
        if buffers is None:
            buffers = [name for name in arrays if name.endswith(_BATCH_NORM)]
        if unknown := set(buffers) - set(arrays):
            raise InputError(f"buffers names arrays that the model lacks: {listing(unknown)}.")
        self.arrays = arrays
        self.parameters = [n for n, a in arrays.items() if n not in buffers and a.dtype.kind == "f"]
        self.buffers = [name for name in arrays if name not in self.parameters]
        if not self.parameters:
            raise InputError("The model has no floating-point arrays to train.")
        self.sizes = [arrays[name].size for name in self.parameters]

    @cached_property
    def weights(self) -> Vector:
        return self.flatten(self.arrays)

    def flatten(self, arrays: Arrays) -> Vector:
        parts = [arrays[name].reshape(-1) for name in self.parameters]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def unflatten(self, vector: Vector, dtype: type | None = None) -> Arrays:
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        likes = (self.arrays[name] for name in self.parameters)
        return {
            name: part.reshape(like.shape).astype(dtype or like.dtype, copy=False)
            for name, part, like in zip(self.parameters, parts, likes, strict=True)
        }

    def assemble(self, vector: Vector, buffers: Arrays) -> Arrays:
        """All arrays in their first order and dtypes."""
        with np.errstate(over="ignore"):  # the caller checks for infinity
            arrays = {**buffers, **self.unflatten(vector)}
        return {name: np.asarray(arrays[name], like.dtype) for name, like in self.arrays.items()}

    def add_buffers(self, sums: Sums, arrays: Arrays, examples: int) -> None:
        for name in self.buffers:
            if self.arrays[name].dtype.kind == "f":
                sums.add(f"buffer {name}", arrays[name], examples)
            else:
                sums.counters.setdefault(name, arrays[name].copy())

    def mean_buffers(self, sums: Sums) -> Arrays:
        """The plain mean, since extrapolating can make a variance negative."""
        averaged = (name for name in self.buffers if name not in sums.counters)
        return {name: sums.mean(f"buffer {name}") for name in averaged} | sums.counters


def has_overflowed(array: Vector, sent: Vector) -> bool:
    """A buffer such as an attention mask may hold infinity, where it was sent so."""
    finite = np.isfinite(array)
    return not (finite.all() or (finite | (array == sent) | np.isnan(sent)).all())
