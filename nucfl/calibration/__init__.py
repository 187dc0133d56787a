"""Losses, similarities, metrics and post-hoc methods: plain functions, free of Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nucfl.calibration.metrics import ece, sce
    from nucfl.calibration.posthoc.temperature import fit_temperature

__all__ = ["ece", "fit_temperature", "sce"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nucfl.calibration' has no attribute {name!r}")
    module = "posthoc.temperature" if name == "fit_temperature" else "metrics"
    return getattr(import_module(f"nucfl.calibration.{module}"), name)
