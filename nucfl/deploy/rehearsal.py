"""`nucfl check KIT`: trying the way from a site to its server before the day, with no study."""

import socket
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from grpc import RpcError, StatusCode

from nucfl import __version__
from nucfl.deploy import wire
from nucfl.deploy.address import Address
from nucfl.deploy.diagnosis import diagnose
from nucfl.deploy.kits import ServerKit, SiteKit, read_role, read_server_kit, read_site_kit
from nucfl.deploy.node import knock
from nucfl.deploy.proxy import find_route
from nucfl.errors import InputError, RunError, listing, visible

_CONNECT_SECONDS = 10


def check_kit(folder: Path, listen: str | None) -> Iterator[str]:
    """Yield a line for each step that works. The first that does not is an error."""
    if read_role(folder) == "server":
        kit = read_server_kit(folder)
        return _await_sites(kit, kit.address.listening(listen))
    if listen:
        raise InputError(f"--listen is for the server's kit, and {folder} is a site's.")
    return _call_server(read_site_kit(folder))


def _await_sites(kit: ServerKit, listen: Address) -> Iterator[str]:
    from nucfl.deploy.link import open_link  # it imports PyTorch, which a site's check can spare

    with (
        tempfile.TemporaryDirectory() as folder,
        open_link(kit, listen, Path(folder, "link")) as link,
    ):
        yield f"Listening on {listen}, for sites that call {kit.address}."
        yield f"Ask {listing(kit.sites, len(kit.sites))} to run nucfl check on their kits."
        try:
            while kit.sites.keys() - link.fleet.checked:
                link.wait(1)
        except KeyboardInterrupt:
            missing = sorted(kit.sites.keys() - link.fleet.checked)
            raise RunError(f"No check has passed from {listing(missing, len(missing))}.") from None
    yield "Every site can reach this server."


def _call_server(kit: SiteKit) -> Iterator[str]:
    yield f"Kit: {kit.name}, for {kit.server}."
    route = find_route(kit.server.host)
    if route.proxy:  # the proxy looks the name up, and this machine may be unable to
        yield f"Proxy: the server is called{route.words}."
    else:
        yield f"Proxy: none{'. The server is called' * bool(route.words)}{route.words}."
        yield from _open_port(kit.server)
    try:
        told, refusal = knock(kit), None
    except RpcError as error:
        told, refusal = dict(error.trailing_metadata() or ()), error
    if refusal and refusal.code() == StatusCode.UNIMPLEMENTED:
        raise RunError(f"The server runs an earlier nucfl than {__version__}. Install the same.")
    if refusal and wire.TIME_HEADER not in told:
        raise RunError(f"Cannot join {kit.server}: {diagnose(refusal, kit, False)}.")
    yield "TLS: the server's certificate is from this kit's CA, and it knows this site's key."
    ahead = (datetime.now(UTC) - datetime.fromisoformat(told[wire.TIME_HEADER])).total_seconds()
    clock = f"{abs(ahead):,.0f} s {'ahead of' if ahead > 0 else 'behind'} the server's"
    if refusal:
        raise RunError(f"This machine's clock is {clock}, which is too far. Set the time on both.")
    yield f"Clock: {clock if abs(ahead) >= 1 else 'the same as the server has'}."
    if (release := told[wire.RELEASE_HEADER]) != __version__:
        raise RunError(
            f"The server runs nucfl {visible(release)}, and this site {__version__}. "
            "Install the same."
        )
    yield f"Version: nucfl {__version__} on both."
    yield "This site can reach its server."


def _open_port(server: Address) -> Iterator[str]:
    try:
        found = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise RunError(
            f"This machine cannot look up the name {server.host} ({error.strerror}). Check the "
            "address in kit.json, or name your network's proxy in $https_proxy."
        ) from error
    yield f"Address: {listing(dict.fromkeys(place[4][0] for place in found))}."
    try:
        socket.create_connection((server.host, server.port), _CONNECT_SECONDS).close()
    except ConnectionRefusedError as error:
        raise RunError(
            f"Nothing listens at {server}. Ask the coordinator to run nucfl check on the server's "
            "kit, which listens until every site has called."
        ) from error
    except OSError as error:
        raise RunError(
            f"{server} does not answer ({error.strerror or error}). A firewall must let this "
            f"machine call port {server.port} there, or $https_proxy must name a proxy that does."
        ) from error
    yield f"Port: {server.port} is open."
