"""Flower's Fleet service: all that a site can ask of the server."""

import logging
import threading
from datetime import UTC, datetime
from typing import Any

from grpc import ServicerContext, StatusCode

from nucfl.deploy import wire
from nucfl.deploy.certificates import is_signed
from nucfl.deploy.kits import ServerKit
from nucfl.deploy.pending import PendingMessages
from nucfl.deploy.presence import Presence
from nucfl.engines.flower import (
    FIRST_NODE,
    fleet_pb2,
    fleet_pb2_grpc,
    heartbeat_pb2,
    message_pb2,
    message_to_proto,
)

log = logging.getLogger("nucfl")

# How far a site's clock may be from the server's, as in Flower.
_SECONDS_AHEAD, _SECONDS_BEHIND = 5, 305


class Fleet(fleet_pb2_grpc.FleetServicer):
    """A caller is known by the key that signed its request, never by the node id inside it."""

    def __init__(self, kit: ServerKit, pending: PendingMessages, news: threading.Event) -> None:
        self.names = dict(enumerate(kit.sites, FIRST_NODE))
        self.presence = {node_id: Presence(name, news) for node_id, name in self.names.items()}
        self._node_ids = {kit.sites[name]: node_id for node_id, name in self.names.items()}
        self._revoked = kit.revoked
        self._pending = pending

    def ActivateNode(self, request: Any, context: ServicerContext) -> Any:
        return fleet_pb2.ActivateNodeResponse(node_id=self._authenticate(context))

    def SendNodeHeartbeat(self, request: Any, context: ServicerContext) -> Any:
        self.presence[self._authenticate(context)].hold(context)
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    def PullMessages(self, request: Any, context: ServicerContext) -> Any:
        response = fleet_pb2.PullMessagesResponse()
        if exchange := self._pending.next_for(self._authenticate(context), wire.HOLD_SECONDS):
            response.messages_list.append(message_to_proto(exchange.envelope))
            response.message_object_trees.append(exchange.tree)
        return response

    def PullObject(self, request: Any, context: ServicerContext) -> Any:
        content = self._pending.read_object(self._authenticate(context), request.object_id)
        return message_pb2.PullObjectResponse(
            object_found=bool(content),
            object_available=bool(content),
            object_content=content or b"",
        )

    def ConfirmMessageReceived(self, request: Any, context: ServicerContext) -> Any:
        """Flower would delete the message now, but the site may yet die and need it again."""
        return message_pb2.ConfirmMessageReceivedResponse()

    def PushMessages(self, request: Any, context: ServicerContext) -> Any:
        node_id = self._authenticate(context)
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            context.abort(StatusCode.INVALID_ARGUMENT, "send one reply at a time")
        message_id = request.messages_list[0].metadata.reply_to_message_id
        tree = request.message_object_trees[0]
        session, missing = self._pending.begin_reply(node_id, message_id, tree)
        return fleet_pb2.PushMessagesResponse(objects_to_push=missing, session_id=session)

    def PushObject(self, request: Any, context: ServicerContext) -> Any:
        node_id = self._authenticate(context)
        stored = self._pending.add_object(node_id, request.session_id, request.object_content)
        return message_pb2.PushObjectResponse(stored=stored)

    def _refuse(self, request: Any, context: ServicerContext) -> Any:
        context.abort(StatusCode.UNIMPLEMENTED, "this server takes only nucfl client")

    DeactivateNode = GetFab = GetRun = RegisterNode = UnregisterNode = _refuse

    def _authenticate(self, context: ServicerContext) -> int:
        """The caller's node id. Aborts the call of anyone else than a site's one process."""
        headers = dict(context.invocation_metadata())
        key, stamp = headers.get(wire.KEY_HEADER, b""), headers.get(wire.TIME_HEADER, "")
        if name := self._revoked.get(key):
            log.warning("Refused the revoked key of %s.", name)
            context.abort(StatusCode.PERMISSION_DENIED, "its key was revoked")
        if key not in self._node_ids:
            log.warning("Refused an unregistered key from %s.", context.peer())
            context.abort(StatusCode.PERMISSION_DENIED, "its key is not registered")
        if not is_signed(stamp.encode(), headers.get(wire.SIGNATURE_HEADER, b""), key):
            context.abort(StatusCode.PERMISSION_DENIED, "another key signed the request")
        age = (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds()
        if not -_SECONDS_AHEAD < age < _SECONDS_BEHIND:
            context.abort(StatusCode.UNAUTHENTICATED, "Invalid timestamp")
        node_id = self._node_ids[key]
        self.presence[node_id].admit(headers.get(wire.PROCESS_HEADER, ""), context)
        return node_id
