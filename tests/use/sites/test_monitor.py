import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import nucfl
from nucfl.calibration.query import Pool
from nucfl.data.dataset import NewDataset
from nucfl.engines.launch import Simulation, launch
from nucfl.evaluation.monitoring import describe_outputs
from nucfl.evaluation.thresholds import fit_thresholds
from nucfl.study.config import load_config
from nucfl.use.monitor.checks import check_rows
from nucfl.use.monitor.history import History, Look, RowKeys
from nucfl.use.predict.model import NewRows

BOTH = {"coverage": 0.9, "max_error": 0.1}


def findings(run):
    return json.loads((run / "monitor" / "monitor.json").read_text())


def alarms(run):
    found = findings(run)
    names = [check["name"] for check in found["promises"] if check["alarm"]]
    return names + ["outputs"] * found["outputs"]["alarm"]


def as_new(rows, groups=None):
    x, y = rows[list("abc")].to_numpy(), np.searchsorted(["cold", "flu", "well"], rows.label)
    return NewRows(NewDataset(x, y, [], "new.csv", groups=groups), 2 * x, np.zeros(len(y), bool))


@pytest.mark.slow
def test_an_alarm_stands_for_its_rows_and_is_remembered_for_others(finished, draw, save, command):
    run, bad = finished(**BOTH), save(draw(2, 400, apart=0.7), "<b>bad.csv")
    assert command("monitor", run, save(draw(1, 400).sort_values("label")))[0] == 0
    for _ in range(2):
        status, said = command("monitor", run, bad)
        assert status == 3 and "no longer meets its guarantees" in said
        assert alarms(run) == ["Accepted, and wrong", "True class not in the set", "outputs"]
    assert "400 of the 400 labelled rows were counted in an earlier look" in said

    status, said = command("monitor", run, save(draw(3, 400)))
    assert status == 0 and "raised an alarm on" in said
    assert [look["rows"] for look in findings(run)["looks"]] == [400, 400, 400]
    assert "&lt;b&gt;bad.csv" in (run / "monitor" / "report.html").read_text()


def test_only_labels_show_a_change_in_outcomes_and_none_are_needed_for_a_new_mix(
    finished, draw, save, command
):
    run, rows = finished(**BOTH), draw(1, 300)
    status, said = command("monitor", run, save(rows.drop(columns="label")))
    assert status == 0 and "guarantees were not tested" in said
    assert command("monitor", run, save(rows.assign(label=rows.label.to_numpy()[::-1])))[0] == 3
    assert "outputs" not in alarms(run)
    assert command("monitor", run, save(draw(2, 300, (0.8, 0.1, 0.1)).assign(label="")))[0] == 3
    assert alarms(run) == ["outputs"]


def test_a_growing_file_adds_only_its_new_labels(finished, draw, save, command):
    run, rows = finished(**BOTH), draw(1, 300)
    command("monitor", run, save(rows[:200].assign(label=rows.label.where(rows.index < 120))))
    command("monitor", run, save(rows.sample(frac=1, random_state=0)))
    assert [look["rows"] for look in findings(run)["looks"]] == [120, 180]


@pytest.mark.slow
def test_a_patient_counts_once(finished, draw, save, command):
    run, rows = finished(group="id", **BOTH), draw(1, 300).assign(id=np.arange(300))
    wrong = rows[(rows.a > 3) & (rows.label == "cold")][:1].assign(label="flu")
    visits = wrong.loc[wrong.index.repeat(200)].assign(b=np.linspace(0, 0.1, 200))
    both = pd.concat([rows, visits])
    assert command("monitor", run, save(both))[0] == 0
    assert findings(run)["labelled"] == findings(run)["outputs"]["rows"] == 300
    status, said = command("monitor", run, save(both.rename(columns={"id": "patient"})))
    assert status == 0 and "share a value of patient count as one" in said
    status, said = command("monitor", run, save(both.rename(columns={"id": "chart_id"})))
    assert status == 2 and "add --set data.group=chart_id" in said
    status, said = command("monitor", run, nameless := save(both.drop(columns="id")))
    assert status == 2 and "has no id (data.group)" in said and "data.group=none" in said
    assert command("monitor", run, nameless, "--set", "data.group=none")[0] == 3


def test_a_growing_file_counts_no_patient_again_once_some_have_come_back(
    finished, draw, save, command
):
    run, rows = finished(**BOTH), draw(1, 300).assign(patient_id=np.arange(300))
    command("monitor", run, save(rows))
    command("monitor", run, save(pd.concat([rows, draw(2, 300).assign(patient_id=np.arange(300))])))
    assert findings(run)["labelled"] == findings(run)["counted_before"] == 300


