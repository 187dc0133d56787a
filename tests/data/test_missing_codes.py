"""Codes for a missing value, two units in a column, and columns outside their declarations."""

import numpy as np
import pandas as pd
import pytest
from findings_rig import pasted, read_frame, refusal, table
from sklearn.datasets import load_digits

from nucfl.config.data import ReadOptions
from nucfl.data import read, read_site
from nucfl.data.findings import Mend, Note
from nucfl.data.memory import InMemory
from nucfl.errors import Fault, InputError

RNG, N = np.random.default_rng(1), 600
COLUMNS = {
    "flag": RNG.integers(0, 2, N),
    "scale": RNG.integers(1, 6, N),
    "visits": RNG.poisson(2, N),
    "age": RNG.normal(60, 10, N).round(),
    "temp": RNG.normal(37.2, 0.7, N).round(1),
    "chol": RNG.normal(240, 45, N).round(),
    "earnings": RNG.lognormal(10, 0.8, N).round(),
    "enzyme": RNG.lognormal(5.5, 0.8, N).round(),
}


def spoil(values, codes, rows=60):
    values = np.array(values, dtype=float)
    values[:rows] = np.resize(codes, rows)
    return values


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("flag", [9]),
        ("flag", [-9]),
        ("scale", [9]),
        ("scale", [7, 8, 9]),
        ("scale", [-1]),
        ("visits", [98, 99]),
        ("age", [-9, 999]),
        ("age", [888]),
        ("age", [99]),
        ("age", [5555, 6666]),
        ("age", [-1000]),
        ("temp", [-100]),
        ("temp", [55.5]),
        ("flag", [55]),
        ("earnings", [-5]),
        ("earnings", [55555555]),
        ("temp", [99.9]),
        ("temp", [-999.9]),
        ("chol", [9999]),
        ("earnings", [-99]),
        ("earnings", [-9, -8, -1]),
        ("earnings", [999999999]),
        ("enzyme", [999]),
    ],
)
def test_a_repeated_code_stops_and_the_pasted_lines_make_just_those_cells_missing(name, codes):
    frame = table(N).assign(value=spoil(COLUMNS[name], codes), other=np.resize(codes[:2], N))
    keys = pasted(refusal(frame))
    assert keys == {"map": {"value": {"missing": codes}}}
    x = read_frame(frame, **keys).x
    assert np.isnan(x).sum() == np.isnan(x[:60, -2]).sum() == 60
    for key in ("confirm", "numeric"):
        assert not np.isnan(read_frame(frame, **{key: ["value"]}).x).any()


def test_zero_is_offered_as_a_code_under_a_heading_that_rules_it_out():
    skewed = np.random.default_rng(0).lognormal(4.4, 0.4, N).round()
    frame = table(N).assign(chol=spoil(COLUMNS["chol"], 0), creat=spoil(skewed, 0))
    assert pasted(refusal(frame)) == {"map": {"chol": {"missing": [0]}, "creat": {"missing": [0]}}}


@pytest.mark.parametrize(
    ("heading", "name", "code", "rows"),
    [
        ("albumin_given", "chol", 0, 180),
        ("age", "age", 0, 60),
        ("age", "age", 200, 60),
        ("temp", "temp", 0, 360),
        ("lactate", "temp", -999, 400),
        ("free", "visits", -1, 60),
    ],
)
def test_what_may_be_an_answer_stops_with_both_readings_and_no_line(heading, name, code, rows):
    frame = table(N).assign(**{heading: spoil(COLUMNS[name], code, rows)})
    message = str(refusal(frame))
    assert "data.confirm" in message and "`missing`" in message and "[data]\n" not in message
    assert not np.isnan(read_frame(frame, confirm=[heading]).x).any()
    assert np.isnan(read_frame(frame, map={heading: {"missing": [code]}}).x).sum() == rows


def test_minus_one_in_a_flag_stops_if_its_labels_are_not_those_of_a_step_before_zero():
    rng = np.random.default_rng(0)
    step = rng.integers(-1, 2, N)
    frame = table(N).assign(smoker=step, label=rng.random(N) < 0.4 + 0.3 * step)
    assert not read_frame(frame).findings
    flag = np.where(step < 0, rng.integers(2, size=N), step)
    assert "smoker (-1 in" in str(refusal(frame.assign(label=rng.random(N) < 0.4 + 0.3 * flag)))


