"""One budget for one set of people, whatever becomes of the kit, the file or the ledger."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from real_sites import PRIVATE, RealSites

from nucfl.config.data import ReadOptions
from nucfl.config.policy import SitePolicy
from nucfl.errors import InputError, QuorumLostError
from nucfl.privacy.dp.ledger import Cap, Ledger, PrivateRun
from nucfl.privacy.dp.ledger_file import FORMAT_1_LEDGER, LEDGER, WITNESS
from nucfl.protocol.requests import LocalTraining
from nucfl.study.config import load_config
from nucfl.study.parts import preview_rules

RELEASED = Path(__file__).parents[2] / "formats/ede32cb/private-stopped/state/north"
QUICK = PRIVATE | {"rounds": 1, "training.epochs": 1}


def patients(seed, count=300, columns=None):
    """Every site numbers its patients from 1."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.arange(1, count + 1), "age": rng.normal(60, 12, count).round()})
    for name in ("pressure", "weight", "sodium", "glucose"):
        frame[name] = rng.normal(100, 20, count).round(1)
    frame["ward"] = rng.choice(["a", "b", "c"], count)
    frame["rare"] = (rng.random(count) < 0.03).astype(int)
    frame["label"] = rng.choice(["ill", "well"], count, p=[0.1, 0.9])
    return frame[columns] if columns else frame


@pytest.fixture
def spent_on(tmp_path):
    """Runs a study at a new site with this file, and returns what was spent on its data before."""

    def join(path, **options):
        name = f"site{len(list(tmp_path.glob('site*')))}"
        ledger = Ledger(name, path, tmp_path / name)
        ledger.recognise(ReadOptions(**options))
        before = ledger.spent()[0]
        ledger.charge(PrivateRun("run", 1.0, 1e-6, "terms"), Cap())
        return before

    return join


def saved(frame, path, **options):
    frame.to_csv(path, **{"index": False} | options)
    return path


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.sample(frac=1, random_state=0)[f.columns[::-1]],
        lambda f: f.drop(index=7).assign(age=lambda g: g["age"].mask(g.index == 3)),
        lambda f: f[:40],
        lambda f: pd.concat([f[:60], patients(9)]),
        lambda f: f.rename(columns={"age": "years"}).assign(ward=f["ward"].str.upper()),
        lambda f: f.drop(columns=["ward", "glucose"]).assign(id=f["id"] + 5000, new=1),
    ],
    ids=["sorted", "edited", "part", "overlapping", "respelt", "another extract"],
)
def test_a_changed_copy_elsewhere_goes_on_from_the_same_total(spent_on, tmp_path, change):
    assert spent_on(saved(patients(0), tmp_path / "first.csv")) == 0
    assert spent_on(saved(change(patients(0)), tmp_path / "second.csv")) == 1


def test_neither_the_format_nor_the_reading_keys_hide_the_data(spent_on, tmp_path):
    frame = patients(0, columns=["age", "pressure", "ward", "label"])
    spent_on(saved(frame, tmp_path / "first.csv"))
    assert spent_on(saved(frame, tmp_path / "de.csv", sep=";", decimal=",", index=True)) == 1
    frame.astype({"pressure": "float32"}).to_parquet(tmp_path / "third.parquet")
    keys = {"label": "ward", "ignore": ["age"], "limit": 20, "bounds": {"pressure": [0, 1]}}
    assert spent_on(tmp_path / "third.parquet", **keys) == 2


def test_whatever_lies_at_the_same_path_is_the_same_data(spent_on, tmp_path):
    spent_on(saved(patients(0), tmp_path / "rows.csv"))
    assert spent_on(saved(patients(1), tmp_path / "rows.csv")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 300, 3000])
@pytest.mark.parametrize(
    "columns", [None, ["age", "ward", "label"], ["ward", "label"], ["id", "rare", "label"]]
)
def test_other_patients_keep_their_own_total_though_many_rows_are_equal(
    spent_on, tmp_path, columns, count
):
    frames = [patients(seed, count, columns) for seed in range(3)]
    assert [spent_on(saved(f, tmp_path / f"{n}.csv")) for n, f in enumerate(frames)] == [0] * 3
    assert spent_on(saved(frames[0][::-1], tmp_path / "copy.csv")) == 1


