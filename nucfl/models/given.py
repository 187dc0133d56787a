"""A model that exists already: a risk in a column, or a finished model with its calibration."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc import posthoc_method
from nucfl.data.schema.features import SUREST
from nucfl.data.schema.schema import Schema
from nucfl.models.architectures import Shape

_LEAST_PROBABILITY = 1e-30  # float32, as in ONNX, can hold it


class Given(BaseModel):
    """What a model's card says of the model that was given. Its own calibrator comes after."""

    calibrators: list[Calibrator] = Field(default_factory=list, max_length=100)  # in turn


class Risk(nn.Module):
    """The log-odds of the first input, which is a risk that nothing has scaled."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        # It is 1 for the class whose risk this is, and 0 for the other.
        self.outcome = nn.Parameter(torch.zeros(classes))

    def forward(self, encoded: Tensor) -> Tensor:
        risk = encoded[:, :1]
        return (risk.clamp(SUREST, 1).log() - (1 - risk).clamp(SUREST, 1).log()) * self.outcome


class _Calibration(nn.Module):
    """From logits to the logs of calibrated probabilities, which serve as logits again."""

    def __init__(self, calibrator: Calibrator) -> None:
        super().__init__()
        self._method, self._names = posthoc_method(calibrator.method), list(calibrator.values)
        self._correction = calibrator.correction
        self._dtype = torch.float64 if self._method.needs_float64 else torch.float32
        for name, value in calibrator.tensors().items():
            self.register_buffer(name, value.to(self._dtype), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        values = {name: getattr(self, name) for name in self._names}
        probs = self._method.apply(values, logits.to(self._dtype))
        probs = self._correction.apply(probs) if self._correction else probs
        return probs.clamp_min(_LEAST_PROBABILITY).log().float()


class AsGiven(nn.Module):
    """Its logits are those of the model as its users have it, calibration included."""

    def __init__(self, model: nn.Module, calibrators: Sequence[Calibrator]) -> None:
        super().__init__()
        self.model = model
        self.calibration = nn.Sequential(*map(_Calibration, calibrators))

    def forward(self, encoded: Tensor) -> Tensor:
        logits: Tensor = self.calibration(self.model(encoded))
        return logits


def as_given(module: nn.Module, given: Given | None) -> nn.Module:
    return AsGiven(module, given.calibrators).eval() if given else module


def hash_model(weights: Mapping[str, Tensor], schema: Schema, given: Given) -> str:
    """It covers all that decides a prediction, so a site can check what it is sent against it."""
    layout = schema.model_dump_json(exclude={"is_grouped"}, exclude_defaults=True)
    digest = hashlib.sha256((layout + given.model_dump_json(exclude_defaults=True)).encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
