"""The durable record of the privacy that has been spent on a site's people.

A run's whole epsilon and delta are entered when it first sends anything noised, and runs add up.
The run then draws on its accounts, one share at a time. A request is paid for before any row is
read for it, and its reply is stored. So a repeat gets the same reply free, and nothing is refunded.

The sites of one home share a file. In it, runs count together if their data has lain at one place
or has like marks, whatever kit or consortium they came by.
"""

import hmac
import json
import logging
import math
import os
import platform
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nucfl.config.data import ReadOptions
from nucfl.errors import Fault, InputError, NeedsSettingsError
from nucfl.privacy.dp.ledger_file import FORMAT_1_LEDGER, LEDGER, migrate, transaction
from nucfl.privacy.dp.marks import Marks, read_marks
from nucfl.runtime.home import home_folder

log = logging.getLogger("nucfl")

_SLACK = 1 + 1e-9  # twenty shares of 0.05 must fit in 1
_ACCOUNT = "WHERE run = ? AND account = ?"
# An empty reply marks a request that is paid for, and may be computed again after a crash.
_UNSENT = f"{_ACCOUNT} AND request = ? AND reply = x''"


class SpentError(InputError):
    """The run has used up one of its accounts."""


@dataclass(frozen=True)
class PrivateRun:
    name: str
    epsilon: float
    delta: float
    terms: str  # a hash of all that the accounting assumes: the rows, their split, the schedule


@dataclass(frozen=True)
class Cap:
    """What all the runs on a site's people may cost together."""

    epsilon: float = math.inf
    delta: float = math.inf


