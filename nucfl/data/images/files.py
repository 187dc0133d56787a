"""A list of image files, known by their contents, whose faults are reported together."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.data.findings import UnusableImageError, data_error
from nucfl.data.images.dicom import Window
from nucfl.data.images.pictures import decode_picture
from nucfl.data.storage.cache import Cache, Keys, as_keys, cache_path, hash_key
from nucfl.data.storage.rows import Indices, LazyRows
from nucfl.errors import InputError
from nucfl.runtime.progress import progress_bar

Resize = Callable[[Image.Image], NDArray[np.uint8]]

_MOST_LISTED = 100
# Some file systems round a file's time to two seconds, within which it could change unnoticed.
_SETTLED_SECONDS = 2


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """With `keys`, the hashes of their contents, a file that changes afterwards is refused."""

    paths: NDArray[np.object_]
    origin: str
    window: Window
    keys: Keys | None = None

    def identify(self) -> Self:
        """Hash the files. The cache spares reading those that have not been touched since."""
        try:
            stamps = as_keys(map(_stamp, self.paths))
            hashes = Cache(cache_path("hashes"), stamps, partial(_hash_files, self.paths))
            hashes.fill("Reading images", 256)
            return replace(self, keys=as_keys(hashes.read(np.arange(len(self.paths)))))
        except (OSError, UnusableImageError):
            raise self._list_problems(0) from None

    def pictures(self, rows: Indices) -> Iterator[Image.Image]:
        """Decode these rows. Passes go in order, so faults are listed from the first bad row on."""
        for row in rows.tolist():
            try:
                picture = self._decode(row)
            except UnusableImageError:
                raise self._list_problems(row) from None
            yield picture

    def verify(self) -> None:
        """Decode each file that has not been decoded without error before."""
        assert self.keys is not None
        path = cache_path("sound", str(self.window))
        Cache(path, self.keys, lambda rows: [b"" for _ in self.pictures(rows)]).fill(
            "Checking images", 64
        )

    def rows(self, resize: Resize, shape: tuple[int, ...]) -> LazyRows:
        """Rows that are decoded whenever they are read, with no cache."""
        indices = np.arange(len(self.paths))
        return LazyRows(partial(self._read, resize), indices, shape, np.dtype(np.uint8))

    def cache(self, resize: Resize, recipe: str) -> Cache:
        """Decode each file once. `recipe` tells this way to resize from any other."""
        assert self.keys is not None
        path = cache_path("pixels", f"{recipe} {self.window}")
        cache = Cache(path, self.keys, partial(self.read_bytes, resize))
        cache.fill("Decoding images", 64)
        return cache

    def _read(self, resize: Resize, rows: Indices) -> NDArray[Any]:
        return np.stack([resize(picture) for picture in self.pictures(rows)])

    def read_bytes(self, resize: Resize, rows: Indices) -> list[bytes]:
        return [resize(picture).tobytes() for picture in self.pictures(rows)]

    def _decode(self, row: int) -> Image.Image:
        path = Path(self.paths[row])
        content = _read_file(path)
        if self.keys is not None and hash_key(content) != self.keys[row].tobytes():
            raise data_error("data-changed", f"{path} changed while it was in use. Start again.")
        return decode_picture(content, path, self.window)

    def _list_problems(self, first: int) -> InputError:
        problems: dict[str, str] = {}
        with progress_bar("Checking the other images", len(self.paths) - first) as advance:
            for row in range(first, len(self.paths)):
                try:
                    self._decode(row)
                except UnusableImageError as problem:
                    problems[self.paths[row]] = f"\n  {self.paths[row]} {problem}"
                advance(1)
        if not problems:
            return data_error("data-changed", f"{self.origin} changed as it was read. Start again.")
        lines = list(problems.values())
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"\n  and {len(lines) - _MOST_LISTED:,} more"]
        return data_error(
            "unreadable",
            f"{self.origin}: {len(problems):,} of {len(self.paths):,} images cannot be used. "
            f"Mend or remove them.{''.join(lines)}",
        )


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnusableImageError("is not a file" if path.exists() else "does not exist")
        return path.read_bytes()
    except OSError as error:
        raise UnusableImageError(f"cannot be read: {error.strerror}") from error


def _stamp(name: str) -> bytes:
    path = Path(name).absolute()
    if not path.exists():
        raise UnusableImageError("does not exist")
    status = path.stat()
    if abs(time.time() - status.st_ctime) < _SETTLED_SECONDS:
        return hash_key(os.urandom(16))
    # No program can set ctime, so it also shows an edit that kept the file's size and date.
    facts = str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return hash_key(ascii(facts).encode())


def _hash_files(paths: NDArray[np.object_], rows: Indices) -> list[bytes]:
    return [hash_key(_read_file(Path(path))) for path in paths[rows]]
