"""Writing files so that a crash or a full disk leaves the old version whole."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nucfl.errors import InputError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_path(path)
    try:
        scratch.touch(mode, exist_ok=False)
        yield scratch
        _flush(scratch)
        scratch.replace(path)
        _flush(path.parent)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing_together(last: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty scratch folder, whose files then move into the folder of `last` as a set.

    Nothing moves until the block has ended and every file is on disk, so a failure leaves the old
    set whole. The moves are renames, and `last` is the final one. `outdated` holds glob patterns
    of old files to delete if the new set has no file of their name.
    """
    folder = last.parent
    folder.mkdir(parents=True, exist_ok=True)
    remove_partials(folder, last.name)
    staged = _scratch_path(last)
    try:
        staged.mkdir()
        yield staged
        names = sorted(_list_files(staged), key=lambda name: folder / name == last)
        for name in names:
            _flush(staged / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(folder / name))
        old = {path for pattern in outdated for path in folder.glob(pattern)}
        for name in names:
            (staged / name).replace(folder / name)
        for path in old - {folder / name for name in names}:
            path.unlink()
        for parent in {(folder / name).parent for name in names}:
            _flush(parent)
    except OSError as error:
        if error.filename and Path(error.filename).is_relative_to(staged):
            error.filename = str(folder / Path(error.filename).relative_to(staged))
        raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)  # the next write removes whatever is left


def remove_partials(folder: Path, name: str | None = None) -> None:
    """Delete the scratch files and folders that a killed process left, for one name or for all."""
    stem = "**/*" if name is None else glob.escape(name)
    for path in list(folder.glob(f"{stem}.{'[0-9a-f]' * 8}{PARTIAL}")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def check_format(found: object, supported: int, path: Path) -> None:
    if found not in range(1, supported + 1):
        raise InputError(
            f"{path} has format {found}, and this nucfl reads up to format {supported}. "
            "If a newer nucfl wrote it, upgrade."
        )


def _scratch_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL}")


def _list_files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _flush(path: Path) -> None:
    if path.is_dir() and os.name != "posix":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
