"""The HTTP proxy that a site's environment names.

gRPC itself reads only lower-case variables, and passes over a value that has no scheme.
"""

import ipaddress
import os
from dataclasses import dataclass
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from nucfl.deploy.address import as_ip

_PROXIES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY")
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy", "NO_PROXY")


@dataclass(frozen=True)
class Route:
    proxy: str = ""  # its URL, which may hold a password
    words: str = ""  # they follow "it cannot be reached", and name only the variable

    @property
    def options(self) -> dict[str, object]:
        return {"grpc.http_proxy": self.proxy} if self.proxy else {"grpc.enable_http_proxy": 0}


def find_route(host: str) -> Route:
    name = next((name for name in _PROXIES if os.getenv(name, "").strip()), None)
    if name is None or _is_exempt(host):
        return Route()
    scheme, _, place = os.environ[name].strip().rpartition("://")
    if scheme.lower() not in ("", "http"):
        return Route(words=f" directly, and ${name} is not used because it is no http:// proxy")
    words = f" through the proxy in ${name}; to connect directly, add it to $no_proxy"
    return Route(f"http://{place}", words)


def _is_exempt(host: str) -> bool:
    listed = next(filter(None, map(os.getenv, _EXEMPTIONS)), "")
    entries = (entry.strip() for entry in listed.split(","))
    is_listed: bool = proxy_bypass_environment(host, {"no": listed})
    return is_listed or any(_is_in_network(host, entry) for entry in entries)


def _is_in_network(host: str, entry: str) -> bool:
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:  # it is a name
        return False
    return (ip := as_ip(host)) is not None and ip in network
