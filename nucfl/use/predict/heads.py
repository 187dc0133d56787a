"""From a model's logits to all that it gives. `predict` and the ONNX graph run this one code."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nucfl.calibration.metrics import Floats, Mask
from nucfl.calibration.posthoc import posthoc_method
from nucfl.evaluation.thresholds.decisions import Decisions, decide
from nucfl.runs.model import Card
from nucfl.tasks import task_of


class Calibration(nn.Module):
    """One risk's calibrator, with a site's correction."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        super().__init__()
        self._method, self._correction = posthoc_method(card.calibrator_method), card.correction
        self._names = list(card.calibrator_values)
        for name, value in card.calibrator.tensors().items():
            self.register_buffer(name, value.to(dtype))

    def forward(self, logits: Tensor) -> Tensor:
        probs = self._method.apply({name: getattr(self, name) for name in self._names}, logits)
        return self._correction.apply(probs) if self._correction else probs


class Heads(nn.Module):
    """Thresholds are lowered by `rounding`, in log-odds."""

    def __init__(self, card: Card, dtype: torch.dtype = torch.float64, rounding: float = 0) -> None:
        super().__init__()
        self._card, self._task, self._rounding = card, task_of(card.data_schema), rounding
        self._cards, self._dtype = self._task.split_card(card), dtype
        self.calibrations = nn.ModuleList(Calibration(own, dtype) for own in self._cards)

    def forward(
        self, logits: Tensor, unusable: Tensor
    ) -> tuple[dict[str, Tensor], list[Decisions]]:
        logits, task = logits.to(self._dtype), self._task
        pairs = zip(self.calibrations, task.risks, strict=True)
        probs = [calibrate(task.reduce(logits, output)) for calibrate, output in pairs]
        # Where the model overflows, `predict` stops. A graph cannot, so it refers the row.
        unusable = unusable | torch.cat(probs, 1).isnan().any(1)
        decisions = [
            decide(card, own + self._rounding * own * (1 - own), unusable)
            for card, own in zip(self._cards, probs, strict=True)
        ]
        return task.conclude(self._card, logits, probs, decisions), decisions

    def on_arrays(self, logits: Floats, unusable: Mask) -> tuple[dict[str, Any], list[Decisions]]:
        outputs, decisions = self(torch.tensor(logits), torch.tensor(unusable))
        return _to_arrays(outputs), [
            replace(own, **_to_arrays(vars(own) | {"doubts": _to_arrays(own.doubts)}))
            for own in decisions
        ]


def _to_arrays(values: dict[str, Any]) -> dict[str, Any]:
    return {k: own.numpy() if isinstance(own, Tensor) else own for k, own in values.items()}
