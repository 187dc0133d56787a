"""The record of earlier studies: a file for each run, in a folder that all sites of a home share.

A study is found by its rows, so neither a site's name nor its kit or file's name is in it.
"""

import hmac
import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.data.schema.schema import Schema
from nucfl.errors import Fault, InputError
from nucfl.privacy.differences.study import LEFT_OUT, Facts, Mask, StoredStudy
from nucfl.runs.stored import header, read_tensors
from nucfl.runtime.files import write_atomically, writing
from nucfl.runtime.home import make_home

FORMAT = 1
_ARRAYS = ("keys", "parts", "people", "readings")


class _Key(BaseModel):
    """The key's file needs no facts beside its format."""


@dataclass(frozen=True)
class Record:
    folder: Path
    key: bytes

    @classmethod
    @contextmanager
    def open(cls) -> Iterator[Self]:
        """It is locked meanwhile, so that two studies that start together see each other."""
        folder = make_home() / "differences"
        with writing(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
            with FileLock(folder / "lock"):
                yield cls(folder, _load_key(folder))

    def find_run(self, run: Sequence[str], subgroups: Sequence[str] | None = None) -> Mask | None:
        """The rows that this run kept with these subgroups, or by default the fewest that it ever
        kept. None if it is new here."""
        last = "*" if subgroups is None else self._name(subgroups)
        paths = self.folder.glob(f"{self._name(run)}-{last}.study")
        kept = [np.asarray(_read(path).parts != LEFT_OUT) for path in paths]
        return min(kept, key=np.count_nonzero, default=None)

    def add_run(self, run: Sequence[str], subgroups: Sequence[str], study: StoredStudy) -> None:
        arrays = {name: np.ascontiguousarray(getattr(study, name)) for name in _ARRAYS}
        path = self.folder / f"{self._name(run)}-{self._name(subgroups)}.study"
        write_atomically(path, save(arrays, header(FORMAT, study.facts)), mode=0o600)

    def studies(self) -> Iterator[StoredStudy]:
        return map(_read, sorted(self.folder.glob("*.study")))

    def add_model(self, run: Sequence[str], schema: Schema) -> None:
        """A model is known by its scaling sums, which only its training rows give."""
        path = self.folder / f"{self._name(run)}.{self._name_model(schema)}.model"
        write_atomically(path, b"", mode=0o600)

    def studies_of(self, schema: Schema) -> Iterator[StoredStudy]:
        """Those that trained the model which has this schema."""
        for mark in self.folder.glob(f"*.{self._name_model(schema)}.model"):
            yield from map(_read, self.folder.glob(f"{mark.name.partition('.')[0]}-*.study"))

    def _name_model(self, schema: Schema) -> str:
        return self._name([schema.model_dump_json(include={"moments", "classes"})])

    def _name(self, words: Sequence[str]) -> str:
        return hmac.new(self.key, json.dumps(list(words)).encode(), "sha256").hexdigest()[:32]


def _load_key(folder: Path) -> bytes:
    path = folder / "key"
    if not path.exists():
        if any(folder.glob("*.study")):
            raise InputError(
                f"{path} is gone, and without it this site cannot compare a study with its earlier "
                "ones. Restore it from a copy.",
                public=Fault("record-lost"),
            )
        key = np.frombuffer(secrets.token_bytes(32), np.uint8)
        write_atomically(path, save({"key": key}, header(FORMAT, _Key())), mode=0o600)
    return bytes(read_tensors(path, "np", FORMAT, _Key)[0]["key"])


def _read(path: Path) -> StoredStudy:
    try:
        arrays, facts = read_tensors(path, "np", FORMAT, Facts)
    except InputError as error:
        raise InputError(str(error), public=Fault("record-lost")) from error
    return StoredStudy(facts, *(arrays[name] for name in _ARRAYS))
