"""A stop's lines can be pasted whole, and the next run reads what was meant."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import Data, ReadOptions
from nucfl.config.settings import validate
from nucfl.config.values import merge_config, parse_assignments
from nucfl.data import read, read_site
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError
from nucfl.use.predict.model import FILE_KEYS, change_options

MMOL = {"glucose": {"from": "GLU", "factor": 18}}


def patients(seed, rows=120):
    rng = np.random.default_rng(seed)
    age, glucose = rng.normal(60, 12, rows).round(), rng.normal(6, 1, rows).round(1)
    return pd.DataFrame({"age": age, "glucose": glucose, "label": rng.integers(0, 2, rows)})


@pytest.fixture
def study(tmp_path):
    def save(*frames, **keys):
        paths = [str(tmp_path / f"s{place}.csv") for place in range(len(frames))]
        for path, frame in zip(paths, frames, strict=True):
            frame.to_csv(path, index=False)
        return keys | ({"sites": paths} if len(paths) > 1 else {"source": paths[0], "clients": 1})

    return save


def load(keys):
    return read_simulated_data(validate(Data, keys, "data"), 0)


def advice(keys):
    with pytest.raises(InputError) as caught:
        load(keys)
    message = str(caught.value)
    return message, tomllib.loads(message[message.index("\n[data]") :])["data"]


def values(rows, name):
    return np.asarray(rows.x)[:, [c.name for c in rows.columns].index(name)]


def test_many_files_get_one_block_that_settles_them_all(study):
    frames = [patients(n).astype({"glucose": object}) for n in range(7)]
    for frame in frames:
        frame.loc[:5, "glucose"] = "not done"
    message, lines = advice(keys := study(*frames))
    assert all(f"s{n}.csv" in message for n in range(7))
    sites = load(merge_config(keys, lines)).sites
    assert [np.isnan(values(rows, "glucose")).sum() for rows in sites.values()] == [6] * 7


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("key", ["ignore", "inputs"])
def test_a_slip_in_a_list_is_corrected_there(study, key, files):
    frames = [patients(n).assign(pulse=patients(n + 9).age) for n in range(files)]
    keys = study(*frames, **{key: ["glucos", "age"]})
    assert (lines := advice(keys)[1]) == {key: ["glucose", "age"]}
    assert load(keys | lines).sites


def test_a_name_that_another_file_has_is_kept(study):
    frames = patients(0), patients(1).rename(columns={"glucose": "glucos"})
    assert advice(study(*frames, ignore=["glucos"]))[1] == {"ignore": ["glucos", "glucose"]}
    lines = advice(study(*frames, inputs=["glucos"]))[1]
    assert lines == {"site_map": {"s0": {"glucos": {"from": "glucose"}}}}


@pytest.mark.parametrize(
    ("first", "wanted"),
    [(2, {"site_map": {"s2": {"label": {"from": "tot"}}}}), (0, {"label": "tot"})],
)
def test_the_studys_label_is_renamed_only_if_every_file_agrees(study, first, wanted):
    names = ["label"] * first + ["tot"] * (3 - first)
    keys = study(*(patients(n).rename(columns={"label": name}) for n, name in enumerate(names)))
    assert advice(keys)[1] == wanted
    assert len(load(keys | wanted).sites) == 3


def test_a_sites_mapping_is_not_passed_over_in_training(study, tmp_path):
    keys = study(patients(0), own := patients(1), site_map={"s1": MMOL})
    message, lines = advice(keys)
    confirm = tomllib.loads(re.search("confirm = .*", message)[0])
    for settings, factor in ((lines, 18), (confirm, 1)):
        rows = load(merge_config(keys, settings)).sites["s1"]
        assert values(rows, "glucose") == pytest.approx(factor * own.glucose)
    with pytest.raises(InputError, match="glucose in place of GLU"):
        read_site(tmp_path / "s1.csv", ReadOptions(), own=validate(ReadOptions, {"map": MMOL}))


def test_a_models_mapping_is_not_passed_over_in_new_rows(study, tmp_path):
    study(frame := patients(0))
    schema = read(tmp_path / "s0.csv", ReadOptions()).describe()
    trained = validate(ReadOptions, {"map": MMOL, "confirm": ["glucose"]})
    with pytest.raises(InputError) as caught:
        read(frame, trained, schema, keep="inputs")
    for flag, factor in zip(re.findall("--set '(.*?)'", str(caught.value)), (18, 1), strict=True):
        options = change_options(trained, parse_assignments([flag]), FILE_KEYS)
        rows = read(frame, options, schema, keep="inputs")
        assert rows.x[:, 1] == pytest.approx(factor * frame.glucose)


@pytest.mark.parametrize("band", ["80+", "80 +", "80 or older"])
def test_a_top_band_among_measurements_is_its_number(study, tmp_path, band):
    frame = patients(0)
    study(frame.assign(age=[band if age >= 80 else age for age in frame.age]))
    assert values(read(tmp_path / "s0.csv", ReadOptions()), "age") == pytest.approx(
        frame.age.clip(upper=80)
    )


def test_grades_and_bands_stay_categories(study, tmp_path):
    study(patients(0).assign(age=["18-39", "40-64", "65+"] * 40))
    assert len(read(tmp_path / "s0.csv", ReadOptions()).columns[0].categories) == 3
    grades = patients(0).assign(protein=["0", "1+", "2+"] * 40)
    assert advice(study(grades))[1] == {"categorical": ["protein"]}


@pytest.mark.parametrize("nothing", ["None", "Never drinks", "Did not drink", "No drinks"])
def test_a_code_for_nothing_becomes_zero(tmp_path, nothing):
    pyreadstat = pytest.importorskip("pyreadstat")
    frame = patients(0).assign(drinks=[1, 2, 3, 5, 12, 20, 88, 99] * 15)
    labels = {"drinks": {88: nothing, 99: "No idea"}}
    pyreadstat.write_sav(frame, path := tmp_path / "a.sav", variable_value_labels=labels)
    keys = {"source": str(path), "clients": 1}
    [rows] = load(keys | advice(keys)[1]).sites.values()
    drinks = values(rows, "drinks")
    assert (drinks == 0).sum() == np.isnan(drinks).sum() == 15


@pytest.mark.parametrize("splits", [("train", "val", "test"), ("train", "val"), ("train", "test")])
def test_a_validation_set_that_is_not_read_is_noted(tmp_path, splits):
    rng, arrays = np.random.default_rng(0), {}
    for split in splits:
        arrays |= {f"x_{split}": rng.normal(size=(40, 3)), f"y_{split}": rng.integers(0, 2, 40)}
    np.savez(path := tmp_path / "a.npz", **arrays)
    notes = load({"source": str(path), "clients": 1}).notes
    assert any("is not read" in note for note in notes) == (len(splits) == 3)
    at_site = read_site(path, ReadOptions()).notes
    assert any("is not read" in note for note in at_site) == ("val" in splits)
