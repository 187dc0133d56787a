"""The SuperLink's Fleet service: all that a site can ask of the server."""

import logging
from collections.abc import Mapping

import grpc
from flwr.common.constant import PUBLIC_KEY_HEADER
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    ActivateNodeResponse,
    DeactivateNodeRequest,
    DeactivateNodeResponse,
    PullMessagesRequest,
    PullMessagesResponse,
    PushMessagesRequest,
    PushMessagesResponse,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest, SendNodeHeartbeatResponse
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ConfirmMessageReceivedResponse,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
    PushObjectResponse,
)
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.utils import get_metadata_bytes

from nucfl.engines.federation.mailroom import Mailroom, SupersededError
from nucfl.engines.federation.packing import POLL_SECONDS

log = logging.getLogger("nucfl")


class Fleet(FleetServicer):
    """Flower's interceptor has already matched each request's node id to the key that signed it."""

    def __init__(
        self,
        states: LinkStateFactory,
        mailroom: Mailroom,
        names: Mapping[int, str],
        revoked: Mapping[bytes, str],
    ) -> None:
        super().__init__(states, states.objectstore_factory, enable_supernode_auth=True)
        self._mailroom = mailroom
        self._names = names
        self._revoked = revoked

    def ActivateNode(
        self, request: ActivateNodeRequest, context: grpc.ServicerContext
    ) -> ActivateNodeResponse:
        # For this one call, the interceptor does not compare the signing key with the named one.
        signer = get_metadata_bytes(context.invocation_metadata(), PUBLIC_KEY_HEADER)
        if signer != request.public_key:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "another key signed the request")
        if name := self._revoked.get(request.public_key):
            log.warning("Refused the revoked key of %s.", name)
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "its key was revoked")
        with self._mailroom.lock:
            state = self.state_factory.state()
            node_id = state.get_node_id_by_public_key(request.public_key)
            if node_id is None:
                log.warning("Refused an unregistered key from %s.", context.peer())
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "its key is not registered")
            else:
                state.deactivate_node(node_id)  # a killed site still counts as online
            response = super().ActivateNode(request, context)
        log.info("%s connected.", self._names[response.node_id])
        self._mailroom.announce()
        return response

    def DeactivateNode(
        self, request: DeactivateNodeRequest, context: grpc.ServicerContext
    ) -> DeactivateNodeResponse:
        with self._mailroom.lock:
            self.state_factory.state().deactivate_node(request.node_id)
        return DeactivateNodeResponse()

    def SendNodeHeartbeat(
        self, request: SendNodeHeartbeatRequest, context: grpc.ServicerContext
    ) -> SendNodeHeartbeatResponse:
        with self._mailroom.lock:
            return super().SendNodeHeartbeat(request, context)

    def PullMessages(
        self, request: PullMessagesRequest, context: grpc.ServicerContext
    ) -> PullMessagesResponse:
        try:
            exchange = self._mailroom.next_for(request.node.node_id, POLL_SECONDS)
        except SupersededError:
            context.abort(grpc.StatusCode.ABORTED, "another process is using this site's kit")
        if exchange is None:
            return PullMessagesResponse()
        return PullMessagesResponse(
            messages_list=[message_to_proto(exchange.envelope)],
            message_object_trees=[exchange.tree],
        )

    def PullObject(
        self, request: PullObjectRequest, context: grpc.ServicerContext
    ) -> PullObjectResponse:
        content = self._mailroom.read_object(request.node.node_id, request.object_id)
        found = bool(content)
        return PullObjectResponse(
            object_found=found, object_available=found, object_content=content or b""
        )

    def ConfirmMessageReceived(
        self, request: ConfirmMessageReceivedRequest, context: grpc.ServicerContext
    ) -> ConfirmMessageReceivedResponse:
        """Flower would delete the message now, but the site may yet die and need it again."""
        return ConfirmMessageReceivedResponse()

    def PushMessages(
        self, request: PushMessagesRequest, context: grpc.ServicerContext
    ) -> PushMessagesResponse:
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "send one reply at a time")
        envelope = message_from_proto(request.messages_list[0])
        with self._mailroom.lock:
            exchange = self._mailroom.begin_reply(
                request.node.node_id, envelope, request.message_object_trees[0]
            )
            if exchange is None:
                return PushMessagesResponse()
            return PushMessagesResponse(
                objects_to_push=exchange.missing, session_id=exchange.session
            )

    def PushObject(
        self, request: PushObjectRequest, context: grpc.ServicerContext
    ) -> PushObjectResponse:
        stored = self._mailroom.add_object(
            request.node.node_id, request.session_id, request.object_id, request.object_content
        )
        return PushObjectResponse(stored=stored)
