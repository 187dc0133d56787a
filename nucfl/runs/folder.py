"""The files of one run."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from nucfl.config.values import read_toml
from nucfl.errors import InputError, RunError
from nucfl.runtime.files import PARTIAL, check_format, write_atomically

FORMAT = 1


def fresh_path() -> Path:
    """runs/1, runs/2 and so on: the first above all that exist."""
    taken = [int(path.name) for path in Path("runs").glob("*") if path.name.isdecimal()]
    return Path("runs", str(max(taken, default=0) + 1))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.config_path = self.path / "config.toml"
        self.history_path = self.path / "rounds.jsonl"
        self.summary_path = self.path / "summary.json"
        self.model_path = self.path / "model.safetensors"
        self.checkpoint_dir = self.path / "checkpoint"
        self.checkpoint_path = self.checkpoint_dir / "server.safetensors"

    @property
    def finished(self) -> bool:
        return self.summary_path.is_file()

    def check(self, resume: bool) -> None:
        """Refuse a folder that this run must not, or cannot, use."""
        if resume and not self.checkpoint_path.is_file():
            raise InputError(f"{self.path} holds no checkpoint to resume. Start without --resume.")
        if not resume and self.checkpoint_path.is_file():
            raise InputError(
                f"{self.path} already holds a run. Add --resume, or name another --out."
            )
        if not resume and self.path.exists() and not self._is_unused():
            raise InputError(f"{self.path} exists and is not an empty folder. Name another --out.")

    def _is_unused(self) -> bool:
        # A run that was killed before its first checkpoint leaves only these, and nothing of value.
        started = (self.checkpoint_dir / "lock").exists()
        ours = (self.checkpoint_dir, self.config_path) if started else ()
        return self.path.is_dir() and all(
            path in ours or (started and path.suffix == PARTIAL) for path in self.path.iterdir()
        )

    @contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        """Hold the folder for one run. If the run ends before its first checkpoint, undo that."""
        from filelock import FileLock, Timeout

        self.check(resume)
        existed = self.path.exists()
        lock = FileLock(self.checkpoint_dir / "lock", timeout=0)
        try:
            self.checkpoint_dir.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another nucfl is running in {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            for partial in self.path.rglob(f"*{PARTIAL}"):
                partial.unlink()
            yield
        except OSError as error:
            if error.filename is None:
                raise
            raise RunError(
                f"Cannot write {error.filename}: {error.strerror}. The rounds saved so far are "
                "safe: mend that, then add --resume."
            ) from error
        finally:
            lock.release()
            if not resume and not self.checkpoint_path.exists():
                shutil.rmtree(self.checkpoint_dir)
                self.config_path.unlink(missing_ok=True)
                if not existed and not any(self.path.iterdir()):
                    self.path.rmdir()

    def write_config(self, values: dict[str, Any]) -> None:
        write_atomically(self.config_path, tomli_w.dumps(values))

    def config_values(self) -> dict[str, Any]:
        return read_toml(self.config_path)

    def write_history(self, lines: Iterable[str]) -> None:
        write_atomically(self.history_path, "".join(f"{line}\n" for line in lines))

    def history(self) -> list[dict[str, Any]]:
        if not self.history_path.exists():
            return []
        lines = self.history_path.read_bytes().splitlines()
        return [_parse(line, self.history_path) for line in lines if line.strip()]

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, **summary}, indent=1, allow_nan=False)
        write_atomically(self.summary_path, text + "\n")

    def summary(self) -> dict[str, Any]:
        if not self.finished:
            unfinished = self.checkpoint_path.is_file()
            mend = "Finish it with --resume." if unfinished else "Name the folder that a run wrote."
            raise InputError(f"{self.path} holds no finished run. {mend}")
        summary = _parse(self.summary_path.read_bytes(), self.summary_path)
        check_format(summary.get("format"), FORMAT, self.summary_path)
        return summary

    def reopen(self) -> None:
        """Remove the results, which a resumed run is about to outdate."""
        self.summary_path.unlink(missing_ok=True)
        (self.path / "report.html").unlink(missing_ok=True)


def _parse(text: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged. Restore it from a copy.")
    return value
