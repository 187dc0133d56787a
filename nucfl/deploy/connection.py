"""One authenticated gRPC connection from a site to its server."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import grpc
from flwr.app import Message

from nucfl.deploy import wire
from nucfl.deploy.certificates import public_pem, sign
from nucfl.deploy.kits import SiteKit
from nucfl.engines import flower
from nucfl.engines.flower import fleet_pb2, heartbeat_pb2, message_pb2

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


class Connection:
    def __init__(self, channel: grpc.Channel, kit: SiteKit, process: str) -> None:
        self._stub = flower.fleet_pb2_grpc.FleetStub(channel)
        self._kit = kit
        self._process = process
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
        stamp = datetime.now(UTC).isoformat()
        headers = (
            (wire.KEY_HEADER, public_pem(self._kit.key)),
            (wire.TIME_HEADER, stamp),
            (wire.SIGNATURE_HEADER, sign(stamp.encode(), self._kit.key)),
            (wire.PROCESS_HEADER, self._process),
        )
        return method.future(request, timeout=wire.CALL_SECONDS, metadata=headers)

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


@contextmanager
def connect(kit: SiteKit, process: str) -> Iterator[Connection]:
    """Connect. By `process`, the server tells a reconnection from a second user of the kit."""
    credentials = grpc.ssl_channel_credentials(kit.authority)
    with grpc.secure_channel(f"dns:///{kit.server}", credentials, _OPTIONS.items()) as channel:
        connection, stop = Connection(channel, kit, process), threading.Event()
        threading.Thread(target=connection.beat_until, args=(stop,), daemon=True).start()
        try:
            yield connection
        finally:
            stop.set()
