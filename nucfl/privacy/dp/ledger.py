"""A site's durable record of the privacy that it has spent.

A run's whole epsilon and delta are entered when it first sends anything noised, and runs add up.
The run then draws on its accounts, one share at a time. A request is paid for before any row is
read for it, and its reply is stored. So a repeat gets the same reply free, and nothing is refunded.
"""

import logging
import math
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nucfl.errors import Fault, InputError
from nucfl.runtime.files import check_format

log = logging.getLogger("nucfl")

FORMAT = 1
LEDGER = "privacy-ledger.sqlite"
_SLACK = 1 + 1e-9  # twenty shares of 0.05 must fit in 1
_ACCOUNT = "WHERE run = ? AND account = ?"
# An empty reply marks a request that is paid for, and may be computed again after a crash.
_UNSENT = f"{_ACCOUNT} AND request = ? AND reply = x''"
_TABLES = (
    "CREATE TABLE site (secret BLOB NOT NULL)",
    """CREATE TABLE runs (
        run TEXT PRIMARY KEY, started TEXT DEFAULT CURRENT_TIMESTAMP,
        epsilon REAL NOT NULL, delta REAL NOT NULL, terms TEXT NOT NULL)""",
    """CREATE TABLE releases (
        run TEXT, account TEXT, request TEXT, share REAL NOT NULL, reply BLOB)""",
    "CREATE INDEX by_account ON releases (run, account)",
)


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
    """What all of a site's runs may cost together."""

    epsilon: float = math.inf
    delta: float = math.inf


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.path = folder / LEDGER

    def secret(self) -> bytes:
        """A key for hashes of the data, which never leaves the site."""
        with self._transaction() as db:
            return bytes(db.execute("SELECT secret FROM site").fetchone()[0])

    def spent(self) -> tuple[float, float]:
        """The epsilon and delta of all runs."""
        with self._transaction() as db:
            return _spent(db)

    def admit(self, run: PrivateRun, cap: Cap) -> None:
        """Refuse a run that could not be paid for. Nothing is charged."""
        with self._transaction() as db:
            _admit(db, run, cap)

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
        key = run.name, account
        with self._transaction() as db:
            _admit(db, run, cap)
            if (reply := _stored_reply(db, *key, request)) is None:
                _charge(db, run, account, share, request)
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
        """Holds the file's lock. Its changes are on disk when it ends, or else all undone."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.touch(0o600)
        try:
            with closing(sqlite3.connect(self.path, timeout=600, isolation_level=None)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                if not db.execute("SELECT name FROM sqlite_master").fetchone():
                    _create(db)
                check_format(db.execute("PRAGMA user_version").fetchone()[0], FORMAT, self.path)
                yield db
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use the privacy ledger {self.path}: {error}. If it is damaged, restore it "
                "from a backup; a new one would forget what this site has spent.",
                public=Fault("ledger"),
            ) from error


def _create(db: sqlite3.Connection) -> None:
    for table in _TABLES:
        db.execute(table)
    db.execute("INSERT INTO site VALUES (?)", (secrets.token_bytes(32),))
    db.execute(f"PRAGMA user_version = {FORMAT}")


def _stored_reply(db: sqlite3.Connection, run: str, account: str, request: str) -> bytes | None:
    stored = f"SELECT reply FROM releases {_ACCOUNT} AND request = ? AND reply IS NOT NULL"
    found = db.execute(stored, (run, account, request)).fetchone()
    return None if found is None else bytes(found[0])


def _charge(
    db: sqlite3.Connection, run: PrivateRun, account: str, share: float, request: str
) -> None:
    key = run.name, account
    (used,) = db.execute(f"SELECT TOTAL(share) FROM releases {_ACCOUNT}", key).fetchone()
    if not 0 < share <= _SLACK - used:
        raise _spent_error(account)
    db.execute(
        "INSERT OR IGNORE INTO runs (run, epsilon, delta, terms) VALUES (?, ?, ?, ?)",
        (run.name, run.epsilon, run.delta, run.terms),
    )
    db.execute("INSERT INTO releases VALUES (?, ?, ?, ?, x'')", (*key, request, share))


def _spent_error(account: str) -> SpentError:
    text = f"This run has spent its privacy budget for {account}."
    return SpentError(text, public=Fault("budget-spent"))


def _spent(db: sqlite3.Connection) -> tuple[float, float]:
    epsilon, delta = db.execute("SELECT TOTAL(epsilon), TOTAL(delta) FROM runs").fetchone()
    return epsilon, delta


def _admit(db: sqlite3.Connection, run: PrivateRun, cap: Cap) -> None:
    known = db.execute("SELECT epsilon, delta, terms FROM runs WHERE run = ?", (run.name,))
    if entry := known.fetchone():
        if entry != (run.epsilon, run.delta, run.terms):
            raise InputError(
                "This private run began with other settings or other rows, and its budget holds "
                "only for those. Restore them, or start a new run.",
                public=Fault("terms-changed"),
            )
        return
    epsilon, delta = _spent(db)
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