class Ledger:
    """As one site sees it, with its `data` and its `state` folder."""

    def __init__(self, site: str, data: Path, state: Path) -> None:
        self.site, self._data, self._state = site, data, state
        self.path = home_folder() / LEDGER
        self.awaits_migration = (state / FORMAT_1_LEDGER).exists()
        self._marked: object = None

    def recognise(self, options: ReadOptions, run: str = "") -> None:
        """Join the data to any that shares its people. It is read once for each `run`."""
        if self._marked == (options, run):
            return
        marks = read_marks(self._data, options, self._derive("marks"))
        with self._transaction() as db:
            self._link(db, marks)
        self._marked = options, run

    def secret(self) -> bytes:
        """This site's key for its splits and counts, which never leaves."""
        return self._derive(f"site {self.site}")

    def digest_key(self, run: PrivateRun) -> bytes:
        """A run that began under format 1 keeps the key with which it joined."""
        with self._transaction() as db:
            entry = self._find(db, run)
        return entry[1] if entry and entry[1] else self.secret()

    def spent(self) -> tuple[float, float]:
        """The epsilon and delta of all runs on these people."""
        with self._transaction() as db:
            return self._spent(db)

    def word_spent(self, options: ReadOptions, cap: float | None) -> str:
        """For a site's log as it starts, when it may still lack the settings to read its file."""
        is_migrating, marks, unsure = self.awaits_migration, None, ""
        try:
            marks = read_marks(self._data, options, self._derive("marks"))
        except NeedsSettingsError:
            unsure = ", going by its data's path until the server's settings arrive"
        with self._transaction() as db:
            db.execute("SAVEPOINT unlinked")
            if marks:
                self._link(db, marks)
            epsilon, _ = self._spent(db)
            # A link is for good, and without its settings a manifest passes for a table of names.
            if not is_migrating:
                db.execute("ROLLBACK TO unlinked")
        return f"has spent epsilon {epsilon:g}{f' of its {cap:g}' if cap else ''}{unsure}"

    def readings(self) -> list[dict[str, Any]]:
        """The ways of reading the data that private studies have had."""
        with self._transaction() as db:
            found = db.execute("SELECT reading FROM readings WHERE cohort = ?", (self._cohort(db),))
            return [json.loads(text) for (text,) in found]

    def add_reading(self, reading: dict[str, Any]) -> None:
        with self._transaction() as db:
            entry = json.dumps(reading), self._cohort(db)
            db.execute("INSERT INTO readings VALUES (?, ?)", entry)

    def admit(self, run: PrivateRun, cap: Cap) -> None:
        """Refuse a run that could not be paid for. Nothing is charged."""
        with self._transaction() as db:
            self._admit(db, run, cap)

    def charge(self, run: PrivateRun, cap: Cap) -> None:
        """Pay for the run, unless that has been done."""
        with self._transaction() as db:
            self._enter(db, run, cap)

    def release(
        self,
        run: PrivateRun,
        cap: Cap,
        account: str,
        share: float,
        request: str,
        compute: Callable[[], bytes],
        keep: int | None = None,
    ) -> bytes:
        """The stored reply to `request`, or else a new one that costs `share` of the account.

        Only the account's last `keep` replies stay stored. An older request pays again.
        """
        with self._transaction() as db:
            key = self._enter(db, run, cap), account
            if (reply := _stored_reply(db, *key, request)) is None:
                _draw(db, *key, share, request)
        if reply:
            return reply
        try:
            reply = compute()
        except (MemoryError, OSError):
            raise  # the machine failed, as in a crash, so the same request may be computed again
        except Exception as error:
            # Whether it fails depends on the exact rows, so a failure is an answer without noise.
            # It gets the code of an empty account, and no later request may ask anything more.
            log.exception("This site failed on its rows, so it closes this run's account for them.")
            with self._transaction() as db:
                db.execute(
                    f"UPDATE releases SET reply = NULL, share = 1 {_UNSENT}", (*key, request)
                )
            raise _spent_error(account) from error
        with self._transaction() as db:
            db.execute(f"UPDATE releases SET reply = ? {_UNSENT}", (reply, *key, request))
            # If the same request came twice at once, both get the reply that was stored first.
            reply = _stored_reply(db, *key, request)
            if keep is not None:
                older = (
                    f"SELECT rowid FROM releases {_ACCOUNT} ORDER BY rowid DESC LIMIT -1 OFFSET ?"
                )
                db.execute(
                    f"UPDATE releases SET reply = NULL WHERE reply NOT NULL AND rowid IN ({older})",
                    (*key, keep),
                )
        if not reply:
            raise _spent_error(account)
        return reply

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if self.awaits_migration:
            with transaction(self.path, self._state) as db:
                migrate(db, self._state / FORMAT_1_LEDGER, self._cohort(db), self.site)
            self.awaits_migration = False
        with transaction(self.path, self._state) as db:
            yield db

    def _derive(self, purpose: str) -> bytes:
        with self._transaction() as db:
            (secret,) = db.execute("SELECT secret FROM home").fetchone()
        return hmac.digest(secret, purpose.encode(), "sha256")

    def _cohort(self, db: sqlite3.Connection) -> int:
        """Containers that share a home may hold different files at one path, under other names."""
        paths = {os.fsencode(path) for path in (self._data.absolute(), self._data.resolve())}
        owners = f"site {self.site} ", f"host {platform.node()} "
        places = [owner.encode() + path for owner in owners for path in paths]
        find = "SELECT cohort FROM places WHERE place = ?"
        known = [cohort for place in places for (cohort,) in db.execute(find, (place,))]
        (new,) = db.execute("SELECT COUNT(*) FROM places").fetchone()
        cohort = _merge(db, known or [new])
        db.executemany("INSERT OR IGNORE INTO places VALUES (?, ?)", [(p, cohort) for p in places])
        return cohort

    def _link(self, db: sqlite3.Connection, marks: Marks) -> None:
        stored, content = db.execute("SELECT * FROM contents").fetchall(), marks.to_bytes()
        alike = [cohort for own, cohort in stored if marks.are_alike(Marks.from_bytes(own))]
        cohort = _merge(db, [self._cohort(db), *alike])
        if all(own != content for own, _ in stored):
            db.execute("INSERT INTO contents VALUES (?, ?)", (content, cohort))

    def _spent(self, db: sqlite3.Connection) -> tuple[float, float]:
        # Two copies of a migrated ledger hold the same runs.
        distinct = "SELECT DISTINCT IFNULL(secret, id), name, epsilon, delta FROM runs"
        query = f"SELECT TOTAL(epsilon), TOTAL(delta) FROM ({distinct} WHERE cohort = ?)"
        epsilon, delta = db.execute(query, (self._cohort(db),)).fetchone()
        return epsilon, delta

    def _find(self, db: sqlite3.Connection, run: PrivateRun) -> tuple[Any, ...] | None:
        """A server chooses a run's name, so two consortia may have chosen the same."""
        query = """SELECT id, secret, epsilon, delta, terms FROM runs
            WHERE cohort = ? AND site = ? AND name = ? ORDER BY terms != ?, id"""
        entries = db.execute(query, (self._cohort(db), self.site, run.name, run.terms)).fetchall()
        return entries[0] if entries else None

    def _admit(self, db: sqlite3.Connection, run: PrivateRun, cap: Cap) -> int | None:
        """The run's id, if it has been paid for."""
        if not (entry := self._find(db, run)):
            _check_cap(run, self._spent(db), cap)
            return None
        number, is_migrated, *terms = entry
        # Otherwise a ledger that came in a kit could hold a run that no cap has ever passed.
        if is_migrated and (spent := self._spent(db)[0]) > cap.epsilon * _SLACK:
            raise InputError(
                f"The runs on this data, this one included, cost epsilon {spent:g} in all. To go "
                f"on with it, start the site with --epsilon {spent:g}.",
                public=Fault("budget-spent", "privacy.epsilon"),
            )
        if terms != [run.epsilon, run.delta, run.terms]:
            raise InputError(
                "This private run began with other settings or other rows, and its budget holds "
                "only for those. Restore them, or start a new run.",
                public=Fault("terms-changed"),
            )
        return int(number)

    def _enter(self, db: sqlite3.Connection, run: PrivateRun, cap: Cap) -> int:
        if (number := self._admit(db, run, cap)) is None:
            number = db.execute(
                "INSERT INTO runs (cohort, site, name, epsilon, delta, terms) VALUES (?,?,?,?,?,?)",
                (self._cohort(db), self.site, run.name, run.epsilon, run.delta, run.terms),
            ).lastrowid
        assert number is not None
        return number


