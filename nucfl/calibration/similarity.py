"""NUCFL's weight beta: how much a site's update resembles the federation's previous one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

REVERSED_CAP = 10.0
# A Gram matrix is rows x rows, so a taller tensor is compared on evenly spaced rows.
MAX_ROWS = 2048

Matrix = NDArray[np.float32]


class Similarity:
    """Compares updates with one reference, whose half of the work is done once."""

    def __init__(self, kind: str, reference: Sequence[Tensor]) -> None:
        self._kind = kind
        with _on_one_thread():
            self._reference = [(own, float(own.dot(own))) for own in self._embed(reference)]

    def __call__(self, update: Sequence[Tensor]) -> float:
        """A number in [0, 1], and 0 where either update is zero."""
        with _on_one_thread():
            pairs = zip(self._reference, self._embed(update), strict=True)
            sums = [(float(a.dot(b)), square, float(b.dot(b))) for (a, square), b in pairs]
        if self._kind == "cosine" and sums:
            sums = [tuple(np.sum(sums, 0).tolist())]
        cosines = [
            cross / math.sqrt(left * right)
            for cross, left, right in sums
            if math.isfinite(cross) and 0 < left < math.inf and 0 < right < math.inf
        ]
        return min(max(fmean(cosines), 0.0), 1.0) if cosines else 0.0

    def _embed(self, tensors: Sequence[Tensor]) -> list[Any]:
        if self._kind == "cosine":
            return [tensor.reshape(-1) for tensor in tensors]
        gram = _rbf_gram if self._kind == "rbf-cka" else _linear_gram
        return [gram(own).ravel() for own in tensors if own.ndim >= 2 and own.shape[0] >= 2]


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """NumPy's sums are then the same on every engine. A zero update's NaN is left out later."""
    with _find_blas().limit(limits=1), np.errstate(all="ignore"):
        yield


@cache
def _find_blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _linear_gram(tensor: Tensor) -> Matrix:
    # NumPy multiplies out only one triangle of a Gram matrix, which PyTorch cannot.
    rows: Any = tensor.float().numpy() if tensor.is_cpu else tensor
    rows = rows.reshape(len(rows), -1)[:: math.ceil(len(rows) / MAX_ROWS)]
    centred = rows - rows.sum(0) / len(rows)
    gram = centred @ centred.T
    # CKA ignores scale. Removing it here keeps the later squares inside float32.
    gram /= gram.trace()
    return np.asarray(gram if tensor.is_cpu else gram.cpu())


def _rbf_gram(tensor: Tensor) -> Matrix:
    gram = _linear_gram(tensor)
    lengths = gram.diagonal()
    distances = np.maximum(lengths + lengths[:, None] - 2 * gram, 0)
    kernel = np.exp(distances / (-2 * _median(distances)))
    means = kernel.mean(0)
    return np.asarray(kernel - means - means[:, None] + means.mean())


def _median(values: Matrix) -> float:
    # Several times quicker than np.median, which partitions twice.
    middle = values.size // 2
    parted = np.partition(values, middle, axis=None)
    upper = float(parted[middle])
    return upper if values.size % 2 else (upper + float(parted[:middle].max())) / 2


class Beta:
    """The weight through one round: measured after the first step, and as each later epoch starts.

    `measure` gives the similarity of the update so far. It is None in round 1, when there is no
    previous update, and unused by a constant weight.
    """

    def __init__(
        self, weight: float | str, measure: Callable[[], float] | None, reverse: bool = False
    ) -> None:
        self.value = 0.0 if isinstance(weight, str) else weight
        self._steps = 0
        self._measure = measure if isinstance(weight, str) else None
        self._reverse = reverse
        self._due = False
        self._total = 0.0

    def start_epoch(self) -> None:
        self._due = self._steps > 0

    def next_step(self) -> float:
        if self._measure is not None and (self._due or self._steps == 1):
            similarity = self._measure()
            self.value = 1 / max(similarity, 1 / REVERSED_CAP) if self._reverse else similarity
        self._due = False
        self._steps += 1
        self._total += self.value
        return self.value

    @property
    def mean(self) -> float:
        return self._total / self._steps if self._measure and self._steps else self.value
