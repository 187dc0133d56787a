"""Messages in flight.

A stock SuperLink hands a message out once. Here it stays on offer until its whole reply is in,
so a site that was killed or cut off gets it again. One lock guards these and Flower's register
of nodes, because Flower turns SQLite's "database is locked" into a failed request.
"""

import secrets
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.date import now
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStore

from nucfl.engines.federation.packing import Parcel, object_ids


class SupersededError(Exception):
    """The same site has asked for its messages again, over another connection."""


@dataclass
class Exchange:
    envelope: Message
    tree: ObjectTree
    reply: ObjectTree | None = None
    session: str = ""
    missing: set[str] = field(default_factory=set)

    @property
    def node_id(self) -> int:
        return self.envelope.metadata.dst_node_id

    @property
    def answered(self) -> bool:
        return self.reply is not None and not self.missing

    @property
    def expired(self) -> bool:
        return self.envelope.metadata.created_at + self.envelope.metadata.ttl <= now().timestamp()


class Mailroom:
    def __init__(self, state: LinkState, run_id: int, spool: ObjectStore) -> None:
        self.lock = threading.Condition()
        self._state = state
        self._run_id = run_id
        self._exchanges: dict[str, Exchange] = {}
        self._polls: Counter[int] = Counter()
        self._news = threading.Event()
        self._closed = False
        self._spool = spool
        self._failed_write: OSError | None = None

    def online(self) -> set[int]:
        with self.lock:
            return self._state.get_nodes(self._run_id)

    def announce(self) -> None:
        self._news.set()

    def wait(self, seconds: float) -> None:
        """Block until a reply is complete or a site has joined, or for `seconds`."""
        self._news.wait(seconds)
        self._news.clear()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.lock.notify_all()

    def post(self, parcel: Parcel) -> str:
        message_id = parcel.tree.object_id
        with self.lock:
            for object_id in set(self._spool.preregister(self._run_id, parcel.tree)):
                self._spool.put(object_id, parcel.objects[object_id].deflate())
            self._exchanges[message_id] = Exchange(parcel.envelope, parcel.tree)
            self.lock.notify_all()
        return message_id

    def collect(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have arrived whole. Each is handed over once."""
        if self._failed_write:
            raise self._failed_write
        replies = (self._collect(message_id) for message_id in list(message_ids))
        return [reply for reply in replies if reply is not None]

    def withdraw(self, message_id: str) -> None:
        with self.lock:
            if exchange := self._exchanges.pop(message_id, None):
                self._spool.delete(message_id)
                if exchange.reply is not None:
                    self._spool.delete(exchange.reply.object_id)

    def next_for(self, node_id: int, seconds: float) -> Exchange | None:
        """The site's oldest unanswered message, waiting up to `seconds` for one."""

        def oldest() -> Exchange | None:
            own = self._exchanges_of(node_id)
            return next((e for e in own if not e.answered and not e.expired), None)

        with self.lock:
            self._polls[node_id] += 1
            turn = self._polls[node_id]
            self.lock.notify_all()
            self.lock.wait_for(
                lambda: self._closed or self._polls[node_id] != turn or oldest(), seconds
            )
            if self._polls[node_id] != turn:
                raise SupersededError
            return oldest()

    def read_object(self, node_id: int, object_id: str) -> bytes | None:
        """Part of a message to this site, and never of another's."""
        with self.lock:
            if any(object_id in object_ids(e.tree) for e in self._exchanges_of(node_id)):
                return self._spool.get(object_id)
            return None

    def begin_reply(self, node_id: int, envelope: Message, tree: ObjectTree) -> Exchange | None:
        """Register a reply whose objects will follow. None if it is not wanted."""
        message_id = envelope.metadata.reply_to_message_id
        with self.lock:
            exchange = self._exchanges.get(message_id)
            if not exchange or exchange.node_id != node_id or exchange.answered or exchange.expired:
                return None
            exchange.missing = set(self._spool.preregister(self._run_id, tree))
            # Only now, so that the chunks of a broken-off upload need not be sent again.
            if exchange.reply is not None and exchange.reply.object_id != tree.object_id:
                self._spool.delete(exchange.reply.object_id)
            exchange.reply, exchange.session = tree, secrets.token_hex(8)
            return exchange

    def add_object(self, node_id: int, session: str, object_id: str, content: bytes) -> bool:
        with self.lock:
            exchange = next((e for e in self._exchanges_of(node_id) if e.session == session), None)
            if exchange is None or object_id not in exchange.missing:
                return False
            try:
                self._spool.put(object_id, content)
            except OSError as error:  # the server's disk is at fault, so the server must hear
                self._failed_write = error
                return False
            exchange.missing.remove(object_id)
            if exchange.answered:
                self.announce()
            return True

    def _exchanges_of(self, node_id: int) -> list[Exchange]:
        return [exchange for exchange in self._exchanges.values() if exchange.node_id == node_id]

    def _collect(self, message_id: str) -> Message | None:
        with self.lock:
            exchange = self._exchanges.get(message_id)
            if exchange is None or not (exchange.answered or exchange.expired):
                return None
            tree = exchange.reply if exchange.answered else None
            contents = {
                key: self._spool.get(key) or b"" for key in (object_ids(tree) if tree else ())
            }
            self.withdraw(message_id)
        if tree is None:
            expired = Error(ErrorCode.MESSAGE_UNAVAILABLE, "the message expired")
            return Message(expired, reply_to=exchange.envelope)
        return _unpack_reply(tree.object_id, contents, exchange.envelope)


def _unpack_reply(root: str, contents: dict[str, bytes], request: Message) -> Message:
    """The reply's sender is taken from our request, whatever the site wrote inside."""
    try:
        reply = inflate_object_from_contents(root, contents)
        if not isinstance(reply, Message):
            raise TypeError
        if reply.has_error():
            return Message(reply.error, reply_to=request)
        return Message(reply.content, reply_to=request)
    except Exception as error:  # noqa: BLE001 - a site's bytes can break Flower's decoder anyhow
        reason = f"its reply could not be decoded ({type(error).__name__})"
        return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=request)
