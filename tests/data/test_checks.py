"""The list of checks, the endings of their findings, and one reader for old and new rows."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nucfl.config.data import Data, ReadOptions
from nucfl.config.values import read_toml
from nucfl.data import read, reading
from nucfl.data.findings import Mend, Note, Remedy, Stop
from nucfl.data.schema.merging import merge_schemas
from nucfl.errors import Fault, InputError

ROWS = np.arange(40)
FRAME = pd.DataFrame(
    {"age": 30 + ROWS * 1.5, "sex": np.where(ROWS % 3, "f", "m"), "label": ROWS % 2}
)


@pytest.fixture
def save(tmp_path):
    def save(frame):
        frame.to_csv(tmp_path / "site.csv", index=False)
        return tmp_path / "site.csv"

    return save


def add_check(monkeypatch, ending):
    def check_ages(source):
        if source.dataset.x[:, 0].max() > 80:
            yield ending(
                "Some are old.", "bad-values", "data.ignore", (1,), [Remedy("ignore", ["age"])]
            )

    monkeypatch.setattr("nucfl.data.reading.CHECKS", [check_ages, *reading.CHECKS])


@pytest.mark.parametrize("ending", [Note, Mend])
def test_a_listed_check_that_notes_or_mends_lets_the_rows_through(monkeypatch, save, ending):
    add_check(monkeypatch, ending)
    rows = read(save(FRAME), ReadOptions())
    assert [(type(found), str(found)) for found in rows.findings] == [(ending, "Some are old.")]
    assert len(rows) == len(FRAME)


def test_the_same_check_as_a_stop_names_the_file_and_its_remedy(monkeypatch, save):
    add_check(monkeypatch, Stop)
    with pytest.raises(InputError, match=r"site\.csv: Some are old\.") as error:
        read(save(FRAME), ReadOptions())
    assert tomllib.loads(str(error.value).partition("\n\n")[2]) == {"data": {"ignore": ["age"]}}
    assert error.value.public == Fault("bad-values", "data.ignore", (1,))


def test_the_reader_s_stops_and_the_checks_stops_are_listed_together_by_column(save):
    frame = FRAME.assign(patient_id=ROWS + 100, seen="2024-03-01")
    with pytest.raises(InputError, match=r"(?s)3 problems.*no column who.*patient_id.*a date") as e:
        read(save(frame), ReadOptions(group="who"))
    assert e.value.public.columns == (4, 5)
    assert str(e.value).count("site.csv") == 1


def test_a_test_set_is_neither_screened_nor_limited_and_needs_no_groups(save):
    path = save(FRAME.assign(patient_id=ROWS + 100))
    assert len(read(path, ReadOptions(group="who", limit=5), test=True)) == len(FRAME)


def test_clipping_to_declared_bounds_is_a_mend(save):
    [finding] = read(save(FRAME), ReadOptions(bounds={"age": [0, 85]})).findings
    assert isinstance(finding, Mend) and "under 10 in age" in str(finding)


def test_a_schema_reads_new_rows_as_training_read_them(save):
    options = ReadOptions(group="who", ignore=["remark"])
    frame = FRAME.assign(who=ROWS // 2, remark="none")
    trained = read(save(frame), options)
    schema = merge_schemas({"site": trained.describe()})
    later = frame.assign(label=frame.label.where(ROWS > 0))[frame.columns[::-1]]
    new = read(save(later), options, schema)
    assert_array_equal(new.x, trained.x)
    assert_array_equal(new.groups, trained.groups)
    assert new.y.tolist() == [-1, *trained.y[1:]]
    assert [cells.name for cells in new.unused] == ["remark", "who", "label"]
    assert new.take([5, 2]).unused[1].index.tolist() == [2, 1]


def test_new_arrays_take_the_labels_of_the_split_that_their_inputs_are_in(tmp_path):
    x, y = np.arange(12.0).reshape(6, 2), np.arange(6) % 2
    np.savez(tmp_path / "a.npz", x=x, y=y, x_test=x + 50, y_test=1 - y)
    schema = merge_schemas({"site": read(tmp_path / "a.npz", ReadOptions()).describe()})
    new = read(tmp_path / "a.npz", ReadOptions(), schema)
    assert_array_equal(new.x, x)
    assert_array_equal(new.y, y)


def test_subgroups_are_read_but_are_no_key_of_data_and_are_not_stored(save):
    options = Data().read_options(["sex"])
    assert read(save(FRAME), options).side_columns["sex"].tolist() == FRAME.sex.tolist()
    assert options.model_dump() == ReadOptions().model_dump()
    assert "subgroups" not in {*options.model_dump(), *Data.model_fields}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_and_powershell_save_it(tmp_path, encoding):
    (tmp_path / "run.toml").write_text('label = "Größe ±"\n', encoding)
    assert read_toml(tmp_path / "run.toml") == {"label": "Größe ±"}


def test_a_config_in_a_code_page_is_refused_by_its_cause(tmp_path):
    (tmp_path / "run.toml").write_text('label = "Größe"\n', "cp1252")
    with pytest.raises(InputError, match="not UTF-8 text"):
        read_toml(tmp_path / "run.toml")
