"""What the link and the node both know about messages on the wire."""

from dataclasses import dataclass

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)

FINISHED = "system.finished"
HEARTBEAT_SECONDS = 10  # the shortest that Flower accepts; a site is offline after two
POLL_SECONDS = 10
# Arrays travel in 5 MiB chunks, so this bounds a request and not a model.
MAX_REQUEST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Parcel:
    """A message as Flower moves it: an empty envelope, and objects named by their hashes."""

    envelope: Message
    tree: ObjectTree
    objects: dict[str, InflatableObject]


def pack(message: Message) -> Parcel:
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id  # Flower has no setter
        return Parcel(
            remove_content_from_message(message),
            get_object_tree(message),
            get_all_nested_objects(message),
        )


def object_ids(tree: ObjectTree) -> set[str]:
    return {branch.object_id for branch in iterate_object_tree(tree)}
