"""One exchange over a Flower Grid: deadlines, resending, and few replies in memory at a time."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from nucfl.protocol.faults import AWAITS_APPROVAL, NO_REPLY, read_error
from nucfl.protocol.messages import TRAIN
from nucfl.protocol.records import size_of
from nucfl.runs.status import SiteState, SiteStatus

log = logging.getLogger("nucfl")
_REPLY_BYTES_IN_MEMORY = 64 << 20
_POLL_SECONDS = 0.1
_RESEND_SECONDS = 1.0
# Flower's codes for a message, a reply and a node that are unavailable.
_WORTH_RESENDING = (3, 4, 5)


@dataclass
class _Call:
    message: Message
    id: str | None = None  # None while the message is not out
    not_before: float = 0.0
    reply: Message | None = None
    unapproved: Error | None = None  # the site's last word, while it waits for its operator
    made: float = field(default_factory=time.monotonic)

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id

    def renew(self, content: RecordDict) -> None:
        kind, group = self.message.metadata.message_type, self.message.metadata.group_id
        self.message, self.id = Message(content, self.node, kind, group_id=group), None


class Transport:
    """`workers` says that sites take turns on so many workers; None, that all work at once."""

    def __init__(
        self,
        grid: Grid,
        names: Mapping[int, str],
        timeout: float,
        workers: int | None = None,
        wait: Callable[[float], object] = time.sleep,
        cancel: Callable[[str], object] = lambda message_id: None,
        refuse: Callable[[Mapping[str, str]], object] = lambda by_site: None,
    ) -> None:
        self.grid = grid
        self.names = dict(names)
        self.bytes_sent = self.bytes_received = 0
        self.attachments = RecordDict()  # sent only to a site that reports that it lacks them
        self.doing = ""  # a sentence on what the sites are being asked, for the run's status
        self.faults: dict[str, str] = {}  # why a site's last reply could not be used
        self._refuse = refuse
        self._calls: dict[int, _Call] = {}  # of the exchange that is under way
        self._timeout = timeout
        self._workers, self.is_simulated = workers, workers is not None
        self._wait = wait
        self._cancel = cancel
        self._absent: set[int] = set()  # they missed their last deadline
        self._unapproved: set[int] = set()  # their operators had not approved when last asked

    def online(self) -> set[int]:
        return set(self.grid.get_node_ids()) & self.names.keys()

    def refuse(self, by_site: Mapping[str, str]) -> None:
        """Tell real sites why the run cannot take their data."""
        self.faults |= dict.fromkeys(by_site, "the server cannot take its data")
        self._refuse(by_site)

    def list_sites(self) -> dict[str, SiteStatus]:
        """It may be called from another thread."""
        online, sites = self.online(), {}
        for node, name in self.names.items():
            call, reason = self._calls.get(node), self.faults.get(name, "")
            state: SiteState = "left out" if reason else "ready"
            if call and call.reply:
                sites[name] = SiteStatus(state="left out" if call.reply.has_error() else "ready")
                continue
            if node not in online:
                state = "away"
            elif node in self._unapproved:
                state, reason = "awaiting approval", ""
            elif node in self._absent:
                state = "late"
            elif call:
                state = "training" if call.message.metadata.message_type == TRAIN else "answering"
            seconds = time.monotonic() - call.made if call else None
            sites[name] = SiteStatus(state=state, seconds=seconds, reason=reason)
        return sites

    def exchange(
        self,
        messages: Iterable[Message],
        quorum: int = 0,
        on_waiting: Callable[[list[str]], None] | None = None,
    ) -> Generator[Message, None, None]:
        """One reply to each message, in their order; silence becomes an error reply.

        A site that missed its last deadline and is still offline, or still waits for approval,
        goes last and is awaited only while fewer than `quorum` have replied. Otherwise one dead
        site would cost every round its whole timeout.
        """
        online, timeout, replied = self.online(), self._timeout, 0
        doubtful = self._absent & (self._unapproved | self.names.keys() - online)
        calls = sorted(map(_Call, messages), key=lambda call: call.node in doubtful)
        if not calls:
            return
        window = _REPLY_BYTES_IN_MEMORY // max(1, size_of(calls[0].message.content))
        window = min(max(window, (self._workers or 1) + 1), 8 * (self._workers or 32))
        queue, deadline = deque(calls), time.monotonic() + timeout
        self._calls = {call.node: call for call in calls}
        del calls
        try:
            while queue:
                head = queue[0]
                if self._workers:  # waiting for a worker is not the site's fault
                    deadline = time.monotonic() + timeout
                while head.reply is None:
                    self._send(islice(queue, window) if self._workers else queue, online)
                    self._collect(islice(queue, window))
                    left = deadline - time.monotonic()
                    is_away = head.node not in online or head.unapproved
                    is_spared = is_away and head.node in self._absent and replied >= quorum
                    if head.reply or left <= 0 or is_spared:
                        break
                    self._wait(min(left, _POLL_SECONDS))
                    if not self._workers:
                        online = self.online()
                        if on_waiting:
                            on_waiting([self.names[c.node] for c in queue if c.node not in online])
                replied += bool(head.reply and head.reply.has_content())
                yield self._record(self._close(queue.popleft()))
        finally:
            self._calls = {}
            for call in queue:
                if call.id and call.reply is None:
                    self._cancel(call.id)

    def _send(self, calls: Iterable[_Call], online: set[int]) -> None:
        now = time.monotonic()
        due = [c for c in calls if c.id is None and c.node in online and c.not_before <= now]
        if not due:
            return
        for call in due:  # Flower drops a message, and its reply, that outlive their TTL
            call.message.metadata.ttl = max(call.message.metadata.ttl, 2 * self._timeout)
        ids = self.grid.push_messages([call.message for call in due])
        for call, message_id in zip(due, ids, strict=True):
            call.id, call.not_before = message_id or None, now + _RESEND_SECONDS
            self.bytes_sent += size_of(call.message.content)

    def _collect(self, calls: Iterable[_Call]) -> None:
        out = {call.id: call for call in calls if call.id and call.reply is None}
        for reply in self.grid.pull_messages(list(out)) if out else []:
            call = out[reply.metadata.reply_to_message_id]
            if reply.has_error() and reply.error.code in _WORTH_RESENDING:
                call.renew(call.message.content)
            elif reply.has_error() and reply.error.code == AWAITS_APPROVAL:
                if call.node not in self._unapproved:
                    log.info("Waiting for %s to approve the study.", self.names[call.node])
                self._unapproved.add(call.node)
                call.unapproved = reply.error
                call.renew(call.message.content)
            elif reply.has_error() and self._lacks_attachments(call, reply.error):
                call.renew(RecordDict({**call.message.content, **self.attachments}))
                call.not_before = 0.0
            elif reply.has_error():  # the link's own errors do not name the site
                call.reply = Message(reply.error, reply_to=call.message)
            else:
                call.reply = reply
                self.bytes_received += size_of(reply.content)

    def _lacks_attachments(self, call: _Call, error: Error) -> bool:
        unsent = self.attachments.keys() - call.message.content.keys()
        return bool(unsent) and read_error(error).code == "needs-frozen"

    def _record(self, reply: Message) -> Message:
        self._calls.pop(node := reply.metadata.src_node_id, None)  # or its reply stays in memory
        self.faults.pop(self.names[node], None)
        if reply.has_error():
            self.faults[self.names[node]] = str(read_error(reply.error))
        return reply

    def _close(self, call: _Call) -> Message:
        if call.reply is not None:
            self._absent.discard(call.node)
            self._unapproved.discard(call.node)
            return call.reply
        self._absent.add(call.node)
        if call.id:
            self._cancel(call.id)
        reason = f"no reply within {self._timeout:g} s" if call.id else "not connected"
        return Message(call.unapproved or Error(NO_REPLY, reason), reply_to=call.message)
