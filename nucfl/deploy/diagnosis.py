"""Why a site's call to its server failed, in words for the site's operator."""

import os
import socket
import ssl
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from grpc import RpcError, StatusCode

from nucfl.deploy.kits import SiteKit
from nucfl.errors import InputError

_NOT_YET_VALID = 9  # OpenSSL's code; a device without a clock battery starts in the past
_WRONG_CLOCK = "this machine's clock differs from the server's; set the time on both"
_REMEDIES = {
    StatusCode.PERMISSION_DENIED: "Ask the coordinator for a new kit. "
    "A site added during a run is known once the server is started again.",
    StatusCode.ALREADY_EXISTS: "Stop the other one, or ask the coordinator for a kit of your own.",
}


def diagnose(error: RpcError, kit: SiteKit, joined_before: bool) -> str:
    """The cause. Raises InputError where trying again cannot help."""
    code, details = error.code(), str(error.details()).rstrip(".")
    if code in _REMEDIES:
        raise InputError(
            f"{kit.server} refused {kit.name}: {details}. {_REMEDIES[code]}"
        ) from error
    if code == StatusCode.UNAUTHENTICATED and "timestamp" in details:
        return _WRONG_CLOCK
    if code == StatusCode.DEADLINE_EXCEEDED:
        return f"it does not answer{_via_proxy(kit)}"
    if code != StatusCode.UNAVAILABLE:
        return details
    fault = None if _via_proxy(kit) else _certificate_fault(kit)
    if fault is None:
        return f"it cannot be reached{_via_proxy(kit)} ({details.rpartition('last error: ')[2]})"
    if fault.verify_code == _NOT_YET_VALID:
        return _WRONG_CLOCK
    distrust = f"its certificate is not trusted by this kit's CA ({fault.verify_message})"
    if joined_before:  # the kit is right, so something on the way is answering instead
        return distrust
    raise InputError(
        f"Refused to join {kit.server}: {distrust}. The site's and the server's kits must come "
        "from the same nucfl provision folder, and a load balancer must pass TCP through."
    ) from error


def _via_proxy(kit: SiteKit) -> str:
    """Names the variable that gRPC obeys, but not its value, which may hold a password."""
    names = [name for name in ("grpc_proxy", "https_proxy", "http_proxy") if os.getenv(name)]
    exempt = os.getenv("no_grpc_proxy", os.getenv("no_proxy", ""))  # noqa: SIM112 - as gRPC does
    if not names or proxy_bypass_environment(kit.server.host, {"no": exempt}):
        return ""
    return f" through the proxy in ${names[0]}; to connect directly, add it to $no_proxy"


def _certificate_fault(kit: SiteKit) -> ssl.SSLCertVerificationError | None:
    """gRPC reports a bad certificate as it does a server that is down, so ask TLS directly."""
    context = ssl.create_default_context(cadata=kit.authority.decode())
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((kit.server.host, kit.server.port), timeout=3) as plain:
            context.wrap_socket(plain, server_hostname=kit.server.host).close()
    except ssl.SSLCertVerificationError as fault:
        return fault
    except OSError:
        return None
    return None
