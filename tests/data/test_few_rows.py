import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nucfl.config.data import ReadOptions
from nucfl.data import read
from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.new_rows import read_few_rows
from nucfl.errors import InputError

COLUMNS = [
    Column(name="age", kind="number"),
    Column.of("pain", ["1", "2.5", "4"]),
    Column.of("smoker", ["no", "unknown", "yes"]),
]
SCHEMA = Schema(
    kind="table", shape=(3,), classes=["a", "b"], columns=COLUMNS, rows=9, moments=[Moments()] * 3
)
CLEAN = [[61, 0.1, -9, None], [1, 2.5, 4.0, float("nan")], ["yes", " No ", "Unknown", None]]
ODD = ["", "n/a", "1,5", "04", "maybe", True, 1e39, float("inf"), 3, pd.NA, pd.Timestamp(0)]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*(st.sampled_from(4 * own + ODD) for own in CLEAN)), min_size=1, max_size=2),
    st.sampled_from([[], ["-9"], ["not taken"]]),
)
def test_a_short_frame_gives_the_values_or_the_error_of_the_table_reader(rows, missing):
    frame = pd.DataFrame(rows, columns=["Age", "pain", "smoker"])

    def outcome(keep):
        try:
            return read(frame, ReadOptions(missing=missing), SCHEMA, keep=keep).x
        except InputError as error:
            return str(error)

    assert_array_equal(outcome("inputs"), outcome("columns"), strict=True)


@pytest.mark.parametrize("row", list(zip(*CLEAN, strict=True)))
def test_clean_rows_take_the_fast_path(row):
    frame = pd.DataFrame([row], columns=["Age", "pain", "smoker"])
    expected = read(frame, ReadOptions(), SCHEMA, keep="columns").x
    assert_array_equal(read_few_rows(frame, ReadOptions(), SCHEMA), expected, strict=True)


@pytest.mark.parametrize(
    "names, expected",
    [
        (["smoker", "pain", "age", "note"], [[61, 2.5, 2]]),
        (["smoker", "pain", "age", "AGE"], None),
        (["smoker", "pain", "years", "note"], None),
    ],
)
def test_the_fast_path_takes_a_clean_row_whose_columns_are_each_there_once(names, expected):
    found = read_few_rows(
        pd.DataFrame([["yes", 2.5, 61, "x"]], columns=names), ReadOptions(), SCHEMA
    )
    assert (found if found is None else found.tolist()) == expected
