"""What a site minimises, base loss + weight x penalty, and finding the loss that a config names.

PyTorch is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

import inspect
import typing
from functools import partial
from typing import Any

from pydantic import create_model

from nucfl.calibration.losses import LOSSES
from nucfl.calibration.penalties import DCA, PENALTIES
from nucfl.config.plugins import look_up
from nucfl.config.sections import Calibration
from nucfl.config.settings import Settings, validate
from nucfl.errors import InputError

Loss = Callable[["Tensor", "Tensor"], "Tensor"]


class TaskObjective:
    """A batch's loss, from its logits, its targets and the penalty's weight."""

    def __call__(self, logits: Tensor, targets: Tensor, weight: float, /) -> Tensor:
        raise NotImplementedError

    def differentiate(
        self, logits: Tensor, targets: Tensor, weight: float, /
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient in the logits, which must not be part of a graph."""
        from torch.autograd import grad

        loss = self(logits.requires_grad_(), targets, weight)
        return loss.detach(), grad(loss, logits)[0]


@dataclass(frozen=True)
class Objective(TaskObjective):
    base: Loss | None = None  # None is cross-entropy
    penalty: Loss | None = None
    shift: Tensor | None = None  # added to the base loss's logits; the penalty sees raw ones

    def __call__(self, logits: Tensor, labels: Tensor, weight: float) -> Tensor:
        import torch.nn.functional as F

        log_probs = None
        if self.base is None and self.shift is None:
            log_probs = logits.log_softmax(1)
            loss = F.nll_loss(log_probs, labels)
        else:
            shifted = logits if self.shift is None else logits + self.shift
            loss = (self.base or F.cross_entropy)(shifted, labels)
        if self.penalty is None or weight == 0:
            return loss
        log_probs = logits.log_softmax(1) if log_probs is None else log_probs
        return loss.add(self.penalty(log_probs, labels), alpha=weight)

    def differentiate(self, logits: Tensor, labels: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """On a CPU, the closed forms of cross-entropy and DCA take a third of autograd's time."""
        import torch

        penalty = self.penalty if weight else None
        is_usual = not self.base and self.shift is None and isinstance(penalty, DCA | None)
        if not (is_usual and logits.is_cpu):
            return super().differentiate(logits, labels, weight)
        loss, slopes = _differentiate_dca(logits.numpy(), labels.numpy(), weight if penalty else 0)
        return torch.scalar_tensor(loss), torch.from_numpy(slopes)


def _differentiate_dca(
    logits: NDArray[np.float32], labels: NDArray[np.int64], weight: float
) -> tuple[float, NDArray[np.float32]]:
    """Of cross-entropy + weight x DCA. NumPy's calls cost less than PyTorch's on so few values."""
    import numpy as np

    count, predicted = len(labels), logits.argmax(1)
    rows = np.arange(count)
    with np.errstate(all="ignore"):  # a loss that is not finite ends the round with its cause
        shifted = logits - logits[rows, predicted][:, None]
        slopes = np.exp(shifted)
        totals = slopes.sum(1)
        loss = float((np.log(totals) - shifted[rows, labels]).sum())
    if weight:
        confidence = 1 / totals
        gap = float(confidence.sum()) - int(np.count_nonzero(predicted == labels))
        loss += weight * abs(gap)
        pull = confidence * (weight * ((gap > 0) - (gap < 0)))
        slopes *= ((1 - pull) * confidence)[:, None]
        slopes[rows, predicted] += pull
    else:
        slopes /= totals[:, None]
    slopes[rows, labels] -= 1
    return loss / count, slopes / count


def choose_base_loss(calibration: Calibration) -> Loss | None:
    """Return the loss that replaces cross-entropy, or None if the config names none."""
    loss, settings = _look_up_loss(calibration), loss_settings(calibration)
    return None if loss is LOSSES["none"] else partial(loss, **settings)


def loss_settings(calibration: Calibration) -> dict[str, Any]:
    """A loss's keyword-only arguments are its keys."""
    loss = _look_up_loss(calibration)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(loss).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            # The other arguments' types may exist for the type checker only.
            hints = typing.get_type_hints(loss, localns={"Tensor": Any}, include_extras=True)
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (hints.get(name, Any), default)
    if not fields and not calibration.own_settings:
        return {}
    model = create_model("Loss", __base__=Settings, **fields)
    settings = validate(model, calibration.own_settings, "calibration", Calibration.model_fields)
    return settings.model_dump(exclude_none=True)


def _look_up_loss(calibration: Calibration) -> Callable[..., Any]:
    choices = LOSSES | dict.fromkeys(PENALTIES, LOSSES["none"])  # a penalty adds to cross-entropy
    loss: Callable[..., Any] = look_up("calibration.loss", calibration.loss, choices)
    if not callable(loss):
        raise InputError(f"calibration.loss: {calibration.loss} must be a function.")
    return loss
