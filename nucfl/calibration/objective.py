"""What a site minimises, base loss + weight x penalty, and finding the loss that a config names.

PyTorch is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
        """Cross-entropy and DCA have closed forms, which take a third of autograd's time."""
        from torch.nn.functional import nll_loss

        penalty = self.penalty if weight else None
        if self.base or self.shift is not None or not isinstance(penalty, DCA | None):
            return super().differentiate(logits, labels, weight)
        log_probs, column = logits.log_softmax(1), labels.unsqueeze(1)
        loss, probs = nll_loss(log_probs, labels), log_probs.exp()
        slopes = probs.scatter(1, column, -1.0, reduce="add")
        if penalty:
            gap, gap_slopes = penalty.differentiate(probs, column)
            loss, slopes = loss.add_(gap, alpha=weight), slopes.add_(gap_slopes, alpha=weight)
        return loss, slopes.div_(labels.shape[0])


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
