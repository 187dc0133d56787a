"""Finding the loss that the [calibration] section names, and that loss's own keys."""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import create_model

from nucfl.calibration.losses import LOSSES
from nucfl.calibration.penalties import PENALTIES
from nucfl.config.plugins import look_up
from nucfl.config.sections import Calibration
from nucfl.config.settings import Settings, validate
from nucfl.errors import InputError


def choose_base_loss(calibration: Calibration) -> Callable[..., Any] | None:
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
