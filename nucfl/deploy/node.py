"""A site's long-lived node: it answers messages with the one ClientApp that it was given.

Unlike a stock SuperNode it never fetches an app bundle, starts no process and opens no port.
"""

import logging
import os
import secrets
import socket
import ssl
import time
from contextlib import suppress
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from grpc import RpcError, StatusCode

from nucfl.deploy.connection import Connection, WithdrawnError, connect
from nucfl.deploy.kits import SiteKit
from nucfl.deploy.wire import FINISHED, Serialized, serialize
from nucfl.engines.flower import ErrorCode
from nucfl.errors import InputError, RunError
from nucfl.runtime.devices import check_devices

log = logging.getLogger("nucfl")

PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 3.0
_NOT_YET_VALID = 9  # OpenSSL's code; a device without a clock battery starts in the past
_WRONG_CLOCK = "this machine's clock differs from the server's; set the time on both"
_REMEDIES = {
    StatusCode.PERMISSION_DENIED: "Ask the coordinator for a new kit. "
    "A site added during a run is known once the server is started again.",
    StatusCode.ALREADY_EXISTS: "Stop the other one, or ask the coordinator for a kit of your own.",
}


class Node:
    def __init__(self, kit: SiteKit, app: ClientApp, patience: float | None = None) -> None:
        self._kit = kit
        self._app = app
        self._patience = patience
        # Both outlive a connection, so that no transfer or training is repeated after a break.
        self._received: dict[str, bytes] = {}
        self._replies: dict[str, Serialized] = {}

    def run(self) -> None:
        """Take part until the server says that the run has finished."""
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        process, joined = secrets.token_hex(8), False
        lost_at: float | None = None
        last_cause = ""
        while True:
            try:
                with connect(self._kit, process) as connection:
                    log.info("Joined %s as %s.", self._kit.server, self._kit.name)
                    joined, lost_at, last_cause = True, None, ""
                    self._answer_until_finished(connection)
                    return
            except RpcError as error:
                cause = diagnose(error, self._kit, joined)
            if cause != last_cause:
                log.warning("Waiting for %s: %s.", self._kit.server, cause)
            last_cause, lost_at = cause, lost_at or time.monotonic()
            waited = time.monotonic() - lost_at
            if self._patience is not None and waited >= self._patience:
                raise RunError(f"Gave up on {self._kit.server} after {waited:.0f} s: {cause}.")
            time.sleep(min(PAUSE_SECONDS + waited / 20, LONGEST_PAUSE_SECONDS))

    def _answer_until_finished(self, connection: Connection) -> None:
        while True:
            offer = connection.poll()
            if offer is None:
                time.sleep(PAUSE_SECONDS / 5)  # a stock SuperLink does not hold the call open
                continue
            envelope, tree = offer
            if envelope.metadata.message_type == FINISHED:
                with suppress(RpcError, WithdrawnError):  # the server may have left already
                    connection.upload(serialize(Message(RecordDict(), reply_to=envelope)))
                return
            try:
                if tree.object_id not in self._replies:
                    self._replies.clear()
                    reply = self._answer(connection.download(envelope, tree, self._received))
                    self._replies[tree.object_id] = serialize(reply)
                connection.upload(self._replies[tree.object_id])
                if self._replies[tree.object_id].envelope.has_error():
                    check_devices()  # only a new process gets a failed GPU back
            except WithdrawnError:
                log.warning("The server no longer wants this reply: its deadline has passed.")
                time.sleep(PAUSE_SECONDS)

    def _answer(self, message: Message) -> Message:
        context = Context(
            message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {}
        )
        try:
            return self._app(message, context)
        except Exception as error:  # noqa: BLE001 - no message may end the site
            log.warning("Refused a %r message: %s", message.metadata.message_type, error)
            reason = "this site runs only nucfl, and could not answer; its own log says why"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def diagnose(error: RpcError, kit: SiteKit, joined_before: bool) -> str:
    """Tell the operator why a call failed. Raise InputError if trying again cannot help."""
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
    fault = None if _via_proxy(kit) else _certificate_error(kit)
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
    """Name the variable that gRPC obeys, but not its value, which may hold a password."""
    names = [name for name in ("grpc_proxy", "https_proxy", "http_proxy") if os.getenv(name)]
    exempt = os.getenv("no_grpc_proxy", os.getenv("no_proxy", ""))  # noqa: SIM112 - as gRPC does
    if not names or proxy_bypass_environment(kit.server.host, {"no": exempt}):
        return ""
    return f" through the proxy in ${names[0]}; to connect directly, add it to $no_proxy"


def _certificate_error(kit: SiteKit) -> ssl.SSLCertVerificationError | None:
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
