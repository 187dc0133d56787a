"""What a site can ask of the server over gRPC, and who is let in."""

import logging
import threading
import time
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

from grpc import ServicerContext, StatusCode

from nucfl import __version__
from nucfl.deploy import wire
from nucfl.deploy.certificates import is_signed
from nucfl.deploy.kits import ServerKit
from nucfl.deploy.pending import PendingMessages
from nucfl.engines import flower
from nucfl.engines.flower import fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from nucfl.errors import visible

log = logging.getLogger("nucfl")

# How far a site's clock may be from the server's, as in Flower.
_SECONDS_AHEAD, _SECONDS_BEHIND = 5, 305


class Presence:
    """Whether a site is online, and which one process may use its kit.

    The server holds each heartbeat open, so it learns at once when a site's process dies.
    """

    def __init__(self, name: str, wake_up: threading.Event) -> None:
        self._name = name
        self._wake_up = wake_up
        self._changed = threading.Condition()
        self._process = ""
        self._online_until = 0.0

    @property
    def online(self) -> bool:
        return time.monotonic() < self._online_until

    def admit(self, process: str, call: ServicerContext) -> None:
        """Note a call from `process`, or abort it if another process is using the kit."""
        with self._changed:
            if self.online and process != self._process:
                self._wait_for_kit(call)
            if not self.online:
                log.info("%s connected.", self._name)
                self._wake_up.set()
            self._process, self._online_until = process, time.monotonic() + wire.CALL_SECONDS
            self._changed.notify_all()

    def hold(self, heartbeat: ServicerContext) -> None:
        heartbeat.add_callback(self._wake)
        with self._changed:
            process = self._process
            closed = self._changed.wait_for(lambda: not heartbeat.is_active(), wire.HOLD_SECONDS)
            if closed and process == self._process:
                self._online_until = 0.0
                self._changed.notify_all()

    def _wait_for_kit(self, call: ServicerContext) -> None:
        """Return only if the earlier process is gone. A live one would soon call again."""
        before = self._online_until
        self._changed.wait_for(lambda: self._online_until != before, 2 * wire.HOLD_SECONDS)
        if not self.online:
            return
        if self._online_until == before:
            call.abort(StatusCode.ABORTED, "it still waits for this site's earlier process")
        log.warning(
            "Refused a second process with the kit of %s, from %s. Each site needs its own kit.",
            self._name,
            call.peer(),
        )
        call.abort(StatusCode.ALREADY_EXISTS, "another process is using this site's kit")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class Fleet(flower.fleet_pb2_grpc.FleetServicer):
    """Flower's Fleet service, which is all that a site can ask of the server.

    A caller is known by the key that signed its request, never by the node id inside it.
    """

    def __init__(self, kit: ServerKit, pending: PendingMessages) -> None:
        self.names = dict(enumerate(kit.sites, flower.FIRST_NODE))
        self.presence = {n: Presence(name, pending.wake_up) for n, name in self.names.items()}
        self._node_ids = {kit.sites[name]: node_id for node_id, name in self.names.items()}
        self.checked: set[str] = set()  # the sites whose `nucfl check` has passed
        self._revoked = kit.revoked
        self._pending = pending
        self._wrong_clocks: set[int] = set()  # each is logged once, though its site keeps calling
        # A site uses a signature for several calls. Its age is checked in each of them.
        self._is_signed = lru_cache(maxsize=4 * len(kit.sites))(is_signed)

    def ActivateNode(self, request: Any, context: ServicerContext) -> Any:
        return fleet_pb2.ActivateNodeResponse(node_id=self._authenticate(context))

    def SendNodeHeartbeat(self, request: Any, context: ServicerContext) -> Any:
        self.presence[self._authenticate(context)].hold(context)
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    def PullMessages(self, request: Any, context: ServicerContext) -> Any:
        response = fleet_pb2.PullMessagesResponse()
        if exchange := self._pending.next_for(self._authenticate(context), wire.HOLD_SECONDS):
            response.messages_list.append(flower.message_to_proto(exchange.envelope))
            response.message_object_trees.append(exchange.tree)
        return response

    def PullObject(self, request: Any, context: ServicerContext) -> Any:
        content = self._pending.read_object(self._authenticate(context), request.object_id)
        return message_pb2.PullObjectResponse(
            object_found=bool(content), object_available=bool(content), object_content=content
        )

    def ConfirmMessageReceived(self, request: Any, context: ServicerContext) -> Any:
        """Keep the message, which Flower would delete, since the site may die and need it again."""
        return message_pb2.ConfirmMessageReceivedResponse()

    def PushMessages(self, request: Any, context: ServicerContext) -> Any:
        node_id = self._authenticate(context)
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            context.abort(StatusCode.INVALID_ARGUMENT, "send one reply at a time")
        envelope = flower.message_from_proto(request.messages_list[0])
        message_id = envelope.metadata.reply_to_message_id
        if wire.is_whole(envelope):
            session = self._pending.add_reply(node_id, message_id, wire.serialize(envelope))
            return fleet_pb2.PushMessagesResponse(session_id=session)
        tree = request.message_object_trees[0]
        session, missing = self._pending.begin_reply(node_id, message_id, tree)
        return fleet_pb2.PushMessagesResponse(objects_to_push=missing, session_id=session)

    def PushObject(self, request: Any, context: ServicerContext) -> Any:
        node_id = self._authenticate(context)
        stored = self._pending.add_object(node_id, request.session_id, request.object_content)
        return message_pb2.PushObjectResponse(stored=stored)

    def GetRun(self, request: Any, context: ServicerContext) -> Any:
        """`nucfl check` calls this. It does not join, so it may run beside the site's client."""
        node_id, now = self._identify(context), datetime.now(UTC).isoformat()
        context.set_trailing_metadata([(wire.TIME_HEADER, now), (wire.RELEASE_HEADER, __version__)])
        self._check_clock(node_id, context)
        name, headers = self.names[node_id], dict(context.invocation_metadata())
        if (release := headers.get(wire.RELEASE_HEADER)) != __version__:
            log.warning(
                "%s runs nucfl %s, and must install %s.", name, visible(str(release)), __version__
            )
            return run_pb2.GetRunResponse()
        if name not in self.checked:
            log.info("%s has checked that it can reach this server.", name)
        context.add_callback(partial(self.checked.add, name))  # the server may stop at the last
        return run_pb2.GetRunResponse()

    def _refuse(self, request: Any, context: ServicerContext) -> Any:
        context.abort(StatusCode.UNIMPLEMENTED, "this server takes only nucfl client")

    DeactivateNode = GetFab = RegisterNode = UnregisterNode = _refuse

    def _authenticate(self, context: ServicerContext) -> int:
        """Return the caller's node id. Abort any call that is not from a site's one process."""
        node_id = self._identify(context)
        self._check_clock(node_id, context)
        process = dict(context.invocation_metadata()).get(wire.PROCESS_HEADER, "")
        self.presence[node_id].admit(process, context)
        return node_id

    def _identify(self, context: ServicerContext) -> int:
        headers = dict(context.invocation_metadata())
        key, stamp = headers.get(wire.KEY_HEADER, b""), headers.get(wire.TIME_HEADER, "")
        if name := self._revoked.get(key):
            log.warning("Refused the revoked key of %s.", name)
            context.abort(StatusCode.PERMISSION_DENIED, "its key was revoked")
        if key not in self._node_ids:
            log.warning("Refused an unregistered key from %s.", context.peer())
            context.abort(StatusCode.PERMISSION_DENIED, "its key is not registered")
        if not self._is_signed(stamp.encode(), headers.get(wire.SIGNATURE_HEADER, b""), key):
            context.abort(StatusCode.PERMISSION_DENIED, "another key signed the request")
        return self._node_ids[key]

    def _check_clock(self, node_id: int, context: ServicerContext) -> None:
        stamp = dict(context.invocation_metadata())[wire.TIME_HEADER]
        age = (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds()
        if not -_SECONDS_AHEAD < age < _SECONDS_BEHIND:
            if node_id not in self._wrong_clocks:
                self._wrong_clocks.add(node_id)
                side = "behind" if age > 0 else "ahead of"
                log.warning(
                    f"Refused {self.names[node_id]}, whose clock is {abs(age):,.0f} s {side} this "
                    "machine's. It joins once the time is right on both."
                )
            context.abort(StatusCode.UNAUTHENTICATED, wire.WRONG_TIME)
        self._wrong_clocks.discard(node_id)
