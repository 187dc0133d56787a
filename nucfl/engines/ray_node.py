"""A Ray node on this machine, as a process that prints its address and ends with its input.

The input closes however the driver ends, even by SIGKILL, and every process of the node is then
stopped. A node that `ray.init` starts inside the driver would leave its agents behind.
"""

import os
import sys
import threading
import time
from contextlib import suppress

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

from nucfl.runtime import usable_cpus


class _QuietNode(Node):  # type: ignore[misc]
    def start_api_server(self, **options: object) -> None:
        """Skip it: even when told not to report usage, it calls the cloud's metadata service."""


def _watch(node: Node) -> None:
    """A second line tells the driver that the node has lost a part that it cannot do without."""
    while not {kind for kind, _ in node.dead_processes()} & {"raylet", "gcs_server"}:
        time.sleep(0.1)
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"dead\n")


def _serve() -> None:
    try:
        settings = RayParams(num_cpus=usable_cpus(), include_dashboard=False, no_monitor=True)
        node = _QuietNode(settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        with suppress(BrokenPipeError):  # the driver has given up already
            os.write(sys.stdout.fileno(), f"{node.address}\n".encode())
        threading.Thread(target=_watch, args=(node,), daemon=True).start()
        sys.stdin.read()
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    _serve()
