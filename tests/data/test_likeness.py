"""A patient is known by how alike their rows are, under any heading and under none."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import ReadOptions
from nucfl.data import read
from nucfl.data.memory import InMemory
from nucfl.errors import InputError


def people(count, seed=0):
    rng = np.random.default_rng(seed)
    normals = {"age": (60, 12, 0), "glucose": (110, 20, 0), "temp": (37.2, 0.7, 1)}
    normals |= {"bmi": (27, 4, 1), "height": (170, 10, 0)}
    frame = pd.DataFrame({k: rng.normal(m, s, count).round(p) for k, (m, s, p) in normals.items()})
    return frame.assign(sex=rng.choice(["f", "m"], count), label=rng.integers(0, 2, count))


def visits(count=100, each=6, seed=0, drift=0.2):
    """The index says whose a row is. Age, sex and height stay, and the rest drifts."""
    rng, frame = np.random.default_rng(seed + 1), people(count, seed)
    frame = frame.loc[frame.index.repeat(each)].copy()
    for name in ("glucose", "temp", "bmi"):
        frame[name] = (frame[name] + rng.normal(0, drift * frame[name].std(), len(frame))).round(1)
    return frame


def load(frame, **options):
    return read(InMemory(frame.reset_index(drop=True)), ReadOptions(**options))


def advice(frame, **options):
    with pytest.raises(InputError) as stop:
        load(frame, **options)
    return tomllib.loads(re.search(r"^\[data.*", str(stop.value), re.M | re.S)[0])["data"]


def is_grouped_as(rows, who):
    return len({*zip(rows.groups, who, strict=True)}) == len({*rows.groups}) == len({*who})


@pytest.mark.parametrize(
    "name", ["PatientenID", "NHC", "IPP", "StudyNo", "UR", "Fallnummer", "chart", "BSN", "患者ID"]
)
def test_an_id_under_any_heading_is_offered_as_the_group(name):
    frame = visits().assign(**{name: lambda f: 1000 + 7 * f.index}).sample(frac=1, random_state=0)
    assert advice(frame) == {"group": name}
    rows = load(frame, group=name)
    assert is_grouped_as(rows, frame.index) and len(rows.columns) == 6


@pytest.mark.parametrize(
    "options", [{}, {"ignore": ["hospital_number"]}, {"inputs": ["age", "height", "bmi"]}]
)
@pytest.mark.parametrize(("count", "each"), [(150, 8), (40, 15), (30, 60), (300, 2)])
@pytest.mark.parametrize("spell", [int, "P{}".format])
def test_group_is_the_only_advice_whether_or_not_the_id_is_read(options, count, each, spell):
    frame = visits(count, each).sample(frac=1, random_state=0)
    frame["hospital_number"] = [spell(1000 + 7 * n) for n in frame.index]
    assert advice(frame, **options) == {"group": "hospital_number"}
    assert is_grouped_as(load(frame, group="hospital_number", **options), frame.index)


def test_a_few_steady_inputs_among_many_are_enough_and_so_are_many_that_drift():
    frame, rng = visits(drift=5), np.random.default_rng(0)
    frame = frame.assign(**{f"lab{n}": rng.normal(size=600) for n in range(20)})
    assert advice(frame.assign(x=frame.index)) == {"group": "x"}
    voices = rng.normal(size=(100, 12))[frame.index] + rng.normal(0, 0.7, (600, 12))
    voices = pd.DataFrame(voices).add_prefix("v").assign(x=frame.index, label=frame.index % 2)
    assert advice(voices) == advice(voices, ignore=["x"]) == {"group": "x"}


def test_the_patient_is_offered_and_not_their_stay():
    frame = visits().assign(stay=np.arange(600) // 2 * 7 % 601, x=lambda f: f.index)
    assert advice(frame) == {"group": "x"}


def test_a_number_that_may_be_a_patients_is_offered_as_the_group_where_no_inputs_show_it():
    who = np.random.default_rng(0).permutation(np.arange(600) // 6)
    assert advice(people(600).assign(hospital_number=1000 + 7 * who)) == {
        "group": "hospital_number"
    }


def test_advice_never_leads_to_a_setting_that_is_refused():
    frame = people(9000).assign(drug_code=np.random.default_rng(0).integers(0, 1200, 9000))
    assert load(frame, **advice(frame)).groups is None
    with pytest.raises(InputError, match=r'"x"\. Then take it out of data\.categorical'):
        load(visits().assign(x=lambda f: f.index), categorical=["x"])


def test_an_id_is_found_among_many_counts():
    frame = visits(30, 2)
    counts = np.random.default_rng(0).poisson(60, (60, 1000))
    wide = pd.concat([frame, pd.DataFrame(counts, frame.index).add_prefix("g")], axis=1)
    assert advice(wide.assign(x=frame.index))["group"] == "x"


def test_the_floors_count_such_patients_whatever_the_group():
    frame = visits().assign(x=lambda f: f.index).sample(frac=1, random_state=0)
    assert load(frame, ignore=["x"], group="none").count_people() == 100
    assert load(frame, ignore=["x"], confirm=["x"]).groups is None


def test_new_rows_are_asked_about_too():
    frame = visits().assign(x=lambda f: f.index).sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=r"--set data\.group=x"):
        read(frame.reset_index(drop=True), ReadOptions(), load(people(200)).describe())


def hospital(frame, rng):
    x = rng.integers(0, 40, len(frame))
    beds, volume = rng.integers(50, 900, (2, 40))[:, x]
    return frame.assign(x=x, beds=beds, volume=volume, age=frame.age + rng.integers(0, 15, 40)[x])


def diagnosis(frame, rng):
    x = np.minimum(rng.geometric(0.02, len(frame)), 199)
    weight, sex = rng.normal(size=200)[x], np.where(x % 5, frame.sex, "f")
    return frame.assign(x=x, chapter=x // 20, weight=weight, sex=sex)


def region(frame, rng):
    x = rng.integers(0, 200, len(frame))
    return frame.assign(x=x, **{f"region_{n}": (x % 5 == n) * 1 for n in range(5)})


def date(frame, rng):
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(x := rng.integers(0, 300, len(frame)), "D")
    rain, wind = rng.normal(size=(2, 300))[:, x]
    return frame.assign(x=day.strftime("%Y%m%d").astype(int), rain=rain, wind=wind)


@pytest.mark.parametrize(
    "add",
    [
        hospital,
        diagnosis,
        region,
        lambda f, rng: f.assign(x=(x := rng.integers(0, 300, len(f))), month=x // 30, week=x // 7),
        lambda f, _: f.assign(x=2020 - f.age, band=f.age // 10, retired=f.age > 65),
        lambda f, _: f.assign(x=f.age + f.height + f.glucose),
        lambda f, _: f.assign(x=f.glucose // 3, mmol=f.glucose / 18),
        lambda f, _: f.assign(x=(f.bmi * f.height**2 / 100).round()),
    ],
)
def test_other_things_that_repeat_are_no_patients(add):
    frame = add(people(1500), np.random.default_rng(2))
    for options in ({}, {"ignore": ["x"]}):
        rows = load(frame, **options)
        assert rows.groups is None and rows.count_people() == 1500


@pytest.mark.parametrize("changing", [["visit"], ["day"], ["visit", "day"], ["glucose", "visit"]])
def test_rows_that_are_copies_but_for_a_visit_stay_together(changing):
    rng, frame = np.random.default_rng(0), pd.concat([people(200)] * 4)
    new = {"visit": np.repeat([1, 2, 3, 4], 200), "day": rng.integers(0, 900, 800)}
    new["glucose"] = frame.glucose + rng.integers(-2, 3, 800)
    frame = frame.assign(**{name: new[name] for name in changing})
    assert is_grouped_as(load(frame), frame.index)
    assert load(frame, group="none").groups is load(frame, confirm=["copies"]).groups is None
    x = frame.drop(columns=["sex", "label"]).assign(sex=frame.sex == "f").to_numpy(float)
    assert is_grouped_as(read(InMemory((x, frame.label.to_numpy())), ReadOptions()), frame.index)
    with pytest.raises(InputError, match="A private run would protect each row"):
        load(frame, is_private=True)


def test_dates_and_small_hospitals_with_inputs_of_their_own_are_no_patients():
    rng = np.random.default_rng(2)
    assert load(date(people(1500), rng), ignore=["x"]).groups is None
    frame = hospital(people(300), rng)
    assert load(frame, site_column="x").groups is None
    assert load(frame.rename(columns={"x": "hospital"})).groups is None


@pytest.mark.parametrize("seed", range(4))
def test_a_height_that_few_patients_share_is_not_taken_for_their_id(seed):
    frame = visits(40, 15, seed).assign(x=lambda f: f.index).sample(frac=1, random_state=0)
    assert advice(frame) == {"group": "x"}


def test_a_full_factorial_design_has_no_copies():
    frame = pd.DataFrame(np.indices([4] * 5).reshape(5, -1).T).add_prefix("x")
    assert load(frame.assign(label=frame.index % 3)).groups is None
