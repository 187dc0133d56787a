"""Why a site's call to its server failed, in its operator's words."""

import socket
import ssl

from cryptography import x509
from grpc import RpcError, StatusCode

from nucfl.deploy.certificates import SERVER_NAME
from nucfl.deploy.kits import SiteKit
from nucfl.deploy.proxy import find_route
from nucfl.deploy.wire import WRONG_TIME
from nucfl.errors import InputError, visible

_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's codes
_SECONDS = 3
_WRONG_CLOCK = "this machine's clock differs from the server's; set the time on both"
_REMEDIES = {
    StatusCode.PERMISSION_DENIED: "Ask the coordinator for a new kit. "
    "A site added during a run is known once the server is started again.",
    StatusCode.ALREADY_EXISTS: "Stop the other one, or ask the coordinator for a kit of your own.",
}


def diagnose(error: RpcError, kit: SiteKit, joined_before: bool) -> str:
    """A clause that says why. Raise InputError if trying again cannot help."""
    code, details = error.code(), visible(error.details()).rstrip(".")
    if code in _REMEDIES:
        remedy = _REMEDIES[code]
        raise InputError(f"{kit.server} refused {kit.name}: {details}. {remedy}") from error
    if code == StatusCode.UNAUTHENTICATED and details == WRONG_TIME:
        return _WRONG_CLOCK
    route = find_route(kit.server.host)
    if code == StatusCode.DEADLINE_EXCEEDED:
        return f"it does not answer{route.words}"
    if code != StatusCode.UNAVAILABLE:
        return details
    fault = None if route.proxy else _certificate_error(kit)
    if fault is None:
        return f"it cannot be reached{route.words} ({details.rpartition('last error: ')[2]})"
    # A device without a clock battery may start at any date, and is set right later.
    if fault.verify_code == _NOT_YET_VALID:
        return _WRONG_CLOCK
    if fault.verify_code == _EXPIRED:
        return (
            "its certificate has expired by this machine's clock; set the time, or ask the "
            "coordinator to run nucfl provision again"
        )
    distrust = f"its certificate is not trusted by this kit's CA ({fault.verify_message})"
    if joined_before or not _is_from_nucfl(kit):
        return f"{distrust}, so a network's portal, or a load balancer that ends TLS, is answering"
    raise InputError(
        f"Refused to join {kit.server}: {distrust}. The site's and the server's kits must come "
        "from the same nucfl provision folder."
    ) from error


def _certificate_error(kit: SiteKit) -> ssl.SSLCertVerificationError | None:
    """gRPC reports a bad certificate as it does a server that is down, so ask TLS directly."""
    try:
        _fetch_certificate(kit, ssl.create_default_context(cadata=kit.authority.decode()))
    except ssl.SSLCertVerificationError as fault:
        return fault
    except OSError:
        return None
    return None


def _is_from_nucfl(kit: SiteKit) -> bool:
    """Whether another federation's server is answering. This only decides if waiting may help."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        shown = x509.load_der_x509_certificate(_fetch_certificate(kit, context))
    except (OSError, ValueError):
        return False
    return shown.subject == SERVER_NAME


def _fetch_certificate(kit: SiteKit, context: ssl.SSLContext) -> bytes:
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection((kit.server.host, kit.server.port), _SECONDS) as plain,
        context.wrap_socket(plain, server_hostname=kit.server.host) as secured,
    ):
        return secured.getpeercert(binary_form=True) or b""
