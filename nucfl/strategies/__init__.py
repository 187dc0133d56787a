"""Flower strategies, and the base class for an algorithm of your own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nucfl.strategies.algorithm import Algorithm
    from nucfl.strategies.named import FedAvg, FedDyn, FedNova, FedProx, Scaffold
    from nucfl.strategies.nucfl import NUCFL
    from nucfl.strategies.posthoc import calibrate

__all__ = ["NUCFL", "Algorithm", "FedAvg", "FedDyn", "FedNova", "FedProx", "Scaffold", "calibrate"]
_MODULES = {"NUCFL": "nucfl", "Algorithm": "algorithm", "calibrate": "posthoc"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nucfl.strategies' has no attribute {name!r}")
    return getattr(import_module(f"nucfl.strategies.{_MODULES.get(name, 'named')}"), name)
