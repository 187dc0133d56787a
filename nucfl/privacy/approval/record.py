"""What a site's operator has approved. `nucfl client` and `nucfl approve` share these files."""

import hashlib
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from nucfl.errors import Fault, InputError, UnapprovedError, listing
from nucfl.runs.stored import read_json
from nucfl.runtime.files import write_atomically, writing
from nucfl.runtime.terminal import show

FORMAT = 1
ANY = "any"
CONFIRM = "data.confirm"
QUESTION = "Approve this study? [y/N] "
Terms = dict[str, Any]  # a study's resolved values, by dotted key

log = logging.getLogger("nucfl")


class Proposal(BaseModel, frozen=True):
    """A study as a site's operator sees it."""

    format: int = FORMAT
    terms: Terms
    sites: list[str]
    run: str = ""  # of a private study, since each of its runs spends the budget again
    words: str = ""
    new_keys: dict[str, str] = Field(default_factory=dict)  # of peers that had other ones
    approved: datetime | None = None

    @property
    def hash(self) -> str:
        text = json.dumps([self.terms, sorted(self.sites), self.run], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


class _Peers(BaseModel):
    format: int = FORMAT
    keys: dict[str, str] = Field(default_factory=dict)


class ApprovalRecord:
    """The files in one site's home."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "approvals"
        self._waiting, self._peers = home / "waiting.json", home / "peers.json"

    def has(self, study: Proposal) -> bool:
        return self._path(study).is_file()

    def studies(self) -> list[Proposal]:
        """The approved ones, oldest first."""
        found = [read_json(path, Proposal, FORMAT) for path in self.folder.glob("*.json")]
        return sorted(found, key=lambda study: str(study.approved))

    def approve(self, study: Proposal) -> None:
        self.remember_peers(study.new_keys)
        self._write(self._path(study), study.model_copy(update={"approved": datetime.now(UTC)}))
        if self.waiting() == study:
            self.set_waiting(None)

    def waiting(self) -> Proposal | None:
        return read_json(self._waiting, Proposal, FORMAT) if self._waiting.exists() else None

    def set_waiting(self, study: Proposal | None) -> None:
        if study:
            self._write(self._waiting, study)
        else:
            self._waiting.unlink(missing_ok=True)

    def peers(self) -> dict[str, str]:
        return read_json(self._peers, _Peers, FORMAT).keys if self._peers.exists() else {}

    def remember_peers(self, keys: Mapping[str, str]) -> None:
        if keys:
            self._write(self._peers, _Peers(keys={**self.peers(), **keys}))

    def _path(self, study: Proposal) -> Path:
        return self.folder / f"{study.hash}.json"

    def _write(self, path: Path, content: BaseModel) -> None:
        with writing(path):
            write_atomically(path, content.model_dump_json(indent=1), mode=0o600)


class Approvals:
    """A running site's answer to each study. `beforehand` is what --approve gave.

    `command` is the one that approves a waiting study from another terminal.
    """

    def __init__(
        self,
        record: ApprovalRecord,
        write_log: Callable[[str], None],
        beforehand: Terms | Literal["any"] | None = None,
        command: str = "nucfl approve",
    ) -> None:
        self._record, self._write_log = record, write_log
        self._beforehand, self._command = beforehand, command
        self._current: Proposal | None = None  # the last that was let through
        self._shown: Proposal | None = None
        self._declined: list[Proposal] = []
        self._asking: threading.Thread | None = None
        record.set_waiting(None)  # the server will send it again, if it still wants it

    @property
    def is_by_operator(self) -> bool:
        """Whether a person has agreed to each study that gets through."""
        return self._beforehand != ANY

    def require(self, study: Proposal, describe: Callable[[], list[str]]) -> None:
        """Return if the study is approved. Otherwise show it, and raise UnapprovedError."""
        if self.is_by_operator and not self._record.has(study):
            if not self._is_approved_beforehand(study):
                self._wait(study, lambda: [*describe(), *self._word_changes(study)])
            self._record.approve(study.model_copy(update={"words": _join(study, describe())}))
        if study != self._current:
            by = "its operator" if self.is_by_operator else "--approve any"
            self._write_log(f"study {study.hash} with {listing(study.sites)}: approved by {by}")
            self._current = study

    def check_peers(self, keys: Mapping[str, bytes]) -> None:
        """Remember each peer's first key. Another one makes the study wait for approval again."""
        if not self.is_by_operator:
            return
        known, given = self._record.peers(), {name: key.hex() for name, key in keys.items()}
        if changed := {name: key for name, key in given.items() if known.get(name, key) != key}:
            assert self._current
            lines = [f"  {name}={key}" for name, key in changed.items()]
            advice = "Ask those sites, not the coordinator, whether nucfl identity prints these."
            study = self._current.model_copy(update={"new_keys": changed})
            self._wait(study, lambda: ["These sites have new identity keys:", *lines, advice])
        self._record.remember_peers({name: key for name, key in given.items() if name not in known})

    def _is_approved_beforehand(self, study: Proposal) -> bool:
        """A file names no sites, so the first list that comes with its values is the one."""
        if study.terms != self._as_approved(study):
            return False
        pinned = [one.sites for one in self._record.studies() if one.terms == study.terms]
        return not pinned or study.sites in pinned

    def _as_approved(self, study: Proposal) -> Terms | None:
        """The operator's copy of a study may confirm more columns than the server's does."""
        if not isinstance(terms := self._beforehand, dict):
            return None
        asked = study.terms.get(CONFIRM)
        is_covered = asked is not None and set(asked) <= set(terms.get(CONFIRM, ()))
        return terms | {CONFIRM: asked} if is_covered else terms

    def _word_changes(self, study: Proposal) -> list[str]:
        lines = []
        if (approved := self._as_approved(study)) and approved != study.terms:
            lines += ["It differs from the file given to --approve:"]
            lines += word_differences(approved, study.terms)
        if earlier := self._record.studies()[-1:]:
            before, now = ({**one.terms, "sites": one.sites} for one in (earlier[0], study))
            lines += [f"It differs from the study approved on {earlier[0].approved:%Y-%m-%d}:"]
            lines += word_differences(before, now) or ["  It is a new run, at a new cost."]
        return lines

    def _wait(self, study: Proposal, describe: Callable[[], list[str]]) -> None:
        """Always raise. The server asks again each second, so a study is shown only once."""
        if study in self._declined:
            raise UnapprovedError(f"Study {study.hash} was declined.", public=Fault("declined"))
        if not self._shown or self._shown.model_copy(update={"words": ""}) != study:
            self._shown = study.model_copy(update={"words": _join(study, describe())})
            self._record.set_waiting(self._shown)
            self._write_log(f"study {study.hash} waits for approval")
            log.info("%s", self._shown.words)
            log.info("To approve it from any terminal on this machine, run: %s", self._command)
            if is_at_terminal() and not (self._asking and self._asking.is_alive()):
                self._asking = threading.Thread(target=self._ask, daemon=True)
                self._asking.start()
        raise UnapprovedError("It waits for approval.", public=Fault("unapproved"))

    def _ask(self) -> None:
        """It runs in a thread, so that the site can tell the server what it waits for."""
        while (study := self._shown) and self._record.waiting() == study:
            is_yes = ask(QUESTION)
            if study is not self._shown:
                log.warning("The study changed while you were asked. The new one is shown above.")
            elif is_yes:
                self._record.approve(study)
            elif self._record.waiting() == study:
                self._declined.append(study.model_copy(update={"words": ""}))
                self._record.set_waiting(None)
                self._write_log(f"study {study.hash}: declined by its operator")


def word_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def spell(value: object) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)

    changed = sorted(key for key in {*before, *now} if before.get(key) != now.get(key))
    return [
        f"  {key}: {spell(now.get(key))}, in place of {spell(before.get(key))}" for key in changed
    ]


def is_at_terminal() -> bool:
    """A background job is not, since reading from its terminal would suspend it."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    try:
        return os.name != "posix" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # the terminal is not this process's own, so it cannot suspend it
        return True


def ask(question: str) -> bool:
    show(question, end="", err=True)
    # A thread that waits inside sys.stdin would hold its lock, and Python could not exit.
    return os.read(sys.stdin.fileno(), 1024).strip().lower() in (b"y", b"yes")


def approve_waiting(home: Path, site: str) -> str:
    """The work of `nucfl approve`. It approves only the study that it has shown."""
    record = ApprovalRecord(home)
    if not (study := record.waiting()):
        raise InputError(
            f"No study is waiting at {site}. Start nucfl client and the server first, and run this "
            f"as the client's user, with its NUCFL_HOME. This command looked in {home}."
        )
    show(study.words)
    if is_at_terminal() and not ask(QUESTION):
        return "Not approved. The study goes on waiting."
    record.approve(study)
    return f"Approved study {study.hash}."


def _join(study: Proposal, lines: list[str]) -> str:
    """The server chose some of this text, so it must not be able to move the cursor."""
    lines = [f"The server proposes study {study.hash}.", *lines]
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in s) for s in lines)
