"""Inputs that give the outcome away stop, and inputs that are only good do not."""

import numpy as np
import pytest
from findings_rig import pasted, read_frame, refusal, table
from sklearn import datasets

from nucfl.config.data import ReadOptions
from nucfl.data import read
from nucfl.data.memory import InMemory
from nucfl.errors import InputError

LEAKS = {
    "copy": lambda y, rng: y,
    "words": lambda y, rng: np.where(y, "treated", "untreated"),
    "categories": lambda y, rng: np.array(list("adbecf"))[2 * rng.integers(3, size=len(y)) + y],
    "codes": lambda y, rng: 2 * rng.integers(3, size=len(y)) + y,
    "with errors": lambda y, rng: y ^ (rng.random(len(y)) < 0.04),
    "with gaps": lambda y, rng: np.where(rng.random(len(y)) < 0.5, y, np.nan),
    "with jitter": lambda y, rng: y + rng.normal(0, 0.15, len(y)),
    "a dose": lambda y, rng: y * rng.lognormal(3, 1, len(y)),
    "filled for cases": lambda y, rng: np.where(y, rng.normal(size=len(y)), np.nan),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_gives_the_outcome_away_stops_unless_it_is_confirmed(kind):
    frame = table(600).sort_values("label")
    frame["later"] = LEAKS[kind](frame.label.to_numpy(), np.random.default_rng(0))
    error = refusal(frame)
    assert "later, that gives the outcome away" in str(error)
    assert read_frame(frame, **pasted(error)).x.shape == (600, 3)
    assert read_frame(frame, confirm=["later"]).x.shape == (600, 4)


@pytest.mark.parametrize("cases", [5, 25])
def test_an_exact_copy_is_known_from_fifty_rows(cases):
    frame = table(50).assign(label=np.arange(50) < cases)
    assert pasted(refusal(frame.assign(treated=frame.label * 1))) == {"ignore": ["treated"]}


@pytest.mark.parametrize(("rows", "cases"), [(45, 22), (45, 6), (24, 12)])
def test_an_exact_copy_is_known_at_a_small_site(rows, cases):
    frame = table(rows).assign(label=np.arange(rows) < cases)
    assert pasted(refusal(frame.assign(treated=frame.label * 1))) == {"ignore": ["treated"]}


@pytest.mark.parametrize(("rows", "cases"), [(600, 45), (600, 8), (150, 75), (60, 20)])
def test_a_time_that_decides_the_outcome_stops_in_few_rows_and_with_few_cases(rows, cases):
    rng, died = np.random.default_rng(0), np.arange(rows) < cases
    days = np.where(died, rng.integers(1, 30, rows), rng.integers(31, 900, rows))
    assert pasted(refusal(table(rows).assign(label=died, days=days))) == {"ignore": ["days"]}


@pytest.mark.parametrize("classes", [3, 30])
def test_a_copy_of_one_of_many_classes_stops_in_tables_and_arrays(classes):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=1500)
    copy = np.where(rng.random(1500) < 0.03, 0, rng.permutation(classes)[y])
    assert pasted(refusal(table(1500).assign(label=y, stage=copy))) == {"ignore": ["stage"]}
    with pytest.raises(InputError, match="number 2, that gives the outcome away"):
        read(InMemory((np.c_[rng.normal(size=(1500, 2)), copy], y)), ReadOptions())


def test_a_grade_with_jitter_gives_its_many_classes_away():
    rng = np.random.default_rng(0)
    frame = table(3000).assign(label=rng.integers(12, size=3000))
    frame["score"] = frame.label + rng.normal(0, 0.1, 3000)
    assert pasted(refusal(frame)) == {"ignore": ["score"]}


def test_a_later_event_and_a_follow_up_time_that_rule_the_outcome_out_stop():
    frame, rng = table(5000), np.random.default_rng(1)
    frame["died_ever"] = frame.label | (rng.random(5000) < 0.55)
    frame["followed"] = np.where(
        frame.label, rng.integers(60, size=5000), rng.gamma(0.4, 900, 5000)
    )
    error = refusal(frame)
    assert pasted(error) == {"ignore": ["died_ever", "followed"]}
    assert f"{(frame.died_ever == 0).sum():,} rows, with no exceptions" in str(error)


def test_a_leak_at_one_site_names_it():
    frame = table(900).assign(site=np.repeat(["east", "north", "west"], 300))
    frame["treated"] = np.where(frame.site == "north", frame.label, np.arange(900) % 2)
    assert "gives the outcome away at north" in str(refusal(frame, site_column="site"))


def test_listed_inputs_are_not_also_to_be_ignored():
    error = refusal(table(200).eval("treated = label"), inputs=["age", "treated"])
    assert "take it out of data.inputs" in str(error) and "ignore" not in str(error)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_easy_tasks_pass_whole_and_with_only_two_of_their_classes(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    for rows in (y >= 0, y < 2):
        assert len(read(InMemory((x[rows], y[rows])), ReadOptions())) == rows.sum()


@pytest.mark.parametrize("rows", [60, 5000])
def test_strong_inputs_and_many_rare_categories_pass(rows):
    frame, rng = table(rows), np.random.default_rng(2)
    frame["rapid_test"] = frame.label ^ (rng.random(rows) < 0.12)
    frame["marker"] = 2 * frame.label + rng.normal(size=rows)
    frame["ward"] = rng.integers(rows // 8, size=rows)
    assert len(read_frame(frame, categorical=["ward"])) == rows


def test_sites_of_one_class_each_are_not_taken_to_leak():
    frame = table(600).sort_values("label")
    frame["site"] = frame.label.map({0: "clinic", 1: "hospital"})
    assert not read_frame(frame, site_column="site").findings
    assert not read_frame(frame[frame.label == 1].drop(columns="site")).findings


@pytest.mark.slow
def test_chance_finds_nothing_among_thousands_of_columns_and_a_copy_is_still_seen():
    x, y = np.random.default_rng(0).poisson(0.7, (60, 5000)), np.arange(60) % 2
    assert not read(InMemory((x, y)), ReadOptions()).findings
    x[:, 4321] = y
    with pytest.raises(InputError, match="number 4321,"):
        read(InMemory((x, y)), ReadOptions())
