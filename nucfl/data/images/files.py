"""Image files as rows of one size. Their faults are reported together."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.data import storage
from nucfl.data.cache import CacheError, Keys, Values, as_keys, hash_key, open_cache
from nucfl.data.findings import DataError, UnusableImageError, data_error
from nucfl.data.images.contrast import Contrast
from nucfl.data.images.dicom import Display
from nucfl.data.images.pictures import decode_picture, measure_picture, read_size
from nucfl.data.schema.conform import conform_pixels, picture_layout
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import Indices, LazyRows, Rows
from nucfl.errors import Fault, InputError, visible
from nucfl.runtime.progress import progress_bar

T = TypeVar("T")
Resize = Callable[[Image.Image], NDArray[np.uint8]]

_MOST_LISTED = 100
# Some file systems round a file's time to two seconds, within which it could change unnoticed.
_SETTLED_SECONDS = 2
DEFAULT_SIDE = 64
# Lossy formats tint a grey picture by a few levels.
_GREY_TOLERANCE = 4

ReadBytes = Callable[[Indices], Sequence[bytes]]

log = logging.getLogger("nucfl")


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """With `keys`, the hashes of their contents, a file that changes afterwards is refused."""

    paths: NDArray[np.object_]
    origin: str
    display: Display = field(default_factory=Display)
    keys: Keys | None = None

    def identify(self) -> Self:
        """Hash the files. The cache spares reading those that have not been touched since."""
        try:
            stamps = as_keys(map(_stamp, self.paths))
            hashes = open_cache("hashes", "", stamps, partial(_hash_files, self.paths))
            hashes.fill("Reading images", 256)
            return replace(self, keys=as_keys(hashes.read(np.arange(len(self.paths)))))
        except (OSError, UnusableImageError):
            raise self._list_problems(0) from None

    def measure(self) -> dict[int, Contrast]:
        """The contrast of each row that has over 8 bits. Decoding lists the unusable files."""
        rows, compute = np.arange(len(self.paths)), self._measure
        stamps = as_keys(map(_stamp_if_readable, self.paths))
        try:
            cache = open_cache("contrast", str(self.display), stamps, compute)
            cache.fill("Measuring images", 256)
            found = cache.read(rows)
        except CacheError:  # decoding says so, and whether it can do without
            found = compute(rows)
        return {row: Contrast(*json.loads(value)) for row, value in enumerate(found) if value}

    def _measure(self, rows: Indices) -> list[bytes]:
        found = [b""] * len(rows)
        for place, path in enumerate(map(Path, self.paths[rows])):
            with suppress(UnusableImageError, OSError, DataError), _needing_memory(path):
                if path.is_file() and (contrast := measure_picture(path, self.display)):
                    found[place] = json.dumps(contrast).encode()
        return found

    def _each(self, convert: Callable[[Image.Image], T], rows: Indices) -> Iterator[T]:
        """Decode these rows. Passes go in order, so faults are listed from the first bad row on."""
        for row in rows.tolist():
            try:
                with _needing_memory(self.paths[row]):
                    converted = convert(self._decode(row))
            except UnusableImageError:
                raise self._list_problems(row) from None
            yield converted

    def verify(self) -> None:
        """Decode each file that has not been decoded without error before."""
        assert self.keys is not None
        sound = open_cache(
            "sound",
            str(self.display),
            self.keys,
            lambda rows: list(self._each(lambda _: b"", rows)),
        )
        sound.fill("Checking images", 64)

    def rows(self, resize: Resize, shape: tuple[int, ...]) -> LazyRows:
        """Rows that are decoded whenever they are read, with no cache."""
        indices = np.arange(len(self.paths))
        return LazyRows(partial(self._read, resize), indices, shape, np.dtype(np.uint8))

    def cache(self, resize: Resize, recipe: str) -> Values:
        """Decode each file once. `recipe` tells this way to resize from any other."""
        assert self.keys is not None
        cache = open_cache(
            "pixels", f"{recipe} {self.display}", self.keys, partial(self.read_bytes, resize)
        )
        cache.fill("Decoding images", 64)
        return cache

    def _read(self, resize: Resize, rows: Indices) -> NDArray[Any]:
        return np.stack(list(self._each(resize, rows)))

    def read_bytes(self, resize: Resize, rows: Indices) -> list[bytes]:
        return [pixels.tobytes() for pixels in self._each(resize, rows)]

    def _decode(self, row: int) -> Image.Image:
        path = Path(self.paths[row])
        content = _read_file(path)
        if self.keys is not None and hash_key(content) != self.keys[row].tobytes():
            raise data_error("data-changed", f"{path} changed while it was in use. Start again.")
        return decode_picture(content, path, self.display)

    def _list_problems(self, first: int) -> InputError:
        problems: dict[str, str] = {}
        with progress_bar("Checking the other images", len(self.paths) - first) as advance:
            for row in range(first, len(self.paths)):
                try:
                    with _needing_memory(self.paths[row]):
                        self._decode(row)
                except UnusableImageError as problem:
                    problems[self.paths[row]] = f"\n  {visible(self.paths[row])} {problem}"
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


@contextmanager
def _needing_memory(path: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"There is not enough memory to read {visible(str(path))}. Shrink it, or add memory.",
            public=Fault("unreadable"),
        ) from None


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
    if sys.platform == "win32":  # there ctime is when the file was made, and shows no edit
        return _hash_file(name)
    status = path.stat()
    if abs(time.time() - status.st_ctime) < _SETTLED_SECONDS:
        return hash_key(os.urandom(16))
    # No program can set ctime, so it also shows an edit that kept the file's size and date.
    facts = str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return hash_key(ascii(facts).encode())


def _stamp_if_readable(name: str) -> bytes:
    with suppress(UnusableImageError, OSError):
        return _stamp(name)
    return hash_key(b"")


def _hash_file(name: str) -> bytes:
    with _needing_memory(name):
        return hash_key(_read_file(Path(name)))


def _hash_files(paths: NDArray[np.object_], rows: Indices) -> list[bytes]:
    return list(map(_hash_file, paths[rows]))


def decode_thumbnails(files: ImageFiles, side: int | None) -> Rows:
    """The images at one small size. They are grey unless one of them has colour."""
    count = len(files.paths)
    width, height = size = (side, side) if side else _usual_size(files.paths)
    resize = partial(_shrink, size, None)
    read: ReadBytes
    try:
        read = files.identify().cache(resize, f"thumbnail {size}").read
    except CacheError as error:
        if not storage.is_small(count * width * height * 3):
            raise
        log.warning(f"{error} These images fit in memory, so they are read without it.")
        read = partial(files.read_bytes, resize)
    first_colour = _find_colour(read, count, size)
    shape = (height, width, 3) if first_colour < count else (height, width)
    unpack = partial(_unpack, read, shape, first_colour)
    rows = LazyRows(unpack, np.arange(count), shape, np.dtype(np.uint8))
    return storage.load_if_small(rows)


def conform_files(files: ImageFiles, schema: Schema) -> Rows:
    """New images in a finished model's size and colours. They are not cached."""
    size, mode = picture_layout(schema, files.origin)
    shape = size[::-1] if mode == "L" else (*size[::-1], 3)
    pixels = files.rows(partial(_shrink, size, mode), shape)
    conform = partial(conform_pixels, schema=schema, origin=files.origin)
    return storage.load_if_small(storage.transform(pixels, conform))


