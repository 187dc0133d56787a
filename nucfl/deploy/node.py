"""A site's long-lived node: it answers messages with the one ClientApp that it was given.

Unlike a stock SuperNode it never fetches an app bundle, starts no process and opens no port.
"""

import logging
import secrets
import time
from contextlib import suppress

import grpc
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from nucfl.deploy.connection import Connection, WithdrawnError, connect
from nucfl.deploy.diagnosis import diagnose
from nucfl.deploy.kits import SiteKit
from nucfl.deploy.wire import FINISHED, Serialized, serialize
from nucfl.engines.flower import ErrorCode
from nucfl.errors import RunError
from nucfl.runtime.devices import check_devices

log = logging.getLogger("nucfl")

PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 3.0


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
            except grpc.RpcError as error:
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
                with suppress(grpc.RpcError, WithdrawnError):  # the server may have left already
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
