"""Writing files so that a crash or a full disk leaves the old version whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nucfl.errors import InputError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        scratch.touch(mode, exist_ok=False)
        yield scratch
        _flush(scratch)
        scratch.replace(path)
        if os.name == "posix":
            _flush(path.parent)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def check_format(found: object, supported: int, path: Path) -> None:
    if found not in range(1, supported + 1):
        raise InputError(
            f"{path} has format {found}, and this nucfl reads up to format {supported}. "
            "If a newer nucfl wrote it, upgrade."
        )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