def _shrink(size: tuple[int, int], mode: str | None, picture: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=3).convert(mode))


def _usual_size(paths: NDArray[np.object_]) -> tuple[int, int]:
    """The median size of up to 1,000 images, shrunk to at most DEFAULT_SIDE a side."""
    sizes = []
    for path in paths[:: math.ceil(len(paths) / 1000)]:
        # Unusable files are passed over here, because decoding lists them all together.
        with suppress(UnusableImageError, OSError, MemoryError):
            sizes.append(read_size(Path(path)))
    median = np.sort(sizes or [(1, 1)], axis=0)[len(sizes) // 2]
    width, height = np.maximum(1, np.rint(median * min(1, DEFAULT_SIDE / median.max())))
    return int(width), int(height)


def _find_colour(read: ReadBytes, count: int, size: tuple[int, int]) -> int:
    """The first row that has colour, or `count` if none has."""
    for start in range(0, count, 64):
        for row, value in enumerate(read(np.arange(start, min(start + 64, count))), start):
            channels = np.frombuffer(value, np.uint8).reshape(math.prod(size), -1)
            if np.abs(np.diff(channels.astype(np.int16))).max(initial=0) > _GREY_TOLERANCE:
                return row
    return count


def _unpack(
    read: ReadBytes, shape: tuple[int, ...], first_colour: int, rows: Indices
) -> NDArray[np.uint8]:
    pixels, size = np.empty((len(rows), *shape), np.uint8), (shape[1], shape[0])
    for place, (row, value) in enumerate(zip(rows, read(rows), strict=True)):
        # Faintly tinted images are made grey only before the first colour one. The digests in
        # stored checkpoints cover these pixels, so greying the later ones would stop a resume.
        if len(value) > math.prod(size) and row < first_colour:
            value = Image.frombytes("RGB", size, value).convert("L").tobytes()
        # Assigning spreads a grey picture's one channel over all three.
        pixels[place] = np.frombuffer(value, np.uint8).reshape(*shape[:2], *[-1] * len(shape[2:]))
    return pixels