def test_arrays_and_images_are_known_by_their_contents(spent_on, rows, tmp_path):
    files = [Path(rows(*each)) for each in (("a", 60, 1), ("b", 60, 2), ("c", 60, 1))]
    assert list(map(spent_on, files)) == [0, 0, 1]
    for folder, seed in (("x", 1), ("y", 2), ("z", 1)):
        (tmp_path / folder / "ill").mkdir(parents=True)
        for n, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(12, 4, 4))):
            Image.fromarray(pixels.astype("u1")).save(tmp_path / folder / "ill" / f"{n}.png")
        manifest = pd.DataFrame({"file": [f"ill/{n}.png" for n in range(12)], "label": "ill"})
        saved(manifest, tmp_path / folder / "list.csv")
    assert [spent_on(tmp_path / f / "list.csv", image="file") for f in "xy"] == [0, 0]
    assert spent_on(tmp_path / "z") == 1


@pytest.mark.slow
def test_a_new_kit_and_a_second_consortium_get_no_new_budget(run, rows, tmp_path):
    run(QUICK, engine=RealSites([rows("a", 60, 1), rows("b", 60, 2)], tmp_path / "first"))
    for name in ("a", "renamed"):
        sites = RealSites([rows(name, 60, 1)], tmp_path / f"kit of {name}")
        sites.start(name, epsilon=3)
        with pytest.raises(InputError, match="privacy budget is spent"):
            run(QUICK, engine=sites)


def forget_runs(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM runs")


@pytest.mark.parametrize("lost", ["state", "home's witness"])
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        forget_runs,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
    ],
)
def test_a_ledger_that_has_lost_its_runs_is_refused(home, tmp_path, damage, lost):
    ledger = Ledger("a", tmp_path / "a.csv", tmp_path / "state")
    ledger.charge(PrivateRun("run", 1.0, 1e-6, "terms"), Cap())
    whole = (home / LEDGER).read_bytes()
    damage(home / LEDGER)
    (tmp_path / "state" / WITNESS if lost == "state" else home / WITNESS).unlink()
    with pytest.raises(InputError, match="restore it"):
        ledger.spent()
    (home / LEDGER).write_bytes(whole)
    assert ledger.spent()[0] == 1


def test_a_site_that_starts_with_another_home_is_refused(tmp_path, monkeypatch):
    Ledger("a", tmp_path / "a.csv", tmp_path).charge(PrivateRun("run", 1.0, 1e-6, "terms"), Cap())
    monkeypatch.setenv("NUCFL_HOME", str(tmp_path / "not mounted"))
    with pytest.raises(InputError, match="Is NUCFL_HOME the folder that it was"):
        Ledger("a", tmp_path / "a.csv", tmp_path).spent()


@pytest.mark.parametrize("masks", [False, "updates", True])
def test_a_lost_ledger_is_noticed_from_todays_log(tmp_path, masks):
    config = load_config({"privacy": {"epsilon": 1, "secure_aggregation": masks}})
    update = preview_rules(config, SitePolicy()).disclose(LocalTraining)
    (tmp_path / "sent.log").write_text(f"2026-01-01 09:00:00Z round 1: sent {update} (9 bytes)")
    with pytest.raises(InputError, match=r"sent\.log shows private runs"):
        Ledger("a", tmp_path / "a.csv", tmp_path).spent()


def test_a_released_ledger_that_was_emptied_or_deleted_is_refused(tmp_path):
    (tmp_path / "sent.log").write_text("2026-01-01 09:00:00Z round 1: sent a model update, noised")
    with pytest.raises(InputError, match=r"sent\.log shows private runs"):
        Ledger("a", tmp_path / "a.csv", tmp_path).spent()
    (tmp_path / FORMAT_1_LEDGER).touch()
    with pytest.raises(InputError, match="emptied"):
        Ledger("a", tmp_path / "a.csv", tmp_path).spent()


