import json

import numpy as np
import pandas as pd
import pytest

import nucfl
from nucfl.calibration.query import StoredPredictions
from nucfl.tasks.classification.own_model import fit_to_unseen_rows

SKEWED = (0.8, 0.15, 0.05)


def predictions(rows, groups=None):
    labels = np.searchsorted(["cold", "flu", "well"], rows.label)
    return StoredPredictions(2 * rows[list("abc")].to_numpy(), labels, groups)


def covered(card, rows):
    new = predictions(rows)
    return card.members(card.calibrator(new.logits))[np.arange(len(rows)), new.labels].mean()


def test_labels_restore_coverage_and_the_folder_opens_like_a_run(
    finished, draw, save, command, tmp_path
):
    run, out = finished(coverage=0.9), tmp_path / "own"
    rows = draw(1, 600, SKEWED, apart=1).sort_values("label").assign(note="seen by Dr <b>X</b>")
    status, said = command("adapt", run, save(rows, "<i>east.csv"), "--out", out)
    assert status == 0 and "better here than the federation's" in said
    assert "With 300 conformal rows, nine holdouts in ten give between 87% and 93%." in said
    page = (out / "report.html").read_text()
    assert "&lt;i&gt;east" in page and "<i>" not in page

    later = draw(2, 3000, SKEWED, apart=1)
    assert covered(nucfl.load(run).card, later) < 0.7
    assert command("predict", out, save(later), "--out", tmp_path / "p.csv")[0] == 0
    table = pd.read_csv(tmp_path / "p.csv", keep_default_na=False)
    assert 0.86 < np.mean([a in b for a, b in zip(later.label, table.set, strict=True)]) < 0.94
    assert nucfl.load(out).card.correction.scale == pytest.approx(0.5, abs=0.12)


@pytest.mark.slow
def test_small_sites_sets_hold_their_coverage_on_average(finished, draw):
    card, later = nucfl.load(finished(coverage=0.8)).card, draw(0, 2000, SKEWED, apart=1)
    cards = [
        fit_to_unseen_rows("s", card, predictions(draw(seed, 28, SKEWED, apart=1)), False)[0]
        for seed in range(1, 31)
    ]
    # The 12th largest of 14 scores covers 12/15 on average, with a deviation of 0.1.
    assert np.mean([covered(own, later) for own in cards]) == pytest.approx(0.8, abs=0.05)


def test_a_group_stays_on_one_side_and_gives_one_conformal_row(finished, draw):
    card = nucfl.load(finished(coverage=0.9)).card.model_copy(update={"grouped": True})
    rows = predictions(draw(1, 160), np.arange(160) // 10)
    own, summary = fit_to_unseen_rows("s", card, rows, False)
    assert (summary.rows["calibration"], own.rows, own.has_sets) == (80, 8, False)
    assert "takes 9 conformal groups, and there are 8. Give more labelled rows." in summary.notes[0]


def test_without_labels_the_mix_is_fitted_once_and_nothing_is_guaranteed(
    finished, draw, save, command, tmp_path
):
    run, rows = finished(holdout=3000, coverage=0.9, max_error=0.1), draw(1, 2000, SKEWED)
    data, first, second = save(rows.drop(columns="label")), tmp_path / "first", tmp_path / "second"
    status, said = command("adapt", run, data, "--out", first)
    assert status == 0 and "gives no guarantee" in said
    own, plain = nucfl.load(first), nucfl.load(run).predict_proba(rows)
    assert not own.card.wanted and not own.card.has_sets and own.card.accept_threshold is None
    bayes = plain * SKEWED / (plain @ SKEWED)[:, None]
    assert np.abs(own.predict_proba(rows) - bayes).mean() < 0.01

    assert command("adapt", first, data, "--out", second)[0] == 0
    assert nucfl.load(second).card.correction == own.card.correction


def test_an_earlier_model_is_kept_and_guarantees_can_be_asked_for(
    finished, draw, save, command, tmp_path
):
    run, out = finished(), tmp_path / "own"
    rows = draw(1, 300).rename(columns={"label": "outcome"})
    command("adapt", run, save(rows), "--out", out)  # the label goes unnoticed, and it says so
    before = (out / "model.safetensors").read_bytes()
    assert nucfl.load(out).card.correction is None
    keys = ["data.label=outcome", "evaluation.positive=flu", "decision.sensitivity=0.8"]
    status, said = command("adapt", out, save(rows), "--out", out, *(f"--set={k}" for k in keys))
    assert status == 0 and "at least 80% of the cases" in said
    assert (out / "earlier-1" / "model.safetensors").read_bytes() == before
    assert json.loads((out / "site.json").read_text())["own"]["clinical"]["positive"] == "flu"


@pytest.mark.parametrize(
    "change, more, cause",
    [
        (lambda rows: rows[:5], [], "at least 10 labelled rows"),
        (lambda rows: rows[:50].drop(columns="label"), [], "at least 100 rows without labels"),
        (lambda rows: rows.assign(label="mumps"), [], "labels mumps"),
        (lambda rows: rows.assign(a=rows.a + 500), [], "a looks like another unit"),
        (lambda rows: rows.drop(columns="b"), [], "lacks columns"),
        (lambda rows: rows.assign(label=""), ["--set=decision.coverage=0.9"], "takes labels"),
        (lambda rows: rows, ["--set=decision.coverage=9"], "decision.coverage"),
        (lambda rows: rows, ["--set=rounds=2"], "only says how to read"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(
    finished, draw, save, command, tmp_path, change, more, cause
):
    data = save(change(draw(1, 200)))
    status, said = command("adapt", finished(), data, "--out", tmp_path / "own", *more)
    assert status == 2 and cause in said
    assert not (tmp_path / "own").exists()


def test_it_neither_overwrites_a_run_nor_guesses_a_missing_class_mix(finished, draw, save, command):
    run, data = finished(with_outputs=False), save(draw(1, 200).drop(columns="label"))
    assert "is not a site's folder" in command("adapt", run, data, "--out", run)[1]
    assert "lacks the federation's class mix" in command("adapt", run, data, "--out", run / "a")[1]


def test_a_site_is_told_when_its_own_model_never_predicts_a_class(
    finished, draw, save, command, tmp_path
):
    rows = draw(1, 400, (0.9, 0.08, 0.02), apart=0)
    status, said = command("adapt", finished(), save(rows), "--out", tmp_path / "own")
    assert status == 0 and "Warning: The model never predicts" in said


def test_a_guarantee_needs_to_know_whose_the_rows_are(finished, draw, save, command, tmp_path):
    arguments = "adapt", finished(group="id", coverage=0.9), save(draw(1, 200)), "--out"
    status, said = command(*arguments, tmp_path / "own")
    assert status == 2 and "--set data.group=none" in said and not (tmp_path / "own").exists()
    assert command(*arguments, tmp_path / "own", "--set", "data.group=none")[0] == 0
