import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from nucfl.errors import InputError
from nucfl.privacy.dp.ledger import Cap, Ledger, PrivateRun, SpentError

RUN, CAP = PrivateRun("first", 2.0, 1e-6, "terms"), Cap(3.0, 1e-5)


def ledger_in(folder):
    return Ledger(folder.name, folder / "data.csv", folder)


def release(folder, request, share=0.5, run=RUN, account="fit", reply=b"new", keep=None):
    return ledger_in(folder).release(run, CAP, account, share, request, lambda: reply, keep)


def test_runs_add_up_to_the_cap(tmp_path):
    ledger_in(tmp_path).admit(RUN, CAP)
    assert ledger_in(tmp_path).spent() == (0, 0)
    release(tmp_path, "a")
    release(tmp_path, "b")
    with pytest.raises(InputError, match="has 1 left of its 3"):
        release(tmp_path, "a", run=replace(RUN, name="second", terms="other rows"))
    with pytest.raises(InputError, match="delta"):
        release(tmp_path, "a", run=PrivateRun("second", 1.0, 1e-5, "terms"))
    release(tmp_path, "a", run=PrivateRun("second", 1.0, 1e-6, "terms"))
    assert ledger_in(tmp_path).spent() == (3, 2e-6)
    with pytest.raises(InputError, match=r"has 0 left of its 3\. It can join no further"):
        release(tmp_path, "a", run=replace(RUN, name="third"))


def test_an_account_runs_out_and_the_others_do_not(tmp_path):
    for number in range(20):
        release(tmp_path, str(number), 0.05)
    for share in (0.001, 0, -1, float("nan")):
        with pytest.raises(SpentError):
            release(tmp_path, "more", share)
    assert release(tmp_path, "more", 1, account="test") == b"new"


def test_a_repeated_request_gets_the_stored_reply_for_nothing(tmp_path):
    release(tmp_path, "a", 1, reply=b"first")
    assert release(tmp_path, "a", 1) == b"first"


def test_a_reply_that_is_no_longer_stored_is_paid_for_again(tmp_path):
    for request in "abc":
        release(tmp_path, request, 0.25, reply=b"first", keep=2)
    assert [release(tmp_path, request, 0.25) for request in "bca"] == [b"first", b"first", b"new"]
    with pytest.raises(SpentError):
        release(tmp_path, "d", 0.25)


@pytest.mark.parametrize("change", [{"terms": "another split"}, {"epsilon": 2.5}, {"delta": 2e-6}])
def test_a_run_is_held_to_its_terms(tmp_path, change):
    release(tmp_path, "a")
    with pytest.raises(InputError, match="other settings or other rows"):
        release(tmp_path, "b", run=replace(RUN, **change))


def test_a_crash_refunds_nothing_and_its_request_is_not_paid_for_twice(tmp_path):
    script = f"""
import os, pathlib
from nucfl.privacy.dp.ledger import *
folder = pathlib.Path({str(tmp_path)!r})
ledger = Ledger(folder.name, folder / "data.csv", folder)
ledger.release({RUN}, {CAP}, "fit", 0.5, "a", lambda: b"sent")
ledger.release({RUN}, {CAP}, "fit", 0.5, "b", lambda: os._exit(9))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert ledger_in(tmp_path).spent() == (2, 1e-6)
    with pytest.raises(SpentError):
        release(tmp_path, "c")
    assert [release(tmp_path, request) for request in "ab"] == [b"sent", b"new"]


def test_a_failure_on_the_rows_uses_up_the_account_and_looks_like_an_empty_one(tmp_path, caplog):
    release(tmp_path, "a", 0.1, reply=b"first")
    with pytest.raises(SpentError) as failed:
        ledger_in(tmp_path).release(RUN, CAP, "fit", 0.1, "b", lambda: 1 / 0)
    for request in "bc":
        with pytest.raises(SpentError) as empty:
            release(tmp_path, request, 0.1)
        assert failed.value.public == empty.value.public
    assert release(tmp_path, "a", 0.1) == b"first" and "ZeroDivisionError" in caplog.text


def test_concurrent_requests_cannot_overdraw(tmp_path):
    def attempt(number):
        with suppress(SpentError):
            return release(tmp_path, str(number), 0.25)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(attempt, range(8))).count(b"new") == 4


def test_one_runs_name_at_two_sites_of_a_home_is_two_runs(tmp_path):
    release(tmp_path / "a", "x", 1, reply=b"a's")
    assert release(tmp_path / "b", "x", 1, replace(RUN, terms="b's rows"), reply=b"b's") == b"b's"
    assert release(tmp_path / "a", "x", 1) == b"a's"
    assert ledger_in(tmp_path / "a").spent() == ledger_in(tmp_path / "b").spent() == (2, 1e-6)


def test_the_secret_is_the_sites_own_and_lasts(tmp_path):
    secret = ledger_in(tmp_path / "a").secret()
    assert secret == ledger_in(tmp_path / "a").secret() != ledger_in(tmp_path / "b").secret()
    assert ledger_in(tmp_path / "a").path.stat().st_mode & 0o077 == 0


def test_a_damaged_or_newer_ledger_is_refused_and_kept(tmp_path):
    ledger = ledger_in(tmp_path)
    release(tmp_path, "a")
    with closing(sqlite3.connect(ledger.path)) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="format 3"):
        ledger.spent()
    ledger.path.write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="restore it"):
        ledger.spent()
    assert ledger.path.read_bytes() == b"not a database" * 100
