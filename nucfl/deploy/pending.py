"""Messages in flight between the link and its sites.

A stock SuperLink hands a message out once. Here it stays on offer until its whole reply is in,
so a site that was killed or cut off gets it again.
"""

import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Error, Message

from nucfl.deploy.wire import ObjectTree, Serialized, deserialize, object_ids
from nucfl.engines.flower import ErrorCode, get_object_id

_SMALL_BYTES = 64 * 2**10


class Spool:
    """Objects by hash. Large ones lie on disk, or memory would hold every site's update at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._objects: dict[str, bytes | Path] = {}
        self._users: Counter[str] = Counter()

    def reserve(self, ids: set[str]) -> set[str]:
        """Keep these objects until they are released, and return those that are not here yet."""
        self._users.update(ids)
        return ids - self._objects.keys()

    def release(self, ids: set[str]) -> None:
        for object_id in ids:
            self._users[object_id] -= 1
            if not self._users[object_id]:
                del self._users[object_id]
                if isinstance(stored := self._objects.pop(object_id, None), Path):
                    stored.unlink()

    def put(self, object_id: str, content: bytes) -> None:
        if len(content) < _SMALL_BYTES:
            self._objects[object_id] = content
            return
        try:
            (self._folder / object_id).write_bytes(content)
        except OSError as error:
            error.filename = str(self._folder)
            raise
        self._objects[object_id] = self._folder / object_id

    def get(self, object_id: str) -> bytes:
        stored = self._objects[object_id]
        return stored.read_bytes() if isinstance(stored, Path) else stored


@dataclass(eq=False)
class Exchange:
    envelope: Message
    tree: ObjectTree
    objects: set[str]
    session: str = ""  # names the latest upload of the reply
    reply_root: str = ""
    reply_objects: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)

    @property
    def answered(self) -> bool:
        return bool(self.session) and not self.missing

    @property
    def open(self) -> bool:
        metadata = self.envelope.metadata
        return not self.answered and time.time() < metadata.created_at + metadata.ttl


class PendingMessages:
    def __init__(self, folder: Path) -> None:
        self.wake_up = threading.Event()  # set when a reply is complete or a site has joined
        self._lock = threading.Condition()
        self._spool = Spool(folder)
        self._exchanges: dict[str, Exchange] = {}
        self._failed_write: OSError | None = None
        self._closed = False

    def add(self, message: Serialized) -> str:
        exchange = Exchange(message.envelope, message.tree, set(message.objects))
        with self._lock:
            for object_id in self._spool.reserve(exchange.objects):
                self._spool.put(object_id, message.objects[object_id].deflate())
            self._exchanges[message.tree.object_id] = exchange
            self._lock.notify_all()
        return message.tree.object_id

    def remove(self, message_id: str) -> None:
        with self._lock:
            if exchange := self._exchanges.pop(message_id, None):
                self._spool.release(exchange.objects)
                self._spool.release(exchange.reply_objects)

    def take_reply(self, message_id: str) -> Message | None:
        """Return the reply once it is whole, or an error once the message has expired."""
        if self._failed_write:
            raise self._failed_write
        with self._lock:
            exchange = self._exchanges.get(message_id)
            if exchange is None or exchange.open:
                return None
            contents = {i: self._spool.get(i) for i in exchange.reply_objects - exchange.missing}
            self.remove(message_id)
        request = exchange.envelope
        if not exchange.answered:
            expired = Error(ErrorCode.MESSAGE_UNAVAILABLE, "the message expired")
            return Message(expired, reply_to=request)
        try:  # The sender is taken from our request, whatever the site wrote inside.
            reply = deserialize(exchange.reply_root, contents)
            if reply.has_error():
                return Message(reply.error, reply_to=request)
            return Message(reply.content, reply_to=request)
        except Exception as error:  # noqa: BLE001 - a site's bytes can break Flower's decoder anyhow
            reason = f"its reply could not be decoded ({type(error).__name__})"
            return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=request)

    def close(self) -> None:
        """End the polls that are waiting, or their threads would hold up the server's exit."""
        with self._lock:
            self._closed = True
            self._lock.notify_all()

    def next_for(self, node_id: int, seconds: float) -> Exchange | None:
        """Return the site's oldest open message, waiting up to `seconds` for one."""
        with self._lock:
            self._lock.wait_for(lambda: self._closed or self._open_for(node_id), seconds)
            return next(iter(self._open_for(node_id)), None)

    def read_object(self, node_id: int, object_id: str) -> bytes:
        """Return a part of a message to this site. A part of any other message reads as empty."""
        with self._lock:
            if any(object_id in exchange.objects for exchange in self._open_for(node_id)):
                return self._spool.get(object_id)
            return b""

    def begin_reply(self, node_id: int, message_id: str, tree: ObjectTree) -> tuple[str, set[str]]:
        """Return the upload's session and the objects to send. An unwanted reply gets none."""
        with self._lock:
            exchange = self._exchanges.get(message_id)
            if exchange is None or exchange not in self._open_for(node_id):
                return "", set()
            earlier, exchange.reply_objects = exchange.reply_objects, object_ids(tree)
            # Reserving comes first, so that the chunks of a broken-off upload are kept.
            exchange.missing = self._spool.reserve(exchange.reply_objects)
            self._spool.release(earlier)
            exchange.reply_root, exchange.session = tree.object_id, secrets.token_hex(8)
            return exchange.session, set(exchange.missing)

    def add_object(self, node_id: int, session: str, content: bytes) -> bool:
        object_id = get_object_id(content)
        with self._lock:
            exchange = next((e for e in self._open_for(node_id) if e.session == session), None)
            if exchange is None or object_id not in exchange.reply_objects:
                return False
            try:
                self._spool.put(object_id, content)
            except OSError as error:  # the server's disk is at fault, so the server must hear
                self._failed_write = error
                return False
            exchange.missing.discard(object_id)
            if exchange.answered:
                self.wake_up.set()
            return True

    def add_reply(self, node_id: int, message_id: str, reply: Serialized) -> str:
        """Take a whole reply at once. Return its session, or none if it was not taken."""
        session, missing = self.begin_reply(node_id, message_id, reply.tree)
        stored = (self.add_object(node_id, session, reply.objects[i].deflate()) for i in missing)
        return session if all(stored) else ""

    def _open_for(self, node_id: int) -> list[Exchange]:
        exchanges = self._exchanges.values()
        return [e for e in exchanges if e.envelope.metadata.dst_node_id == node_id and e.open]
