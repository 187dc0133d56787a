"""Every name that nucfl takes from outside Flower's public API, so an upgrade touches one file."""

# ruff: noqa: F401
from flwr.app import Array, Message
from flwr.app.message import remove_content_from_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, fleet_pb2_grpc, heartbeat_pb2, message_pb2, node_pb2, run_pb2
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_all_nested_objects,
    get_object_id,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
FIRST_NODE = 2  # Flower keeps 1 for the server


def start_run() -> Run:
    """Flower refuses to make a Message in a process that does not belong to a run."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = RUN_ID, 1, 1
    return Run.create_empty(RUN_ID)


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


def set_chunk_size(array: Array, size: int) -> None:
    """Fill the array's cache of chunks, which Flower would otherwise cut at 5 MiB."""
    if "_chunks" not in array.__dict__:
        data = memoryview(array.data)
        chunks = [ArrayChunk(data[start : start + size]) for start in range(0, len(data), size)]
        array.__dict__["_chunks"] = [(chunk.object_id, chunk) for chunk in chunks]