def test_guarantees_for_a_rare_class_are_tested_on_that_class(finished, draw):
    card = nucfl.load(
        finished(3000, coverage=0.9, per_class=True, positive=1, sensitivity=0.9)
    ).card
    rows = pd.concat([draw(1, 3000, (0.5, 0, 0.5)), draw(2, 60, (0, 1, 0), apart=0.5)])
    checks = check_rows(card, as_new(rows), History()).guarantees
    broken = [check.name for check in checks if check.alarm]
    assert broken == ["True class not in the set, class flu", "Not flagged, though flu"]
    assert checks[-1].rows == 60


def test_small_looks_add_up(finished, draw):
    card, history = nucfl.load(finished(3000, coverage=0.9)).card, History()
    looks = [as_new(draw(seed, 15, apart=1.4)) for seed in range(25)]
    assert sum(check_rows(card, rows, History()).guarantees[0].alarm for rows in looks) <= 3
    assert any(check_rows(card, rows, history).guarantees[0].alarm for rows in looks[:15])


@pytest.mark.slow
def test_false_alarms_stay_under_five_percent_though_small_holdouts_vary(finished, draw):
    card, raised, short = nucfl.load(finished(coverage=0.9)).card, [], []
    rows, rng = as_new(draw(0, 30_000)), np.random.default_rng(0)
    for _ in range(150):
        held, new = (rows.take(rng.choice(30_000, count, False)) for count in (39, 600))
        pool = Pool.of(held.logits, held.data.y, print)
        fitted = fit_thresholds(pool, card.calibrator, card, []).thresholds()
        own = card.model_copy(update=fitted | describe_outputs(pool, card.calibrator))
        found = check_rows(own, new, History())
        raised.append(found.alarm)
        short.append(found.guarantees[0].misses > 0.14 * 600)
    assert np.mean(short) > 0.1  # which a test against the guaranteed 10% would call broken
    assert np.mean(raised) < 0.05


def test_equal_rows_are_new_cases_where_rows_often_repeat():
    def keys(seed):
        return RowKeys.of(bytes([row]) for row in np.random.default_rng(seed).integers(0, 40, 200))

    history, first = History(), keys(0)
    look = Look(time="", file="", rows=200, repeats=first.repeated.sum(), counts={})
    history.add(look, first.keys)
    assert history.find_new(keys(1)).all()
    assert not history.find_new(first).any()


def test_arrays_and_image_folders_bring_their_labels(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    y = np.arange(120) % 2
    x = (rng.integers(0, 100, (120, 4, 4)) + 100 * y[:, None, None]).astype(np.uint8)
    np.savez("train.npz", x=x, y=y, classes=["dark", "light"])
    settings = {"data.source": "train.npz", "data.clients": 1, "data.holdout": 0.4, "rounds": 2}
    config = load_config({**settings, "model.name": "linear", "decision.coverage": 0.8})
    launch(config, Simulation("inline"), tmp_path / "run", with_report=False)
    monkeypatch.setattr("nucfl.data.storage.RESIDENT_BYTES", 0)  # as a large folder is read
    np.savez("swapped.npz", x=x, y=1 - y)
    for number, (pixels, label) in enumerate(zip(x[:40], y, strict=False)):
        (folder := tmp_path / "images" / ["light", "dark"][label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(folder / f"{number}.png")
    for data, labelled in (("swapped.npz", 120), ("images", 40), ("images/dark", 0)):
        command("monitor", "run", data)
        assert findings(tmp_path / "run")["labelled"] == labelled
        assert ("not in the set, class dark" in str(alarms(tmp_path / "run"))) == bool(labelled)


@pytest.mark.parametrize("damage", [b"", b"not a history"])
def test_a_damaged_history_is_not_silently_restarted(finished, draw, save, command, damage):
    run, data = finished(**BOTH), save(draw(1, 50))
    command("monitor", run, data)
    next((run / "monitor").glob("history-*")).write_bytes(damage)
    status, said = command("monitor", run, data)
    assert status == 2 and "damaged" in said


def test_with_nothing_to_test_it_does_not_say_that_all_is_well(finished, draw, save, command):
    unlabelled = save(draw(1, 10).drop(columns="label"))
    status, said = command("monitor", finished(with_outputs=False), unlabelled)
    assert status == 2 and "nothing to test" in said


def test_a_models_own_predictions_are_not_taken_for_labels(finished, draw, save, command):
    joined = save(draw(1, 50).assign(confidence=0.8, p_cold=0.8, p_flu=0.1, p_well=0.1))
    status, said = command("monitor", finished(**BOTH), joined)
    assert status == 2 and "own predictions" in said
