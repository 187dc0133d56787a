"""NUCFL's weight beta: how much a site's update resembles the federation's previous one."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

REVERSED_CAP = 10.0
# A Gram matrix is rows x rows, so a taller tensor is compared on evenly spaced rows.
MAX_ROWS = 2048


class Similarity:
    """Compares updates with one reference, whose half of the work is done once."""

    def __init__(self, kind: str, reference: Sequence[Tensor]) -> None:
        self._kind = kind
        self._reference = self._embed(reference)
        self._squares = _dots(self._reference, self._reference)

    def __call__(self, update: Sequence[Tensor]) -> float:
        """A number in [0, 1], and 0 where either update is zero."""
        own = self._embed(update)
        sums = np.stack([_dots(self._reference, own), self._squares, _dots(own, own)], 1)
        if self._kind == "cosine":
            sums = sums.sum(0, keepdims=True)
        cross, left, right = sums[np.isfinite(sums).all(1) & (sums[:, 1:] > 0).all(1)].T
        return float(np.clip((cross / np.sqrt(left * right)).mean(), 0, 1)) if len(cross) else 0.0

    def _embed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._kind == "cosine":
            return [tensor.reshape(-1) for tensor in tensors]
        gram = _rbf_gram if self._kind == "rbf-cka" else _linear_gram
        return [
            gram(tensor.flatten(1)[:: math.ceil(len(tensor) / MAX_ROWS)]).reshape(-1)
            for tensor in tensors
            if tensor.ndim >= 2 and len(tensor) >= 2
        ]


def _dots(left: Sequence[Tensor], right: Sequence[Tensor]) -> NDArray[np.float64]:
    dots = [a.dot(b) for a, b in zip(left, right, strict=True)]
    return torch.stack(dots).cpu().numpy().astype(np.float64) if dots else np.zeros(0)


def _linear_gram(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(0)
    gram = centred @ centred.T
    # CKA ignores scale. Removing it here keeps the later squares inside float32.
    return gram.div_(gram.trace())


def _rbf_gram(rows: Tensor) -> Tensor:
    gram = _linear_gram(rows)
    lengths = gram.diagonal().clone()
    distances = gram.mul_(-2).add_(lengths).add_(lengths[:, None]).clamp_min_(0)
    kernel = distances.div_(-2 * _median(distances)).exp_()
    means = kernel.mean(0)
    return kernel.sub_(means).sub_(means[:, None]).add_(means.mean())


def _median(values: Tensor) -> float:
    # Several times quicker than torch.median, which also skips the mean of the middle pair.
    middle = values.numel() // 2
    parted = np.partition(values.cpu().numpy(), middle, axis=None)
    upper = float(parted[middle])
    return upper if values.numel() % 2 else (upper + float(parted[:middle].max())) / 2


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
