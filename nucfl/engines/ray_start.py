"""Starting Ray quietly and on loopback, or joining a cluster."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from nucfl.errors import InputError, RunError, missing_extra

# Otherwise Ray swaps loopback for the host's routable address, on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A small model reaches a worker sooner in the call itself than through Ray's object store.
_DIRECT_CALLS = {"RAY_max_direct_call_object_size": str(4 << 20)}
# Otherwise glibc gives each step's activations back to the system, which must clear them again.
_WARM_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
# Otherwise Ray hides every GPU from a worker that has no share of one, but opens one by name.
SHOW_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}

log = logging.getLogger("nucfl")


def has_ray() -> bool:
    return find_spec("ray") is not None


def check_ray() -> None:
    if has_ray():
        return
    need = "This run needs Ray, or else --engine inline"
    if sys.platform == "win32" and sys.version_info >= (3, 13):
        raise InputError(f"{need}. On Windows, Ray needs Python 3.12 or older, or WSL.")
    raise missing_extra(need, "simulation")


def is_ray_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def start_ray(address: str | None, meanwhile: Callable[[], object] = lambda: None) -> Iterator[Any]:
    """Yield the ray module. A Ray that the caller has already started is used, and left running.

    `meanwhile` is work to do while a node of our own is starting.
    """
    if is_ray_running():
        yield sys.modules["ray"]
        return
    check_ray()
    with ExitStack() as stack:
        defaults = SHOW_GPUS if address else SHOW_GPUS | _LOOPBACK | _DIRECT_CALLS
        for name in defaults.keys() - os.environ.keys():
            os.environ[name] = defaults[name]
            stack.callback(os.environ.pop, name)
        # Workers must find a user's own `module:name` wherever this process found it.
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address:
            _check_reachable(address)
            options["runtime_env"] = {"env_vars": variables}
        else:
            node = stack.enter_context(_start_node(variables))
            meanwhile()
        ray = _import_ray()
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address or _read_address(node), **options)
        except (RuntimeError, ConnectionError) as error:
            if not address:
                raise
            raise InputError(
                f"Cannot join the Ray cluster at {address}. This machine must be one of its nodes "
                f"(ray start --address={address}), with the same Ray and Python. Ray says: {error}"
            ) from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray put its own there
        if not address and node.stdout:
            watched = node.stdout.fileno(), (ended := threading.Event())
            threading.Thread(target=_watch, args=watched, daemon=True).start()
            stack.callback(ended.set)
        yield ray


def _watch(node_output: int, ended: threading.Event) -> None:
    """Once its node is dead, Ray ends this process from C++, so no exception could say this."""
    with suppress(OSError):  # the pipe is closed as the run ends
        os.read(node_output, 1)
    if not ended.is_set():
        log.error(
            "Error: Ray's node on this machine has died, perhaps for lack of memory. Finished "
            "rounds are saved: repeat the command with --resume, and its folder as --out."
        )


def _import_ray() -> Any:
    """In a notebook, Ray would ask for widgets that nucfl never shows."""
    logging.getLogger("ray.widgets").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        import ray
    return ray


def _start_node(variables: dict[str, str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", "nucfl.engines.ray_node"],
        env=_WARM_HEAP | os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that Ctrl-C reaches the driver alone
    )


def _read_address(node: subprocess.Popen[str]) -> str:
    if not (address := next(iter(node.stdout or ()), "").strip()):
        raise RunError("Ray did not start; its own words are above. Try --engine inline.")
    return address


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
