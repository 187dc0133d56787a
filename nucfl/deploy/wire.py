"""What the link and the node agree on: timings, signed requests, and messages cut into objects."""

from dataclasses import dataclass

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from nucfl.engines import flower
from nucfl.protocol.records import records_of, size_of

# The server's last words to a site: the run has finished, with a text if that was without this
# site; the server cannot take this site's data; or it has stopped, and may be started again.
FINISHED, REFUSED, STOPPED = FAREWELLS = "system.finished", "system.refused", "system.stopped"
HOLD_SECONDS = 5  # the link holds a poll or a heartbeat open for this long
CALL_SECONDS = 20  # a call that takes longer, or a site silent for longer, counts as lost
CHUNK_BYTES = 256 * 2**10  # 5 s at 400 kbit/s, so a slow link is never taken for a lost one
MAX_REQUEST_BYTES = 64 * 2**20
SIGNATURE_SECONDS = 2  # a signature takes as long as a call, so one serves for this long
_INLINE_BYTES = 64 * 2**10

# Flower's headers for a signed request, and one of ours that names the site's process.
KEY_HEADER = "flwr-public-key-bin"
TIME_HEADER = "flwr-timestamp"
SIGNATURE_HEADER = "flwr-signature-bin"
PROCESS_HEADER = "nucfl-process"
RELEASE_HEADER = "nucfl-release"  # both ends of `nucfl check` send it
WRONG_TIME = "Invalid timestamp"  # a gateway's own refusals have the same status code

_WRAPPED = "nucfl-wrapped-record"
_FAREWELL = "nucfl-farewell"
_LONGEST_FAREWELL = 10_000  # characters, so that one always lies whole in its envelope

ObjectTree = flower.message_pb2.ObjectTree


@dataclass(frozen=True)
class Serialized:
    """A message as Flower moves it: an envelope, and objects named by their hashes.

    Each object costs a call. So a small message without arrays also lies whole in its envelope,
    which is otherwise empty.
    """

    envelope: Message
    tree: ObjectTree
    objects: dict[str, flower.InflatableObject]


def serialize(message: Message) -> Serialized:
    is_inline = False
    if message.has_content():
        has_arrays = records_of(message.content, ArrayRecord)
        is_inline = not has_arrays and size_of(message.content) <= _INLINE_BYTES
        message = with_content(message, _cut_into_chunks(message.content))
    with flower.no_object_id_recompute():
        flower.set_message_id(message, message.object_id)
        return Serialized(
            message if is_inline else flower.remove_content_from_message(message),
            flower.get_object_tree(message),
            flower.get_all_nested_objects(message),
        )


def deserialize(root: str, contents: dict[str, bytes]) -> Message:
    message = flower.inflate_object_from_contents(root, contents)
    if not isinstance(message, Message):
        raise TypeError("the object is not a message")
    for name, record in list(message.content.items()) if message.has_content() else ():
        if isinstance(record, ArrayRecord) and _WRAPPED in record:
            inner = flower.inflate_object_from_contents(name, {name: record[_WRAPPED].data})
            del message.content[name]  # or Flower warns that its type has changed
            message.content[name] = inner  # type: ignore[assignment]  # RecordDict checks the type
    return message


def write_farewell(kind: str, node: int, text: str = "") -> Message:
    record = ConfigRecord({"text": text[:_LONGEST_FAREWELL]})
    return Message(RecordDict({_FAREWELL: record} if text else {}), node, kind)


def read_farewell(envelope: Message) -> str:
    """The server chose this text, so a site must show it as a quotation."""
    record = envelope.content.get(_FAREWELL) if envelope.has_content() else None
    text = record.get("text", "") if isinstance(record, ConfigRecord) else ""
    return str(text)[:_LONGEST_FAREWELL]


def is_whole(envelope: Message) -> bool:
    return envelope.has_content() and bool(envelope.content)


def with_content(envelope: Message, content: RecordDict) -> Message:
    return Message(metadata=envelope.metadata, content=content)  # type: ignore[call-overload, no-any-return]


def object_ids(tree: ObjectTree) -> set[str]:
    return {branch.object_id for branch in flower.iterate_object_tree(tree)}


def _cut_into_chunks(content: RecordDict) -> RecordDict:
    """Flower cuts only arrays, so any other large record travels as an array of its bytes."""
    result = RecordDict()
    for name, record in content.items():
        if not isinstance(record, ArrayRecord) and len(data := record.deflate()) > CHUNK_BYTES:
            record = ArrayRecord({_WRAPPED: Array("uint8", (len(data),), "bytes", data)})
        if isinstance(record, ArrayRecord):
            for array in record.values():
                flower.set_chunk_size(array, CHUNK_BYTES)
        result[name] = record
    return result
