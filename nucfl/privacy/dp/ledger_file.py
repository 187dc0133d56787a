"""The ledger's file in the home: its tables, the witnesses that it is whole, and its migration."""

import math
import re
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from nucfl.errors import Fault, InputError
from nucfl.runs.stored import read_json
from nucfl.runtime.files import check_format, replacing, write_atomically, writing

FORMAT = 2
LEDGER, WITNESS, SENT_LOG = "ledger.sqlite", "ledger-witness.json", "sent.log"
# Format 1 lay in a site's state folder, and held that site's runs alone.
FORMAT_1_LEDGER = "privacy-ledger.sqlite"
_SENT_NOISED = re.compile(r"round \d+: sent .*(,| and| was) noised")
# A cohort is the people whom one budget protects: all the files that were found to share some.
_TABLES = f"""
CREATE TABLE home (id TEXT NOT NULL, secret BLOB NOT NULL);
CREATE TABLE places (place BLOB PRIMARY KEY, cohort INTEGER NOT NULL);
CREATE TABLE contents (marks BLOB NOT NULL, cohort INTEGER NOT NULL);
CREATE TABLE readings (reading TEXT NOT NULL, cohort INTEGER NOT NULL);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, cohort INTEGER NOT NULL, site TEXT NOT NULL, name TEXT NOT NULL,
    started TEXT DEFAULT CURRENT_TIMESTAMP, epsilon REAL NOT NULL, delta REAL NOT NULL,
    terms TEXT NOT NULL, secret BLOB);  -- only a run from format 1 has a secret of its own
CREATE TABLE releases (run INTEGER, account TEXT, request TEXT, share REAL NOT NULL, reply BLOB);
CREATE INDEX by_account ON releases (run, account);
PRAGMA user_version = {FORMAT};
"""


class _Witness(BaseModel):
    format: int = 1
    ledger: str  # its id
    runs: int


def refuse_ledger(path: Path, problem: object) -> InputError:
    return InputError(
        f"Cannot use the privacy ledger {path}: {problem}. If it is damaged or lost, restore it "
        "from a backup; a new one would forget what this site has spent.",
        public=Fault("ledger"),
    )


@contextmanager
def _connect(path: Path, newest: int) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=600, isolation_level=None)) as db, db:
            db.execute("PRAGMA synchronous = EXTRA")
            db.execute("PRAGMA fullfsync = ON")  # for macOS
            if not (number := db.execute("PRAGMA user_version").fetchone()[0]):
                raise refuse_ledger(path, "it has been emptied")
            check_format(number, newest, path)
            yield db
    except sqlite3.DatabaseError as error:
        raise refuse_ledger(path, error) from error


@contextmanager
def transaction(path: Path, state: Path) -> Iterator[sqlite3.Connection]:
    """Holds the file's lock. Its changes are on disk when it ends, or else all undone.

    The home and the site's `state` folder each keep a witness of how many runs it holds.
    """
    places = path.with_name(WITNESS), state / WITNESS
    witnesses = {place: read_json(place, _Witness, 1) for place in places if place.exists()}
    if state / WITNESS not in witnesses:
        _check_log(state)
    if not path.exists():
        _check_witnesses(path, witnesses, _Witness(ledger="", runs=0))
        _create(path)
    with _connect(path, FORMAT) as db:
        db.execute("BEGIN IMMEDIATE")
        _check_witnesses(path, witnesses, _testify(db))
        yield db
        now = _testify(db)
    for place in places:
        if now.runs and witnesses.get(place) != now:
            with writing(place):
                write_atomically(place, now.model_dump_json(), mode=0o600)


def _testify(db: sqlite3.Connection) -> _Witness:
    ledger, runs = db.execute("SELECT MAX(id), (SELECT COUNT(*) FROM runs) FROM home").fetchone()
    return _Witness(ledger=ledger or "", runs=runs)


def _check_witnesses(path: Path, witnesses: dict[Path, _Witness], now: _Witness) -> None:
    for place, witness in witnesses.items():
        if witness.ledger != now.ledger or witness.runs > now.runs:
            lacks = "it lacks runs that" if path.exists() else "it is gone, with the runs that"
            advice = "Is NUCFL_HOME the folder that it was?"
            raise refuse_ledger(path, f"{lacks} {place} counts ({advice})")


def _check_log(state: Path) -> None:
    if (state / FORMAT_1_LEDGER).exists() or not (state / SENT_LOG).exists():
        return
    with (state / SENT_LOG).open(encoding="utf-8", errors="replace") as lines:
        if any(map(_SENT_NOISED.search, lines)):
            problem = f"{SENT_LOG} shows private runs, but {FORMAT_1_LEDGER} or {WITNESS} is gone"
            raise refuse_ledger(state, problem)


def _create(path: Path) -> None:
    """It appears whole, so an empty file is never a new one."""
    with writing(path, "Set NUCFL_HOME to a lasting folder."):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if path.exists():  # another site of this home was quicker
                return
            with replacing(path, 0o600) as scratch, closing(sqlite3.connect(scratch)) as db, db:
                db.executescript(_TABLES)
                own = secrets.token_hex(8), secrets.token_bytes(32)
                db.execute("INSERT INTO home VALUES (?, ?)", own)


def migrate(db: sqlite3.Connection, path: Path, cohort: int, site: str) -> None:
    """Add what a ledger of format 1 holds and `db` lacks. That file stays as it is.

    It may have come in a kit, so nothing in it can lower a total or key a new run.
    """
    with _connect(path, 1) as old:
        (secret,) = old.execute("SELECT MAX(secret) FROM site").fetchone()
        runs = old.execute("SELECT run, epsilon, delta, terms, started FROM runs").fetchall()
        releases = old.execute("SELECT * FROM releases ORDER BY rowid").fetchall()
    amounts = [amount for run in runs for amount in run[1:3]] + [each[3] for each in releases]
    are_positive = all(isinstance(own, float) and 0 < own < math.inf for own in amounts)
    if not (isinstance(secret, bytes) and are_positive):
        raise refuse_ledger(path, "it holds values that nucfl never writes")
    for name, *rest in runs:
        key = cohort, secret, name
        find = "SELECT MIN(id) FROM runs WHERE cohort = ? AND secret = ? AND name = ?"
        number = db.execute(find, key).fetchone()[0]
        if number is None:
            columns = "cohort, secret, name, epsilon, delta, terms, started, site"
            add = f"INSERT INTO runs ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            number = db.execute(add, (*key, *rest, site)).lastrowid
        known = set(db.execute("SELECT account, request FROM releases WHERE run = ?", (number,)))
        new = [(number, *own[1:]) for own in releases if own[0] == name and own[1:3] not in known]
        db.executemany("INSERT INTO releases VALUES (?, ?, ?, ?, ?)", new)
