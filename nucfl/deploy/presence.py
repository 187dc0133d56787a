"""Whether a site is online, and which one process may speak for it."""

import logging
import threading
import time

import grpc

from nucfl.deploy import wire

log = logging.getLogger("nucfl")


class Presence:
    """The link holds each heartbeat open, so it learns at once when a site's process dies."""

    def __init__(self, name: str, news: threading.Event) -> None:
        self._name = name
        self._news = news
        self._changed = threading.Condition()
        self._process = ""
        self._online_until = 0.0

    @property
    def online(self) -> bool:
        return time.monotonic() < self._online_until

    def admit(self, process: str, call: grpc.ServicerContext) -> None:
        """Note a call from `process`, or abort it if another process is using the kit."""
        with self._changed:
            if self.online and process != self._process:
                self._wait_for_kit(call)
            if not self.online:
                log.info("%s connected.", self._name)
                self._news.set()
            self._process, self._online_until = process, time.monotonic() + wire.CALL_SECONDS
            self._changed.notify_all()

    def hold(self, heartbeat: grpc.ServicerContext) -> None:
        heartbeat.add_callback(self._wake)
        with self._changed:
            process = self._process
            closed = self._changed.wait_for(lambda: not heartbeat.is_active(), wire.HOLD_SECONDS)
            if closed and process == self._process:
                self._online_until = 0.0
                self._changed.notify_all()

    def _wait_for_kit(self, call: grpc.ServicerContext) -> None:
        """Returns if the earlier process turns out to be gone. A live one soon calls again."""
        before = self._online_until
        self._changed.wait_for(lambda: self._online_until != before, 2 * wire.HOLD_SECONDS)
        if not self.online:
            return
        if self._online_until == before:
            call.abort(grpc.StatusCode.ABORTED, "it still waits for this site's earlier process")
        log.warning(
            "Refused a second process with the kit of %s, from %s. Each site needs its own kit.",
            self._name,
            call.peer(),
        )
        call.abort(grpc.StatusCode.ALREADY_EXISTS, "another process is using this site's kit")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
