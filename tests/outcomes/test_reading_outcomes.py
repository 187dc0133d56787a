"""How a time or findings are read, and what is refused at the start."""

import numpy as np
import pytest
from follow_up import examined, followed, save

from nucfl.data.reading import read
from nucfl.errors import InputError
from nucfl.study.config import load_config

TIME, FINDINGS = (
    {"data.label": "died", "data.time": "days"},
    {"data.label": ["oedema", "effusion", "nodule"]},
)
LISTS = {"data.label": "found", "data.label_separator": "|"}
TIMES, FOUND = followed(120, 0), examined(120, 0)


@pytest.fixture
def outcomes(tmp_path):
    def go(table, study):
        save(tmp_path, rows=table)
        return read(tmp_path / "rows.csv", load_config(study).read_options())

    return go


def with_cell(table, column, value):
    return table.assign(**{column: table[column].astype(object).mask(table.index == 3, value)})


@pytest.mark.parametrize(
    "words, event",
    [(["no", "Yes"], None), (["Alive", "Dead"], None), ([False, True], None), ([1, 2], "2")],
)
def test_an_event_is_read_however_it_is_written(outcomes, words, event):
    study = TIME | ({"evaluation.positive": event} if event else {})
    rows = outcomes(TIMES.assign(died=np.array(words)[TIMES.died]), study)
    assert np.array_equal(rows.outcomes, TIMES[["days", "died"]])
    assert [column.name for column in rows.columns] == ["age", "marker", "treated"]


def test_a_competing_event_counts_as_censoring_once_the_event_is_named(outcomes):
    table = TIMES.assign(died=TIMES.died * (1 + TIMES.index % 2))
    with pytest.raises(InputError, match=r"'2' is neither.*evaluation\.positive.*censoring"):
        outcomes(table, TIME)
    rows = outcomes(table, TIME | {"evaluation.positive": "1"})
    assert np.array_equal(rows.y, table.died == 1)


@pytest.mark.parametrize(
    "table, study, words",
    [
        (with_cell(TIMES, "days", -2), TIME, "row 5, column days: '-2' is a negative time"),
        (with_cell(TIMES, "days", None), TIME, "row 5, column days: the empty cell is no time"),
        (with_cell(TIMES, "days", "2020-01-31"), TIME, "row 5, column days: .* not a number"),
        (with_cell(TIMES, "died", None), TIME, "does not say whether the event happened"),
        (TIMES.drop(columns="days"), TIME, r"days.*data\.time|data\.time.*days"),
        (TIMES, TIME | {"data.inputs": ["age", "days"]}, r"both data\.time and data\.inputs"),
        (with_cell(FOUND, "nodule", -1), FINDINGS, "row 5, column nodule: '-1' is neither"),
        (FOUND.drop(columns="nodule"), FINDINGS, "nodule"),
        (FOUND.assign(size=FOUND.nodule * 3), FINDINGS, "size, that gives nodule away"),
        (FOUND[["a", "b"]].assign(found=["x|y", "x", None] * 40), LISTS, "nobody looked"),
        (
            FOUND[["a", "b"]].assign(found=["x|y", "x", "y"] * 40),
            {"data.label": "found"},
            "separator",
        ),
        (TIMES, {"data.label": "age"}, "A continuous outcome is not supported"),
    ],
)
def test_a_bad_outcome_names_its_cause(outcomes, table, study, words):
    with pytest.raises(InputError, match=words):
        outcomes(table, study)


def test_unknown_findings_stay_unknown(outcomes):
    table = with_cell(FOUND, "nodule", -1).drop(columns="oedema")
    settled = {"data.label_map": {"-1": "unknown"}, "data.map": {"oedema": {"from": ""}}}
    expected = with_cell(FOUND, "nodule", np.nan).assign(oedema=np.nan)[FINDINGS["data.label"]]
    rows = outcomes(table, FINDINGS | settled)
    assert np.array_equal(rows.outcomes, expected.astype(float), equal_nan=True)
    assert [column.name for column in rows.columns] == ["a", "b"]


def test_lists_are_read_as_people_write_them(outcomes):
    cells = ["Mass | edema", "['mass'|'Edema']", "EDEMA|", "No Finding", "unknown", None] * 20
    rows = outcomes(FOUND[["a", "b"]].assign(found=cells), LISTS | {"data.label_map": {"": "none"}})
    assert [name.lower() for name in rows.outcome.findings] == ["edema", "mass"]
    expected = [[1, 1], [1, 1], [1, 0], [0, 0], [np.nan] * 2, [0, 0]]
    assert np.array_equal(rows.outcomes[:6], expected, equal_nan=True)


@pytest.mark.parametrize("study", [TIME, FINDINGS, LISTS])
@pytest.mark.parametrize(
    "key, value",
    [
        ("decision.coverage", 0.9),
        ("decision.max_error", 0.1),
        ("privacy.epsilon", 2),
        ("evaluation.folds", 5),
        ("calibration.loss", "focal"),
        ("calibration.loss", "global-dca"),
        ("posthoc.source", "donated"),
        ("strategy.name", "ccvr"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(study, key, value):
    with pytest.raises(
        InputError, match=rf"({key}|{value}).* cannot go with (a time|several).*: \w"
    ):
        load_config(study | {key: value})


def test_arrays_hold_no_such_outcome(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.ones((9, 2)), y=np.arange(9) % 2)
    with pytest.raises(InputError, match="is no table or manifest"):
        read(tmp_path / "rows.npz", load_config(TIME).read_options())


def test_plus_and_minus_are_read_and_a_lone_tick_is_not_taken_for_unknown(outcomes):
    clean = outcomes(FOUND, FINDINGS).outcomes
    signs = FOUND.assign(oedema=FOUND.oedema.map({0: "-", 1: "+"}))
    assert np.array_equal(outcomes(signs, FINDINGS).outcomes, clean, equal_nan=True)
    for marks, meaning in [({0: "-", 1: "1"}, {"-": "0"}), ({0: "0", 1: "x"}, {"x": "1"})]:
        ticked = FOUND.assign(oedema=FOUND.oedema.map(marks))
        with pytest.raises(InputError, match="neither a yes nor a no"):
            outcomes(ticked, FINDINGS)
        settled = outcomes(ticked, FINDINGS | {"data.label_map": meaning})
        assert np.array_equal(settled.outcomes, clean, equal_nan=True)


def test_an_event_under_another_name_is_not_taken_for_censoring(outcomes):
    table = TIMES.assign(died=np.array(["well", "recurrence"])[TIMES.died])
    study = TIME | {"evaluation.positive": "relapse"}
    with pytest.raises(InputError, match="but never relapse"):
        outcomes(table, study)
    mapped = outcomes(table, study | {"data.label_map": {"recurrence": "relapse"}})
    assert np.array_equal(mapped.y, TIMES.died)
    assert not outcomes(table, study | {"data.confirm": ["died"]}).y.any()
    assert not outcomes(TIMES.assign(died="well"), study).y.any()  # a site may have had no event


def test_a_labelled_code_among_the_times_is_not_read_as_days(tmp_path):
    table = TIMES.assign(days=TIMES.days.round().mask(TIMES.index < 9, 9999).astype(int))
    labels = {"days": {9999: "lost to follow-up"}}
    table.to_stata(tmp_path / "rows.dta", write_index=False, value_labels=labels)
    with pytest.raises(InputError, match="9999 has the label 'lost to follow-up'"):
        read(tmp_path / "rows.dta", load_config(TIME).read_options())
