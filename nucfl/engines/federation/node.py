"""A site's long-lived node: it answers messages with the one ClientApp that it was given.

Unlike a stock SuperNode it never fetches an app bundle, starts no process and opens no port.
"""

import logging
import time

import grpc
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError

from nucfl.engines.federation.connection import Connection, certificate_fault, connect
from nucfl.engines.federation.kits import SiteKit
from nucfl.engines.federation.packing import FINISHED, Parcel, pack
from nucfl.errors import InputError, RunError

log = logging.getLogger("nucfl")

PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 3.0
NOT_YET_VALID = 9  # OpenSSL's code; a device without a clock battery starts in the past
WRONG_CLOCK = "this machine's clock differs from the server's; set the time on both"


class Node:
    def __init__(self, kit: SiteKit, app: ClientApp, patience: float | None = None) -> None:
        self._kit = kit
        self._app = app
        self._patience = patience
        self._ever_joined = False
        self._last_reply: Parcel | None = None

    def run(self) -> None:
        """Take part until the server says that the run has finished."""
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        lost_at: float | None = None
        trouble = ""
        while True:
            try:
                with connect(self._kit) as connection:
                    log.info("Joined %s as %s.", self._kit.server, self._kit.name)
                    self._ever_joined, lost_at, trouble = True, None, ""
                    self._answer_until_finished(connection)
                    return
            except grpc.RpcError as error:
                cause = self._diagnose(error)
            if cause != trouble:
                log.warning("Waiting for %s: %s.", self._kit.server, cause)
            trouble, lost_at = cause, lost_at or time.monotonic()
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
                self._acknowledge(connection, envelope)
                return
            try:
                if not self._has_reply_to(envelope):
                    self._last_reply = None
                    self._last_reply = pack(self._answer(connection.download(envelope, tree)))
                wanted = self._last_reply is not None and connection.upload(self._last_reply)
            except (ObjectPullError, ObjectPushError):
                wanted = False
            if not wanted:
                log.warning("The server no longer wants this reply: its deadline has passed.")
                time.sleep(PAUSE_SECONDS)

    def _has_reply_to(self, envelope: Message) -> bool:
        """A message comes again when the connection broke before its reply was through."""
        last = self._last_reply
        return bool(
            last and last.envelope.metadata.reply_to_message_id == envelope.metadata.message_id
        )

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

    def _acknowledge(self, connection: Connection, farewell: Message) -> None:
        try:
            connection.upload(pack(Message(RecordDict(), reply_to=farewell)))
        except (grpc.RpcError, ObjectPushError):
            log.debug("The server left before it heard our answer to its farewell.")

    def _diagnose(self, error: grpc.RpcError) -> str:
        """Why the call failed. Raises where trying again cannot help."""
        code, details = error.code(), str(error.details())
        if code == grpc.StatusCode.PERMISSION_DENIED:
            raise InputError(
                f"{self._kit.server} refused {self._kit.name}: {details}. Ask the coordinator for "
                "a new kit. A site added during a run is known once the server is started again."
            ) from error
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return WRONG_CLOCK if "timestamp" in details else "it was started again"
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return "it does not answer"
        if code != grpc.StatusCode.UNAVAILABLE:
            return details.rstrip(".")
        fault = certificate_fault(self._kit)
        if fault is None:
            return "it cannot be reached"
        if fault.verify_code == NOT_YET_VALID:
            return WRONG_CLOCK
        distrust = f"its certificate is not trusted by this kit's CA ({fault.verify_message})"
        if self._ever_joined:  # the kit is right, so something on the way is answering instead
            return distrust
        raise InputError(
            f"Refused to join {self._kit.server}: {distrust}. "
            "The site's and the server's kits must come from the same nucfl provision folder."
        ) from error