def _merge(db: sqlite3.Connection, cohorts: Iterable[int]) -> int:
    first, *others = sorted(set(cohorts))
    for table in ("places", "contents", "readings", "runs"):
        query = f"UPDATE {table} SET cohort = ? WHERE cohort = ?"
        db.executemany(query, [(first, other) for other in others])
    return first


def _stored_reply(db: sqlite3.Connection, run: int, account: str, request: str) -> bytes | None:
    stored = f"SELECT reply FROM releases {_ACCOUNT} AND request = ? AND reply IS NOT NULL"
    found = db.execute(stored, (run, account, request)).fetchone()
    return None if found is None else bytes(found[0])


def _draw(db: sqlite3.Connection, run: int, account: str, share: float, request: str) -> None:
    (used,) = db.execute(f"SELECT TOTAL(share) FROM releases {_ACCOUNT}", (run, account)).fetchone()
    if not 0 < share <= _SLACK - used:
        raise _spent_error(account)
    db.execute("INSERT INTO releases VALUES (?, ?, ?, ?, x'')", (run, account, request, share))


def _spent_error(account: str) -> SpentError:
    text = f"This run has spent its privacy budget for {account}."
    return SpentError(text, public=Fault("budget-spent"))


def _check_cap(run: PrivateRun, spent: tuple[float, float], cap: Cap) -> None:
    epsilon, delta = spent
    for name, asked, used, most in (
        ("epsilon", run.epsilon, epsilon, cap.epsilon),
        ("delta", run.delta, delta, cap.delta),
    ):
        if used + asked > most * _SLACK:
            left = most - used if used * _SLACK < most else 0
            advice = f"Lower privacy.{name}" if left else "It can join no further private run"
            raise InputError(
                f"The run costs {name} {asked:g}, but this site has {left:g} left of its "
                f"{most:g}. {advice}.",
                public=Fault("budget-spent", f"privacy.{name}"),
            )
