"""Safe writes. A file stays until its replacement is whole, and only its author replaces it."""

import errno
import glob
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nucfl.errors import Fault, InputError, visible
from nucfl.runtime.system import flush_to_disk, is_disk_full, rename

PARTIAL = ".partial"
_RECEIPT_FORMAT = 1
_SIGNED_NUMBER = re.compile(r"[+-][0-9.,]+([eE][+-]?[0-9]+)?")


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Report a place that cannot be written to as bad input."""
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error, advice) from error


def cannot_write(path: object, error: OSError, advice: str = "") -> InputError:
    text = f"Cannot write to {path}: {error.strerror or error}. {advice}".rstrip()
    return InputError(text, public=Fault("disk-full") if is_disk_full(error) else None)


def take_lock(path: Path, busy: str) -> AbstractContextManager[object]:
    """Lock a file until the result's block ends. `busy` is the error if another process has it."""
    from filelock import FileLock, Timeout

    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout as error:
        raise InputError(busy) from error


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_path(path)
    try:
        scratch.touch(mode, exist_ok=False)
        yield scratch
        _flush(scratch)
        rename(scratch, path)
        _flush(path.parent)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch:
        # A page may quote a path that is not UTF-8.
        encoded = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        scratch.write_bytes(encoded)


@contextmanager
def replacing_together(last: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty scratch folder, whose files then move into the folder of `last` as a set.

    Nothing moves until the block has ended and every file is on disk, so a failure leaves the old
    set whole. The moves are renames, and `last` is the final one. `outdated` holds glob patterns
    of old files to delete if the new set has no file of their name. It is read after the block.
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
            rename(staged / name, folder / name)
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


@dataclass(frozen=True)
class Output:
    """The result that a command writes where the user says: `main`, and any files beside it.

    A file that is already there is replaced only if this same command wrote it and nobody has
    edited it since. A hidden receipt beside `main` holds the hashes that show this. Where there is
    no receipt, the old files are the command's if `recognises` accepts the old `main`.
    """

    command: str
    main: Path
    beside: Sequence[str] = ()  # the other names that `check` can know before the work is done
    recognises: Callable[[Path], bool] = lambda path: False
    # A result that other commands also update, such as a site's folder, keeps no receipt.
    keeps_receipt: bool = True

    def check(self) -> None:
        """Refuse, before any work, to replace anything but this command's earlier result."""
        with writing(self.main):
            self._check([self.main.name, *self.beside])

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder for the new files, which then replace the old ones as a set."""
        folder, outdated = self.main.parent, list[str]()
        with writing(self.main), replacing_together(self.main, outdated) as staged:
            yield staged
            new = {name: _digest(staged / name) for name in _list_files(staged)}
            self._check([name for name in new if _digest(folder / name) != new[name]])
            if self.keeps_receipt:
                written = self._read_receipt() or {}
                old = {name: _digest(folder / name) for name in written.keys() | new.keys()}
                outdated += [glob.escape(name) for name in written if old[name] in written[name]]
                # The receipt goes first and lists both versions, in case the swap is cut short.
                files = {name: [new[name], *filter(None, [old[name]])] for name in new}
                receipt = {"format": _RECEIPT_FORMAT, "command": self.command, "files": files}
                write_atomically(self._receipt_path, json.dumps(receipt, indent=1) + "\n")
            elif not self.main.exists():
                # It goes first for the same reason: the other files are recognised by it.
                rename(staged / self.main.name, self.main)

    @property
    def _receipt_path(self) -> Path:
        return self.main.parent / f".{self.main.name}.nucfl"

    def _read_receipt(self) -> dict[str, list[str]] | None:
        """Return the hashes of what this command wrote, by name, or None without a receipt."""
        path = self._receipt_path
        if not path.exists():
            return None
        if not has_json_keys("format", "command", "files")(path):
            raise InputError(f"{path} is damaged. Delete it, or name another --out.")
        receipt = parse_json(path.read_bytes())
        check_format(receipt["format"], _RECEIPT_FORMAT, path)
        return dict(receipt["files"]) if receipt["command"] == self.command else {}

    def _check(self, names: Iterable[str]) -> None:
        written = self._read_receipt()
        is_recognised = written is None and self.main.is_file() and self.recognises(self.main)
        for name in names:
            path, digests = self.main.parent / name, (written or {}).get(name)
            if path.exists() and not path.is_file():
                raise InputError(f"Cannot write {path}, which is a folder or a device.")
            # An empty file, as from mktemp, holds nothing to lose.
            if is_recognised or not path.exists() or not path.stat().st_size:
                continue
            if not digests or _digest(path) not in digests:
                cause = "has changed since it was written" if digests else "is not its own result"
                raise InputError(
                    f"nucfl {self.command} will not overwrite {path}, which {cause}. "
                    "Move or delete that file, or write elsewhere."
                )


@contextmanager
def under_utf8_name(path: Path) -> Iterator[str]:
    """Yield a name of this file for a library that takes only UTF-8, as those in Rust do."""
    if visible(path) == str(path) or os.name != "posix":
        yield str(path)
        return
    with path.open("rb") as file:
        yield f"/dev/fd/{file.fileno()}"


def parse_json(text: str | bytes) -> Any:
    """Whatever is wrong with the text, this raises a ValueError."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def has_json_keys(*keys: str) -> Callable[[Path], bool]:
    """Return a test of whether a file is a JSON object with all of these keys."""

    def test(path: Path) -> bool:
        try:
            content = parse_json(path.read_bytes())
        except ValueError:
            return False
        return isinstance(content, dict) and all(key in content for key in keys)

    return test


def check_format(found: object, supported: int, path: Path) -> None:
    if found not in range(1, supported + 1):
        raise InputError(
            f"{path} has format {found}, and this nucfl reads up to format {supported}. "
            "If a newer nucfl wrote it, upgrade."
        )


def _scratch_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL}")


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _flush(path: Path) -> None:
    if path.is_dir() and os.name != "posix":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def escape_formula(text: str) -> str:
    """Escape a CSV cell, so that a spreadsheet will not run it as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not _SIGNED_NUMBER.fullmatch(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell and escape_formula(cell[1:]) == cell else cell
