"""Where Linux, macOS and Windows differ in keeping a file safe."""

import errno
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2)
# Full control, inherited by all that is inside, for the owner, the system and its administrators.
_PRIVATE_ACL = [f"*S-1-{who}:(OI)(CI)F" for who in ("3-4", "5-18", "5-32-544")]


def is_disk_full(error: BaseException) -> bool:
    """It also looks behind an error that a library has wrapped in one of its own."""
    return any(isinstance(each, OSError) and each.errno in _FULL for each in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def flush_to_disk(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache, where a power cut loses it."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise  # with those three, as on a network share, fsync is the most that it can do
    os.fsync(descriptor)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while either is open elsewhere, as in a virus scanner, so it is retried."""
    for pause in _RENAME_PAUSES if sys.platform == "win32" else ():
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def make_private_folder(path: Path) -> None:
    """Windows ignores a file's mode, so there a secret is only as private as its folder."""
    if path.is_dir():
        return
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Later Pythons set this list of users themselves, when they are given that mode.
    version = sys.version_info[:3]
    if sys.platform == "win32" and (version < (3, 11, 10) or (3, 12) <= version < (3, 12, 4)):
        command = ["icacls", str(path), "/inheritance:r", "/grant:r", *_PRIVATE_ACL]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            path.rmdir()
            raise PermissionError(errno.EACCES, "icacls cannot make it private", str(path))
