"""The files of one run, and how a JSON or safetensors file with a format number is read."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from nucfl.config.values import read_toml
from nucfl.errors import InputError, RunError
from nucfl.runs.stored import parse_stored, read_json
from nucfl.runtime import files

if TYPE_CHECKING:
    from nucfl.runs.records import RoundRecord, Summary


def claim_next_folder() -> Path:
    """Make the next of runs/1, runs/2 and so on, so that no run that starts now can take it."""
    taken = [int(path.name) for path in Path("runs").glob("*") if path.name.isdecimal()]
    path = Path("runs", str(max(taken, default=0) + 1))
    try:
        path.parent.mkdir(exist_ok=True)
        path.mkdir()
    except OSError as error:
        if path.is_dir():
            return claim_next_folder()
        raise InputError(f"Cannot write to {path}: {error.strerror}. Name --out.") from error
    return path


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self.config_path = self.path / "config.toml"
        self.history_path = self.path / "rounds.jsonl"
        self.summary_path = self.path / "summary.json"
        self.model_path = self.path / "model.safetensors"
        self.unfinished_path = self.path / "unfinished.safetensors"  # a failed run's last weights
        self.sites_path = self.path / "sites.json"  # simulated sites' own models
        self.site_path = self.path / "site.json"  # only in a site's folder
        self.splits_path = self.path / "splits.csv"  # in a simulation's folder, and a site's
        self.status_path = self.path / "status.json"
        self.status_page_path = self.path / "status.html"
        self.tables_dir = self.path / "tables"
        self.checkpoint_dir = self.path / "checkpoint"
        self.checkpoint_path = self.checkpoint_dir / "server.safetensors"
        self.frozen_path = self.checkpoint_dir / "frozen.safetensors"
        # The config of a resume that is under way, while config.toml is the finished results'.
        self.pending_config_path = self.checkpoint_dir / "config.toml"

    @property
    def finished(self) -> bool:
        return self.summary_path.is_file()

    def list_tables(self) -> list[Path]:
        """The files of the present report's tables. Any others beside them are the user's."""
        page = self.path / "report.html"
        text = page.read_text("utf-8", "replace") if page.is_file() else ""
        names = sorted(set(re.findall(r' download="([a-z0-9.=_-]+\.csv)"', text)))
        return [self.tables_dir / name for name in names if (self.tables_dir / name).is_file()]

    def may_write_splits(self) -> bool:
        """A run from before there was a splits.csv may hold the user's own file of that name."""
        if not self.splits_path.exists():
            return True
        with self.splits_path.open("rb") as file:
            return file.readline(100).strip() in (b"site,row,split", b"site,row,split,fold")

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

    @property
    def _first_files(self) -> tuple[Path, ...]:
        return self.config_path, self.status_path, self.status_page_path

    def _is_unused(self) -> bool:
        # A run that was killed before its first checkpoint leaves only these, and nothing of value.
        started = (self.checkpoint_dir / "lock").exists()
        ours = (self.checkpoint_dir, *self._first_files) if started else ()
        return self.path.is_dir() and all(
            path in ours or (started and path.suffix == files.PARTIAL)
            for path in self.path.iterdir()
        )

    @contextmanager
    def opened(self, resume: bool, is_ours: bool = False) -> Iterator[None]:
        """Hold the folder for one run. If the run ends before its first checkpoint, undo that.

        `is_ours` says that the folder was made for this run.
        """
        self.check(resume)
        existed = self.path.exists() and not is_ours
        with files.writing(self.path):
            self.checkpoint_dir.mkdir(parents=True, exist_ok=True)
            busy = f"Another nucfl is running in {self.path}."
            lock = files.take_lock(self.checkpoint_dir / "lock", busy)
        try:
            with lock:
                files.remove_partials(self.path)
                yield
        except OSError as error:
            if error.filename is None:
                raise
            raise RunError(
                f"Cannot write {error.filename}: {error.strerror}. The rounds saved so far are "
                "safe: fix that, then add --resume."
            ) from error
        finally:
            if not resume and not self.checkpoint_path.exists():
                shutil.rmtree(self.checkpoint_dir)
                for path in self._first_files:
                    path.unlink(missing_ok=True)
                if not existed and not any(self.path.iterdir()):
                    self.path.rmdir()

    def write_config(self, values: dict[str, Any]) -> None:
        path = self.pending_config_path if self.finished else self.config_path
        files.write_atomically(path, tomli_w.dumps(values))

    def config_values(self) -> dict[str, Any]:
        return read_toml(self.config_path)

    def values_to_resume(self) -> dict[str, Any]:
        pending = self.pending_config_path
        return read_toml(pending if pending.exists() else self.config_path)

    def history(self) -> list["RoundRecord"]:
        from nucfl.runs.records import RoundRecord

        lines = self.history_path.read_bytes().splitlines() if self.history_path.exists() else []
        return [
            parse_stored(RoundRecord, line, self.history_path) for line in lines if line.strip()
        ]

    def write_summary(self, summary: "Summary") -> None:
        text = json.dumps(summary.model_dump(), indent=1, allow_nan=False)
        files.write_atomically(self.summary_path, text + "\n")

    def summary(self) -> "Summary":
        from nucfl.runs.records import FORMAT, Summary

        if not self.finished:
            advice = "Name the folder that a run wrote."
            if self.checkpoint_path.is_file():
                advice = "Finish it with --resume."
            raise InputError(f"{self.path} holds no finished run. {advice}")
        return read_json(self.summary_path, Summary, FORMAT)

    @contextmanager
    def replacing_results(
        self, summary: "Summary", values: dict[str, Any]
    ) -> Iterator["RunFolder"]:
        """Yield a scratch run folder for the model. Earlier results stay until these are whole."""
        # The sites' own models and the report are made from the results, so they follow later.
        outdated = [self.sites_path.name, self.unfinished_path.name, "report.html"]
        outdated += [f"tables/{path.name}" for path in self.list_tables()]
        with files.replacing_together(self.summary_path, outdated) as scratch:
            yield (staged := RunFolder(scratch))
            staged.write_config(values)
            staged.write_summary(summary)
        self.pending_config_path.unlink(missing_ok=True)


def check_resumable(fixed: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key, before in fixed.items():
        if now.get(key) != before:
            raise InputError(
                f"{key} was {before!r} in this run, and cannot become {now.get(key)!r} on a "
                "resume. Start a new run."
            )
