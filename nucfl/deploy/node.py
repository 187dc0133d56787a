"""A site's long-lived node: it answers messages with the one ClientApp that it was given.

Unlike a stock SuperNode it never fetches an app bundle, starts no process and opens no port.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import grpc
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from grpc import RpcError, StatusCode

from nucfl import __version__
from nucfl.deploy import wire
from nucfl.deploy.certificates import public_pem, sign
from nucfl.deploy.diagnosis import diagnose
from nucfl.deploy.kits import SiteKit
from nucfl.deploy.proxy import find_route
from nucfl.engines import flower
from nucfl.engines.flower import ErrorCode, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from nucfl.errors import InputError, RunError, visible
from nucfl.runtime.devices import check_devices

log = logging.getLogger("nucfl")

PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 3.0
_STOPPED = "it has stopped, and this site rejoins by itself when it is started again"
_MOST_CHUNKS_IN_FLIGHT = 8
_FAST_BYTES_PER_SECOND = 2 * wire.CHUNK_BYTES
_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_REQUEST_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # otherwise an earlier connection's back-off applies
    # Pings find a dropped flow while the site trains, and gRPC then dials again by itself.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.http2.ping_timeout_ms": 15_000,
    "grpc.max_reconnect_backoff_ms": 3_000,
}


class WithdrawnError(Exception):
    """The server no longer offers the message, or no longer wants its reply."""


class _Signer:
    def __init__(self, kit: SiteKit, process: str) -> None:
        self._kit, self._process = kit, process
        self._signed = (-math.inf, "", b"")  # when, the time that was signed, and the signature

    def sign(self) -> tuple[tuple[str, str | bytes], ...]:
        """The headers of a call."""
        signed_at, stamp, signature = self._signed
        if time.monotonic() - signed_at > wire.SIGNATURE_SECONDS:
            stamp = datetime.now(UTC).isoformat()
            signature = sign(stamp.encode(), self._kit.key)
            self._signed = time.monotonic(), stamp, signature
        return (
            (wire.KEY_HEADER, public_pem(self._kit.key)),
            (wire.TIME_HEADER, stamp),
            (wire.SIGNATURE_HEADER, signature),
            (wire.PROCESS_HEADER, self._process),
        )


class Connection:
    """One authenticated gRPC connection from a site to its server."""

    def __init__(self, channel: grpc.Channel, kit: SiteKit, process: str) -> None:
        self._stub = flower.fleet_pb2_grpc.FleetStub(channel)
        self._signer = _Signer(kit, process)
        request = fleet_pb2.ActivateNodeRequest(
            public_key=public_pem(kit.key), heartbeat_interval=wire.CALL_SECONDS
        )
        node_id = self._call(self._stub.ActivateNode, request).result().node_id
        self._node = flower.node_pb2.Node(node_id=node_id)

    def poll(self) -> tuple[Message, wire.ObjectTree] | None:
        """Return the next message's envelope. The server holds the call until there is one."""
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        response = self._call(self._stub.PullMessages, request).result()
        if not response.messages_list:
            return None
        envelope = flower.message_from_proto(response.messages_list[0])
        return envelope, response.message_object_trees[0]

    def download(
        self, envelope: Message, tree: wire.ObjectTree, received: dict[str, bytes]
    ) -> Message:
        """`received` gathers the objects, so that a broken-off download can go on."""
        if wire.is_whole(envelope):
            return envelope
        ids, run_id = wire.object_ids(tree), envelope.metadata.run_id
        for stale in received.keys() - ids:
            del received[stale]
        wanted = ids - received.keys()
        requests = (
            message_pb2.PullObjectRequest(node=self._node, run_id=run_id, object_id=object_id)
            for object_id in wanted
        )
        for request, response in self._transfer(self._stub.PullObject, requests):
            if not response.object_available:
                raise WithdrawnError
            received[request.object_id] = response.object_content
        return wire.with_content(envelope, wire.deserialize(tree.object_id, received).content)

    def upload(self, reply: wire.Serialized) -> None:
        request = fleet_pb2.PushMessagesRequest(
            node=self._node,
            messages_list=[flower.message_to_proto(reply.envelope)],
            message_object_trees=[reply.tree],
        )
        offer = self._call(self._stub.PushMessages, request).result()
        requests = (
            message_pb2.PushObjectRequest(
                node=self._node,
                run_id=reply.envelope.metadata.run_id,
                session_id=offer.session_id,
                object_id=object_id,
                object_content=reply.objects[object_id].deflate(),
            )
            for object_id in offer.objects_to_push
        )
        responses = self._transfer(self._stub.PushObject, requests)
        if not (offer.session_id and all(response.stored for _, response in responses)):
            raise WithdrawnError

    def beat_until(self, stop: threading.Event) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=wire.CALL_SECONDS
        )
        while not stop.is_set():
            earliest_next = time.monotonic() + 0.5
            # The node's next call reports the same error. A closed channel raises ValueError.
            with suppress(grpc.RpcError, ValueError):
                self._call(self._stub.SendNodeHeartbeat, request).result()
            stop.wait(earliest_next - time.monotonic())

    def _call(self, method: Any, request: Any) -> grpc.Future:
        return method.future(request, timeout=wire.CALL_SECONDS, metadata=self._signer.sign())

    def _transfer(self, method: Any, requests: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each request and its response. A fast link carries several at once."""
        requests, count = iter(requests), 1
        while batch := list(islice(requests, count)):
            started, size = time.monotonic(), 0
            for request, call in [(each, self._call(method, each)) for each in batch]:
                size += request.ByteSize() + call.result().ByteSize()
                yield request, call.result()
            fast = size > _FAST_BYTES_PER_SECOND * (time.monotonic() - started)
            count = min(count + 1, _MOST_CHUNKS_IN_FLIGHT) if fast else 1


def _open_channel(kit: SiteKit) -> grpc.Channel:
    credentials = grpc.ssl_channel_credentials(kit.authority)
    options = _OPTIONS | find_route(kit.server.host).options
    return grpc.secure_channel(f"dns:///{kit.server}", credentials, options.items())


def knock(kit: SiteKit) -> dict[str, str]:
    """Make one signed call without joining, and return the headers that the server ends it with."""
    with _open_channel(kit) as channel:
        method = flower.fleet_pb2_grpc.FleetStub(channel).GetRun
        headers = (*_Signer(kit, "").sign(), (wire.RELEASE_HEADER, __version__))
        _, call = method.with_call(run_pb2.GetRunRequest(), wire.CALL_SECONDS, headers)
        return dict(call.trailing_metadata())


@contextmanager
def connect(kit: SiteKit, process: str) -> Iterator[Connection]:
    """Connect. By `process`, the server tells a reconnection from a second user of the kit."""
    with _open_channel(kit) as channel:
        connection, stop = Connection(channel, kit, process), threading.Event()
        threading.Thread(target=connection.beat_until, args=(stop,), daemon=True).start()
        try:
            yield connection
        finally:
            stop.set()


class Node:
    def __init__(self, kit: SiteKit, app: ClientApp, patience: float | None = None) -> None:
        self._kit = kit
        self._app = app
        self._patience = patience
        # Both outlive a connection, so that no transfer or training is repeated after a break.
        self._received: dict[str, bytes] = {}
        self._replies: dict[str, wire.Serialized] = {}
        self._is_stopped = False  # the server has said so, which explains why it is away

    def run(self) -> str:
        """Take part until the run has finished. If it did so without this site, return why.

        After any other end of the server it waits, so that a restart needs no operator.
        """
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        process, joined = secrets.token_hex(8), False
        lost_at: float | None = None
        last_cause = ""
        while True:
            try:
                with connect(self._kit, process) as connection:
                    log.info("Joined %s as %s.", self._kit.server, self._kit.name)
                    joined, lost_at, last_cause, self._is_stopped = True, None, "", False
                    return self._answer_until_finished(connection)
            except RpcError as error:
                is_away = error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
                cause = (
                    _STOPPED if self._is_stopped and is_away else diagnose(error, self._kit, joined)
                )
            if cause != last_cause:
                log.warning("Waiting for %s: %s.", self._kit.server, cause)
            last_cause, lost_at = cause, lost_at or time.monotonic()
            waited = time.monotonic() - lost_at
            if self._patience is not None and waited >= self._patience:
                raise RunError(f"Gave up on {self._kit.server} after {waited:.0f} s: {cause}.")
            time.sleep(min(PAUSE_SECONDS + waited / 20, LONGEST_PAUSE_SECONDS))

    def _answer_until_finished(self, connection: Connection) -> str:
        while True:
            offer = connection.poll()
            if offer is None:
                time.sleep(PAUSE_SECONDS / 5)  # a stock SuperLink does not hold the call open
                continue
            envelope, tree = offer
            if (kind := envelope.metadata.message_type) in wire.FAREWELLS:
                with suppress(RpcError, WithdrawnError):  # the server may have left already
                    connection.upload(wire.serialize(Message(RecordDict(), reply_to=envelope)))
                words = _quote(wire.read_farewell(envelope))
                if kind == wire.FINISHED:
                    return words
                if kind == wire.REFUSED:
                    raise InputError(
                        f"The server cannot take this site's data. It says:\n{words}\n"
                        "Settle that here or with the coordinator, then start this site again."
                    )
                log.info("The server has stopped before the end of its run. It says:\n%s", words)
                self._is_stopped = True
                continue
            try:
                if tree.object_id not in self._replies:
                    self._replies.clear()
                    reply = self._answer(connection.download(envelope, tree, self._received))
                    self._replies[tree.object_id] = wire.serialize(reply)
                connection.upload(self._replies[tree.object_id])
                if self._replies[tree.object_id].envelope.has_error():
                    check_devices()  # only a new process gets a failed GPU back
            except WithdrawnError:
                log.warning("The server no longer wants this reply: its deadline has passed.")
                time.sleep(PAUSE_SECONDS)

    def _answer(self, message: Message) -> Message:
        metadata = message.metadata
        context = Context(metadata.run_id, metadata.dst_node_id, {}, RecordDict(), {})
        try:
            return self._app(message, context)
        except Exception as error:  # noqa: BLE001 - no message may end the site
            log.warning("Refused a %r message: %s", metadata.message_type, error)
            reason = "this site runs only nucfl, and could not answer; its own log says why"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _quote(text: str) -> str:
    """Each line is indented, so that none can pass for one of the site's own."""
    return "\n".join(f"  {visible(line)}" for line in text.split("\n")) if text else ""
