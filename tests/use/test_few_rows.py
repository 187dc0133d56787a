import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nucfl.config.data import ReadOptions
from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.formats import from_frame
from nucfl.data.tables.unlabelled import read_rows
from nucfl.use.predict.few_rows import read_few_rows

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


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*(st.sampled_from(4 * own + ODD) for own in CLEAN)), min_size=1, max_size=2),
    st.sampled_from([[], ["-9"], ["not taken"]]),
)
def test_whatever_the_short_cut_reads_the_table_reader_reads_alike(rows, missing):
    frame, options = (
        pd.DataFrame(rows, columns=["Age", "pain", "smoker"]),
        ReadOptions(missing=missing),
    )
    if (quick := read_few_rows(frame, SCHEMA, options)) is not None:
        assert_array_equal(quick, read_rows(from_frame(frame, "rows"), SCHEMA, options)[0])


@pytest.mark.parametrize(
    "names, expected",
    [
        (["smoker", "pain", "age", "note"], [[61, 2.5, 2]]),
        (["smoker", "pain", "age", "AGE"], None),
        (["smoker", "pain", "years", "note"], None),
    ],
)
def test_the_short_cut_takes_a_clean_row_whose_columns_are_each_there_once(names, expected):
    found = read_few_rows(
        pd.DataFrame([["yes", 2.5, 61, "x"]], columns=names), SCHEMA, ReadOptions()
    )
    assert (found if found is None else found.tolist()) == expected
