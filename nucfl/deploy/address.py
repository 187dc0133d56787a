"""HOST:PORT, as users write it."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Self

from nucfl.errors import InputError

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str) -> Self:
        host, _, port = text.strip().rpartition(":")
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
            valid = as_ip(host) is not None
        else:
            valid = re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", host) is not None
        if not (valid and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(
                f"{option} takes HOST:PORT, as in fl.example.org:9092 or [2001:db8::1]:9092, "
                f"but got {text!r}."
            )
        if ":" in host and (ip := as_ip(host)):
            # gRPC compares an address with the certificate's as text, in this shortest form.
            host = socket.inet_ntop(socket.AF_INET6, ip.packed)
        return cls(host.lower(), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listening(self, option: str | None = None) -> "Address":
        """Return --listen's address, or else every interface, since the host may be a router's."""
        if option:
            return self.parse(option, "--listen")
        ip = as_ip(self.host)
        if self.host == "localhost":
            return Address("127.0.0.1", self.port)
        if ip and ip.is_loopback:
            return self
        return Address("::" if ip and ip.version == 6 else "0.0.0.0", self.port)
