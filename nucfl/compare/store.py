"""The folders of a sweep's runs, and the check that a stored run has the sweep's settings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nucfl.compare.sweep import Cell
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.errors import InputError
from nucfl.report.html import file_name
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import check_format, write_atomically
from nucfl.study.config import flatten_config

FORMAT = 1
# A sweep may move to another machine half way.
_FREE_KEYS = ("training.device", "strategy.timeout")
_SHRINK = "posthoc.shrink"


@dataclass(frozen=True)
class SweepRun:
    """One run folder of a cell. A record beside it says what was asked, and whether it ended."""

    variant: str | None  # None is the training run
    config: Config
    folder: Path

    @property
    def _record_path(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.json")

    def _record(self) -> dict[str, Any] | None:
        if not (self.folder.is_dir() and self._record_path.exists()):
            return None
        try:
            record: dict[str, Any] = json.loads(self._record_path.read_bytes())
        except ValueError as error:
            raise InputError(
                f"{self._record_path} is damaged. Delete {self.folder.parent} to run it again."
            ) from error
        check_format(record.get("format"), FORMAT, self._record_path)
        return record

    @property
    def finished(self) -> bool:
        record = self._record()
        return record is not None and record["finished"] and RunFolder(self.folder).finished

    def mark(self, finished: bool) -> None:
        asked = flatten_config(self.config)
        record = {"format": FORMAT, "finished": finished, "config": asked}
        write_atomically(self._record_path, json.dumps(record, indent=1))

    def check_unchanged(self, unknown: tuple[str, ...] = (), only_reading: bool = False) -> None:
        """Refuse a stored run whose settings are not the sweep's, apart from the `unknown` keys."""
        if (record := self._record()) is None:
            if self.folder.exists():  # a job's record is written before its folder
                raise InputError(
                    f"{self.folder} is not a run of this sweep. Move it, or choose another --out."
                )
            return
        # A key that a later nucfl added counts as having had its default.
        before = flatten_config(validate(Config, {})) | record["config"]
        now = flatten_config(self.config)
        if self.variant and _SHRINK not in record["config"]:
            # This run is older than shrinking. It can be read, but no run that shrinks may join it.
            is_asked = "shrink" in self.config.posthoc.model_fields_set
            before[_SHRINK] = now[_SHRINK] and only_reading and not is_asked
        for key in sorted((before.keys() | now.keys()) - {*_FREE_KEYS, *unknown}):
            if before.get(key) != now.get(key):
                stale = self.folder if self.variant else self.folder.parent
                raise InputError(
                    f"{stale} was run with {key} = {before.get(key)!r}, and the sweep now says "
                    f"{now.get(key)!r}. Give it the earlier value, choose another --out, or "
                    "delete that folder to run it again."
                )


def is_in_sweep(path: Path) -> bool:
    """Tell whether a file lies beside the runs of a sweep."""
    return any(path.parent.glob("runs/*/*/seed-*/trained.json"))


def jobs_of(cell: Cell, out: Path) -> list[SweepRun]:
    """Return the cell's training run, and then its post-hoc variants."""
    setting = file_name(cell.setting) if cell.setting else "base"
    folder = out / "runs" / setting / file_name(cell.method) / f"seed-{cell.seed}"
    return [
        SweepRun(None, cell.trained, folder / "trained"),
        *(
            SweepRun(name, config, folder / f"with-{file_name(name)}")
            for name, config in cell.variants.items()
        ),
    ]
