"""A fitted post-hoc method: a name, and the arrays that turn logits into probabilities."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field

from nucfl.calibration.metrics import Floats
from nucfl.calibration.posthoc import posthoc_method
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.config.settings import Settings
from nucfl.core.request import Arrays

if TYPE_CHECKING:
    from torch import Tensor


class Calibrator(Settings):
    method: str = "none"
    values: dict[str, list[Any]] = Field(default_factory=dict)
    correction: SiteCorrection | None = None  # a site's own, which follows the method

    @classmethod
    def of(cls, method: str, arrays: Arrays) -> Self:
        return cls(method=method, values={name: array.tolist() for name, array in arrays.items()})

    @property
    def temperature(self) -> float | None:
        return float(self.values["temperature"][0]) if "temperature" in self.values else None

    def tensors(self) -> dict[str, "Tensor"]:
        import torch  # late, so that a run can start Ray before it loads PyTorch

        return {k: torch.from_numpy(np.array(v, np.float64)) for k, v in self.values.items()}

    def __call__(self, logits: Floats) -> Floats:
        import torch

        probs = posthoc_method(self.method).apply(self.tensors(), torch.tensor(logits)).numpy()
        return self.correction(probs) if self.correction else probs
