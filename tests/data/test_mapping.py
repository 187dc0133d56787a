"""data.map and data.site_map turn a file's table into the study's."""

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import Data, ReadOptions
from nucfl.config.settings import validate
from nucfl.config.values import parse_assignments
from nucfl.data import read, read_site
from nucfl.data.memory import InMemory
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError


def options(**keys):
    return validate(ReadOptions, keys, "data")


def write(path, text):
    path.write_text(text)
    return path


def column(rows, name):
    place = [c.name for c in rows.columns].index(name)
    own, values = rows.columns[place], np.asarray(rows.x)[:, place]
    if not own.categories:
        return [None if np.isnan(v) else round(float(v), 3) for v in values]
    names = dict(zip(own.codes.tolist(), own.categories, strict=True))
    return [names.get(v) for v in values.tolist()]


def labels(rows):
    return [rows.classes[k] for k in rows.y]


def test_names_values_units_and_codes_become_the_studys(tmp_path):
    path = write(
        tmp_path / "a.csv",
        "Export of May\nGLU;Temp;Gender;Died\n5,5;98,6;M;0\n999;212;f;1\n-9;;X;1,0\n4;32;m;\n",
    )
    mapping = {
        "glucose": {"from": "glu", "factor": 18, "missing": [999]},
        "temp": {"factor": 5 / 9, "offset": -160 / 9},
        "sex": {"from": "Gender", "values": {"M": "male", "F": "female"}},
        "label": {"from": "Died", "values": {0: "no", 1: "yes", "": "no"}},
    }
    rows = read(path, options(map=mapping, missing=[-9]))
    assert column(rows, "glucose") == [99, None, None, 72]
    assert column(rows, "temp") == [37, 100, None, 0]
    assert column(rows, "sex") == ["male", "female", "x", "male"]
    assert labels(rows) == ["no", "yes", "yes", "no"]
    assert len(rows.columns) == 3


def test_values_and_names_can_be_swapped():
    frame = pd.DataFrame({"a": [1, 2, 1], "b": [7.5, 8.5, 9.5], "label": [0, 1, 1]})
    mapping = {"a": {"from": "b"}, "b": {"from": "a", "values": {1: 2, 2: 1}}}
    rows = read(InMemory(frame), options(map=mapping))
    assert (column(rows, "a"), column(rows, "b")) == ([7.5, 8.5, 9.5], [2, 1, 2])


def test_intervals_cut_a_measurement_in_the_studys_unit(tmp_path):
    path = write(tmp_path / "a.csv", "x,daily\n1,4.3\n2,4.31\n5,<1\n3,12\n")
    cut = {"(-inf, 30.1]": "low", "(30.1, inf)": "high"}
    rows = read(path, options(map={"label": {"from": "daily", "factor": 7, "values": cut}}))
    assert labels(rows) == ["low", "high", "low", "high"]
    assert [c.name for c in rows.columns] == ["x"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"values": {"[0, 30]": "a", "[30, 40]": "b"}}, "overlap"),
        ({"values": {"(3, 3]": "a"}}, "holds no number"),
        ({"factor": 0}, "would erase"),
        ({"factr": 2}, "Did you mean data.map.x.factor"),
    ],
)
def test_a_mapping_that_cannot_be_meant_is_refused(entry, words):
    with pytest.raises(InputError, match=words):
        options(map={"x": entry})


def test_set_reaches_inside_an_entry():
    flags = ["map.num.co.factor=2", "map.sex.values.M=male", "site_map.north.temp.from=T"]
    assert parse_assignments(f"data.{flag}" for flag in flags)["data"] == {
        "map": {"num.co": {"factor": 2}, "sex": {"values": {"M": "male"}}},
        "site_map": {"north": {"temp": {"from": "T"}}},
    }


def test_inputs_are_the_only_columns_read(tmp_path):
    path = write(tmp_path / "a.csv", "b,seen,,a,label\n1,2020-01-01,x,5,0\n2,2020-01-02,y,7,1\n")
    assert [c.name for c in read(path, options(inputs=["a", "B"])).columns] == ["a", "b"]
    with pytest.raises(InputError, match=r"both data\.label and data\.inputs"):
        read(path, options(inputs=["a", "label"]))


def test_a_sites_entry_covers_its_rows_of_a_shared_file(tmp_path):
    path = write(
        tmp_path / "all.csv",
        "site,glucose,mmol,label\n1.0,90,,0\n2,,5,1\n1,999,,1\n2,,999,0\n2,,6,0\n",
    )
    own = {"2": {"glucose": {"from": "mmol", "factor": 18}}}
    data = Data(
        source=str(path), site_column="site", map={"glucose": {"missing": [999]}}, site_map=own
    )
    sites = read_simulated_data(data, seed=0).sites
    assert column(sites["1"], "glucose") == [90, None]
    assert column(sites["2"], "glucose") == [90, None, 108]
    assert len(sites["2"].columns) == 1


def test_a_real_site_takes_no_mapping_but_its_own(tmp_path):
    path = write(tmp_path / "a.csv", "x,label\n1,0\n5,1\n")
    sent = options(map={"x": {"missing": [5]}})
    assert column(read_site(path, sent), "x") == [1, 5]
    assert column(read_site(path, sent, own=options(map={"x": {"factor": 2}})), "x") == [2, 10]
