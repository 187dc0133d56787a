"""Where the link keeps the parts of messages in flight.

Flower's SQLite store spends some 15 ms on each part, however small, and its in-memory store
would hold every site's update at once. This one keeps the small parts in memory only.
"""

from pathlib import Path

from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

LARGE_BYTES = 64 * 2**10


class Spool(InMemoryObjectStore):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, Path] = {}

    def put(self, object_id: str, object_content: bytes) -> None:
        super().put(object_id, object_content)  # it checks that the id is the content's hash
        if len(object_content) < LARGE_BYTES or object_id in self._files:
            return
        path = self._folder / object_id
        try:
            path.write_bytes(object_content)
        except OSError as error:
            error.filename = str(self._folder)
            raise
        self._files[object_id] = path
        self.store[object_id].content = b""

    def get(self, object_id: str) -> bytes | None:
        path = self._files.get(object_id)
        return path.read_bytes() if path else super().get(object_id)

    def delete(self, object_id: str) -> None:
        super().delete(object_id)
        if object_id not in self and object_id in self._files:
            self._files.pop(object_id).unlink()
