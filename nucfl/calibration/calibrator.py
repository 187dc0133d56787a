"""A fitted post-hoc method: a name and some arrays that turn logits into probabilities.

The same tensor code runs at the sites, in `predict` and, traced, in the ONNX file.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nucfl.calibration.fedcal import scale_in_order
from nucfl.calibration.metrics import Floats

# A class that a bin never saw is improbable, not impossible; exact zeros make the NLL infinite.
_STEP_FLOOR = 1e-6


@dataclass(frozen=True)
class Calibrator:
    method: str
    values: Mapping[str, Floats]

    @classmethod
    def temperature(cls, temperature: float) -> Self:
        return cls("temperature", {"temperature": np.array([temperature])})

    @classmethod
    def none(cls) -> Self:
        return cls("none", {})

    @property
    def fitted_temperature(self) -> float | None:
        return float(self.values["temperature"][0]) if "temperature" in self.values else None

    def __call__(self, logits: Floats) -> Floats:
        values = {name: torch.tensor(value) for name, value in self.values.items()}
        return apply(self.method, values, torch.tensor(logits)).numpy()


def apply(method: str, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
    if method == "temperature":
        logits = logits / values["temperature"]
    elif method == "vector":
        logits = logits * values["weight"] + values["bias"]
    elif method == "matrix":
        logits = logits @ values["weight"].T + values["bias"]
    elif method == "fedcal-temperature":
        logits = scale_in_order(values, logits) / values["temperature"]
    elif method == "fedcal":
        logits = scale_in_order(values, logits)
    elif method != "none":
        heights = _step_heights(values["edges"], values["heights"], logits.softmax(1))
        heights = heights.clamp_min(_STEP_FLOOR)
        return heights / heights.sum(1, keepdim=True)
    return logits.softmax(1)


def _step_heights(edges: Tensor, heights: Tensor, probs: Tensor) -> Tensor:
    """Look each probability up in its class's step function; both tables are steps x classes.

    A step's edge is its lower end, exclusive. This is a binary search written out, because ONNX
    has no searchsorted.
    """
    last = edges.shape[0] - 1
    step = torch.zeros_like(probs, dtype=torch.int64)
    for power in reversed(range(last.bit_length())):
        trial = (step + 2**power).clamp_max(last)
        step = torch.where(probs > edges.gather(0, trial), trial, step)
    return heights.gather(0, step)