def test_one_patients_recurring_outlier_is_kept():
    frame = table(N).assign(who=np.arange(N) // 6, weight=spoil(COLUMNS["age"], 215, 6))
    assert not np.isnan(read_frame(frame, group="who").x).any()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rows", [40, 3000])
def test_honest_spikes_pass(seed, rows):
    rng = np.random.default_rng(seed)
    some = rng.random(rows) < 0.7
    frame = table(rows).assign(
        visits=rng.negative_binomial(0.5, 0.3, rows),
        dose_mg=some * rng.normal(400, 30, rows).round(),
        pills=some * rng.choice([75, 81, 100, 325], rows),
        earnings=some * rng.lognormal(10.5, 0.6, rows).round(),
        coma=~some * rng.choice([9, 26, 37, 41, 44, 55, 61, 89, 94, 100], rows),
        years=np.minimum(rng.normal(85, 10, rows).round(), 99),
        saturation=np.minimum(rng.normal(98, 3, rows).round(), 99),
        ceiling=np.minimum(rng.lognormal(6, 0.8, rows).round(), 999),
        rating=np.minimum(rng.integers(1, 14, rows), 9),
        trend=rng.integers(-1, 2, rows),
        agreement=rng.integers(-2, 3, rows),
        frost=rng.normal(5, 2, rows).round(),
        cylinders=rng.choice([4, 6, 8], rows),
        threads=rng.choice([1, 2, 4, 8], rows),
        station=rng.integers(-1, 4, rows),
        apgar=rng.choice([0, 1, 7, 8, 9], rows, p=[0.02, 0.02, 0.1, 0.3, 0.56]),
        town=np.resize(
            [*range(30), *range(30), 190, 190, 640, 640, 1600, 1600, 3500, 3500, 7300, 7300], rows
        ),
        began=~some * rng.normal(18, 3.5, rows).round(),
        imputed=np.resize([0] * 20 + [1] * 8 + [*np.arange(1, 13) / 100], rows),
        aspirin=rng.choice([75, 81, 325], rows),
        titre=np.minimum(rng.lognormal(4, 1.5, rows).round(), 999),
    )
    assert not read_frame(frame).findings


def test_pixels_pass():
    x, y = load_digits(return_X_y=True)
    for pixels in (x, x * 15, 255 - x * 15):
        assert not [
            f for f in read(InMemory((pixels, y)), ReadOptions()).findings if "code" in str(f)
        ]


def test_codes_in_several_columns_get_one_message_and_one_paste():
    frame = table(N)
    frame = frame.assign(age=spoil(frame.age, [-9, 999]), glucose=spoil(frame.glucose, 999))
    error = refusal(frame)
    assert str(error).count("look like codes") == 1
    assert pasted(error) == {"map": {"age": {"missing": [-9, 999]}, "glucose": {"missing": [999]}}}
    assert error.public == Fault("bad-values", "data.map", (1, 2))
    assert pasted(refusal(frame, confirm=["age"])) == {"map": {"glucose": {"missing": [999]}}}


def test_one_code_throughout_a_wide_table_takes_one_line():
    values = np.random.default_rng(0).normal(size=(60, 300))
    values[:8] = -999
    frame = pd.DataFrame(values).add_prefix("gene").assign(label=np.arange(60) % 2)
    assert pasted(refusal(frame)) == {"missing": [-999]}


def test_a_code_is_known_through_a_change_of_unit():
    for code in (999, 5555):
        frame = table(N).assign(temp=spoil(COLUMNS["temp"] * 1.8 + 32, code))
        error = refusal(frame, map={"temp": {"factor": 0.5556, "offset": -17.78}})
        assert pasted(error) == {"map": {"temp": {"missing": [code]}}}


@pytest.mark.parametrize(("code", "rows"), [(999, 1), (999, 4), (0, 1), (-9, 2)])
def test_a_few_codes_count_as_missing_and_the_server_hears_of_nothing(tmp_path, code, rows):
    frame = table(N).assign(pressure=spoil(RNG.normal(130, 15, N).round(), code, rows))
    frame.to_csv(tmp_path / "a.csv", index=False)
    dataset = read_site(tmp_path / "a.csv", ReadOptions())
    assert np.isnan(dataset.x).sum() == np.isnan(dataset.x[:rows, -1]).sum() == rows
    assert [type(found) for found in dataset.findings] == [Mend]
    assert "under 10 in pressure" in dataset.notes[0]
    assert (read_frame(frame, confirm=["*"]).x[:rows, -1] == code).all()


def test_one_patients_many_codes_are_a_few():
    frame = table(N).assign(who=np.arange(N) // 6, pressure=spoil(COLUMNS["chol"], 999, 12))
    assert np.isnan(read_frame(frame, group="who").x).sum() == 12


def test_a_private_run_reads_no_row_by_the_others():
    frame = table(N).assign(pressure=spoil(COLUMNS["chol"], 999, 2))
    dataset = read(InMemory(frame), ReadOptions(is_private=True))
    assert not np.isnan(dataset.x).any() and [type(found) for found in dataset.findings] == [Note]


def test_arrays_and_a_test_set_are_checked_and_the_callers_array_is_left_alone():
    frame = table(N)
    x, y = frame.drop(columns="label").to_numpy(np.float32, copy=True), frame.label.to_numpy()
    x[:2, 1] = 999
    assert np.isnan(read(InMemory((x, y)), ReadOptions()).x).sum() == 2 and x[0, 1] == 999
    x[:60, 1] = 999
    for test in (False, True):
        with pytest.raises(InputError, match=r'(?s)input 1 \(999 in 60 rows.*NaN.*\["1"\]'):
            read(InMemory((x, y)), ReadOptions(), test=test)
    assert read(InMemory((x, y)), ReadOptions(confirm=["1"])).x[0, 1] == 999


def test_a_code_at_one_site_is_found_although_another_has_such_values():
    score = np.r_[spoil(COLUMNS["scale"][:300], 9, 30), np.arange(300) % 10]
    frame = table(N).assign(score=score, site=np.repeat(["north", "south"], 300))
    keys = pasted(refusal(frame, site_column="site"))
    assert keys == {"site_map": {"north": {"score": {"missing": [9]}}}}
    assert np.isnan(read_frame(frame, site_column="site", **keys).x).sum() == 30


def test_a_value_that_fills_a_sites_column_is_left_to_the_comparison_of_sites():
    frame = table(N).assign(chol=spoil(COLUMNS["chol"], 0, 100), site=np.arange(N) // 100)
    assert not read_frame(frame, site_column="site").findings


@pytest.mark.parametrize("rows", [20, 300])
@pytest.mark.parametrize(("name", "factor", "offset"), [("temp", 1.8, 32), ("chol", 1 / 38.67, 0)])
def test_two_units_in_one_column_stop(name, factor, offset, rows):
    values = COLUMNS[name].copy()
    values[:rows] = values[:rows] * factor + offset
    frame = table(N).assign(**{name: values})
    assert f"mix two units in {name}" in str(refusal(frame))
    assert len(read_frame(frame, confirm=[name])) == N
    sites = frame.assign(site=np.where(np.arange(N) < 400, "north", "south"))
    assert f"{name} at north" in str(refusal(sites, site_column="site"))
    assert len(read_frame(sites.assign(site=np.arange(N) < rows), site_column="site")) == N


def test_two_honest_clusters_pass():
    size = np.where(COLUMNS["flag"], 20, 1) * RNG.lognormal(0, 0.1, N)
    assert not read_frame(table(N).assign(testosterone=size * 25, weight=size * 3.5)).findings


def test_a_column_that_is_mostly_clipped_stops_and_offers_its_usual_factor():
    frame, bounds = table(N), {"glucose": [30, 600]}
    converted = frame.assign(glucose=frame.glucose / 18)
    keys = pasted(refusal(converted, bounds=bounds))
    assert keys == {"map": {"glucose": {"factor": 18}}}
    np.testing.assert_allclose(read_frame(converted, bounds=bounds, **keys).x[:, 1], frame.glucose)
    assert (read_frame(converted, bounds=bounds, confirm=["glucose"]).x[:, 1] == 30).all()
    assert "[data]\n" not in str(refusal(frame, bounds={"age": [0, 1]}))
    assert "data.bounds" in str(refusal(frame.assign(glucose=0), bounds=bounds))


def test_pixels_that_are_mostly_clipped_stop():
    digits = InMemory((load_digits().images[:200], load_digits().target[:200]))
    with pytest.raises(InputError, match=r"most of its pixels outside data\.bounds"):
        read(digits, ReadOptions(bounds={"*": [0, 1]}))
    assert read(digits, ReadOptions(bounds={"*": [0, 1]}, confirm=["pixels"])).x.max() == 1


@pytest.mark.parametrize("written", [["M", "F"], ["M", "female"]])
def test_other_words_for_declared_categories_stop_and_are_mapped(written):
    frame, declared = table(N).assign(sex=np.resize(written, N)), {"sex": ["female", "male"]}
    keys = pasted(refusal(frame, categories=declared))
    assert read_frame(frame, categories=declared, **keys).x[:, -1].tolist() == [1, 0] * (N // 2)


def test_unlisted_categories_that_cannot_be_guessed_are_added_and_a_few_are_mended():
    frame, declared = table(N).assign(ward=np.resize(list("abbb"), N)), {"ward": ["a", "c"]}
    assert pasted(refusal(frame, categories=declared)) == {"categories": {"ward": ["a", "c", "b"]}}
    assert np.isnan(read_frame(frame, categories={"ward": ["b", "c"]}).x).sum() == N // 4


def test_an_assays_ceiling_is_never_offered_as_missing():
    frame = table(N)
    frame.loc[:19, "glucose"] = 2000
    said = str(refusal(frame))
    assert "may be real" in said and "[data]\n" not in said