@pytest.fixture
def kit_with_ledger(tmp_path):
    def make(name, *edits):
        state = shutil.copytree(RELEASED, tmp_path / name)
        with closing(sqlite3.connect(state / FORMAT_1_LEDGER)) as db, db:
            db.executescript(";".join(edits))
        return Ledger("north", tmp_path / "north.csv", state)

    return make


def test_a_released_ledger_counts_once_and_outlasts_its_kit(kit_with_ledger, tmp_path):
    assert kit_with_ledger("kit").spent()[0] == kit_with_ledger("copy").spent()[0] == 2
    assert Ledger("north", tmp_path / "north.csv", tmp_path / "new kit").spent()[0] == 2


def test_a_site_says_what_was_spent_as_it_starts(kit_with_ledger, tmp_path):
    saved(patients(0).rename(columns={"label": "outcome"}), tmp_path / "north.csv")
    assert kit_with_ledger("kit").word_spent(ReadOptions(), None) == "has spent epsilon 2"
    moved = Ledger("other", (tmp_path / "north.csv").rename(tmp_path / "b.csv"), tmp_path / "new")
    assert moved.word_spent(ReadOptions(), 6) == "has spent epsilon 2 of its 6"


def test_a_ledger_in_a_kit_can_only_add_to_what_is_spent(kit_with_ledger, tmp_path):
    own = Ledger("north", tmp_path / "north.csv", tmp_path / "first")
    own.release(run := PrivateRun("run", 2.0, 1e-6, "terms"), Cap(), "fit", 1, "a", lambda: b"sent")
    for number, edit in enumerate(["runs SET epsilon = -2", "releases SET share = -9"]):
        with pytest.raises(InputError, match="never writes"):
            kit_with_ledger(f"forged {number}", f"UPDATE {edit}").spent()
    forged = kit_with_ledger("kit", "UPDATE runs SET run = 'run', delta = 1e-6, terms = 'terms'")
    assert forged.spent()[0] == 4
    assert forged.secret() == forged.digest_key(run) == own.secret()
    with pytest.raises(InputError, match="has spent its privacy budget"):
        forged.release(run, Cap(), "fit", 1, "b", lambda: b"more")
    dear = kit_with_ledger("dear", "UPDATE runs SET run = 'x', epsilon = 99, terms = 'terms'")
    with pytest.raises(InputError, match="cost epsilon 103 in all"):
        dear.admit(PrivateRun("x", 99.0, 1e-5, "terms"), Cap(6))


def test_a_restart_gives_no_new_try_at_reading_but_the_operator_can(run, rows, real_sites):
    sites = real_sites([rows("a", 60)])
    sites.start("a", epsilon=9)
    with pytest.raises(InputError, match=r"data\.bounds"):
        run(QUICK | {"data.bounds": {"nothing": [0, 1]}}, engine=sites)
    for pinned in ({}, {"rounds": 1}, {"seed": 0}):
        sites.start("a", epsilon=9, pinned=pinned)
        with pytest.raises(InputError, match=r"only if its operator agrees.*data\.bounds"):
            run(QUICK, engine=sites)
    sites.start("a", epsilon=9, pinned={"data.bounds": {"*": [-5, 5]}})
    run(QUICK, engine=sites)

    changed = QUICK | {"seed": 1, "strategy.timeout": 0.01}
    sites.start("a", epsilon=9, approve=None)
    with pytest.raises(QuorumLostError, match="approv"):
        run(changed, engine=sites)
    waiting = sites.approval_record("a").waiting()
    _, message, _ = sites.exchanged[-1]
    sites.start("a", epsilon=9)  # a study that only waited has lifted nothing
    assert "other-reading" in sites.send_again("a", message).error.reason
    sites.approval_record("a").approve(waiting)
    sites.start("a", epsilon=9, approve=None)
    assert sites.send_again("a", message).has_content()
