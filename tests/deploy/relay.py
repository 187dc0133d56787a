"""A TCP relay on loopback that stands in for a slow link, or for a NAT that forgets a flow."""

import math
import socket
import threading
import time
from contextlib import ExitStack, suppress

from nucfl.deploy.address import Address


class Relay(ExitStack):
    def __init__(self, port, bytes_per_second=math.inf, drop_after=math.inf):
        super().__init__()
        self._port, self._rate, self._drop_after = port, bytes_per_second, drop_after
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = Address(*self._listener.getsockname())
        self.forwarded, self.connected_at, self.dropped_at = 0, [], math.inf
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                site = self.enter_context(self._listener.accept()[0])
                server = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
                self.connected_at.append(time.monotonic())
                for ends in ((site, server), (server, site)):
                    arguments = *ends, self.connected_at[-1]
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _forward(self, source, target, opened):
        with suppress(OSError):
            while data := source.recv(4096):
                if self.forwarded > self._drop_after:
                    self.dropped_at = min(self.dropped_at, time.monotonic())
                if not opened < self.dropped_at < math.inf:  # a dropped flow swallows its bytes
                    self.forwarded += len(data)
                    time.sleep(len(data) / self._rate)
                    target.sendall(data)
