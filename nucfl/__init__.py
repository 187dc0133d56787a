"""Federated learning whose confidences can be trusted."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nucfl.api import load, run
    from nucfl.errors import InputError, RunError

__version__ = "0.2.0"
__all__ = ["InputError", "RunError", "load", "run"]

# Flower and Ray read these when they are imported. A value that the user set stays.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# gRPC's own resolver passes over the system's, which alone knows .local and NetBIOS names.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nucfl' has no attribute {name!r}")
    return getattr(import_module("nucfl.errors" if name.endswith("Error") else "nucfl.api"), name)
