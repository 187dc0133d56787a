"""One authenticated gRPC connection from a site to its server."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import grpc
from flwr.app import Message
from flwr.client.grpc_rere_client.node_auth_client_interceptor import NodeAuthClientInterceptor
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
)
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import (
    pull_and_inflate_object_from_tree,
    push_objects,
)

from nucfl.engines.federation.certificates import public_pem
from nucfl.engines.federation.kits import SiteKit
from nucfl.engines.federation.packing import (
    HEARTBEAT_SECONDS,
    MAX_REQUEST_BYTES,
    POLL_SECONDS,
    Parcel,
)

CALL_SECONDS = 20
CHUNK_SECONDS = 300  # two 5 MiB chunks at 0.3 Mbit/s
PARALLEL_CHUNKS = 2


class Connection:
    def __init__(self, stub: FleetStub, node_id: int) -> None:
        self._stub = stub
        self._node = Node(node_id=node_id)

    def poll(self) -> tuple[Message, ObjectTree] | None:
        """The next message's envelope. Our link holds the call open until there is one."""
        request = PullMessagesRequest(node=self._node)
        response = self._stub.PullMessages(request, timeout=POLL_SECONDS + CALL_SECONDS)
        if not response.messages_list:
            return None
        return message_from_proto(response.messages_list[0]), response.message_object_trees[0]

    def download(self, envelope: Message, tree: ObjectTree) -> Message:
        run_id = envelope.metadata.run_id
        pull = partial(self._stub.PullObject, timeout=CHUNK_SECONDS)
        confirm = partial(self._stub.ConfirmMessageReceived, timeout=CALL_SECONDS)
        message = pull_and_inflate_object_from_tree(
            tree,
            make_pull_object_fn_protobuf(pull, self._node, run_id),
            make_confirm_message_received_fn_protobuf(confirm, self._node, run_id),
            return_type=Message,
            max_concurrent_pulls=PARALLEL_CHUNKS,
        )
        return Message(metadata=envelope.metadata, content=message.content)  # type: ignore[call-overload, no-any-return]

    def upload(self, reply: Parcel) -> bool:
        """Whether the server still wanted the reply."""
        request = PushMessagesRequest(
            node=self._node,
            messages_list=[message_to_proto(reply.envelope)],
            message_object_trees=[reply.tree],
        )
        response = self._stub.PushMessages(request, timeout=CALL_SECONDS)
        push = partial(self._stub.PushObject, timeout=CHUNK_SECONDS)
        run_id = reply.envelope.metadata.run_id
        push_objects(
            reply.objects,
            make_push_object_fn_protobuf(push, self._node, run_id, response.session_id),
            object_ids_to_push=set(response.objects_to_push),
            keep_objects=True,
            max_concurrent_pushes=PARALLEL_CHUNKS,
        )
        return bool(response.session_id)

    def beat_until(self, stop: threading.Event) -> None:
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
        while not stop.wait(HEARTBEAT_SECONDS / 2):
            with suppress(
                grpc.RpcError
            ):  # the node's next call meets the same fault and reports it
                self._stub.SendNodeHeartbeat(request, timeout=HEARTBEAT_SECONDS)

    def leave(self) -> None:
        with suppress(grpc.RpcError):  # a server that is gone needs no notice
            self._stub.DeactivateNode(DeactivateNodeRequest(node_id=self._node.node_id), timeout=1)


@contextmanager
def connect(kit: SiteKit) -> Iterator[Connection]:
    options = [
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ("grpc.use_local_subchannel_pool", 1),  # or an earlier connection's back-off would apply
    ]
    credentials = grpc.ssl_channel_credentials(kit.authority)
    with grpc.secure_channel(f"dns:///{kit.server}", credentials, options) as channel:
        signing = NodeAuthClientInterceptor(kit.key, kit.key.public_key())
        stub = FleetStub(grpc.intercept_channel(channel, signing))
        request = ActivateNodeRequest(
            public_key=public_pem(kit.key), heartbeat_interval=HEARTBEAT_SECONDS
        )
        connection = Connection(stub, stub.ActivateNode(request, timeout=CALL_SECONDS).node_id)
        stop = threading.Event()
        heart = threading.Thread(target=connection.beat_until, args=(stop,), daemon=True)
        heart.start()
        try:
            yield connection
        finally:
            stop.set()
            connection.leave()


def certificate_fault(kit: SiteKit) -> ssl.SSLCertVerificationError | None:
    """gRPC reports a bad certificate as it does a server that is down, so ask TLS directly."""
    context = ssl.create_default_context(cadata=kit.authority.decode())
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((kit.server.host, kit.server.port), timeout=5) as plain:
            context.wrap_socket(plain, server_hostname=kit.server.host).close()
    except ssl.SSLCertVerificationError as fault:
        return fault
    except OSError:
        return None
    return None
