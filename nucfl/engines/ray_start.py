"""Starting Ray quietly and on loopback, or joining a cluster."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from nucfl.errors import InputError
from nucfl.runtime.devices import local_gpus, usable_cpus

_LOCAL = {
    # Otherwise Ray swaps loopback for the host's routable address, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_ALWAYS = {
    # A worker that is given no share of a GPU may still be told to open one by name.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def check_ray() -> None:
    if find_spec("ray") is None:
        raise InputError(
            "The ray engine needs Ray. In nucfl's folder, run pip install '.[simulation]'; "
            "or use --engine inline."
        )


@contextmanager
def start_ray(address: str | None) -> Iterator[Any]:
    """Yield the ray module. A Ray that the caller has already started is used, and left running."""
    # Workers must find a user's own `module:name` wherever this process found it.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
    defaults = _ALWAYS | ({} if address else _LOCAL)
    with patch.dict(os.environ, {**defaults, **os.environ, "PYTHONPATH": path}):
        import ray

        if ray.is_initialized():
            yield ray
            return
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            if address:
                _check_reachable(address)
                ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": path}}, **quiet)
            else:
                resources = {"num_cpus": usable_cpus(), "num_gpus": local_gpus()}
                with _without_usage_reporter():
                    ray.init("local", include_dashboard=False, **resources, **quiet)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray put its own there
            yield ray
        finally:
            ray.shutdown()


def _without_usage_reporter() -> AbstractContextManager[object]:
    """Even when told not to report, that process asks the cloud's metadata service where it is."""
    if os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        return nullcontext()
    return patch("ray._private.node.Node.start_api_server")


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Give the head's HOST:PORT, or auto."
        ) from error
