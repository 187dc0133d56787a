"""What a site says of its columns, and what a model keeps of it, is about enough people."""

import json

import numpy as np
import pandas as pd
import pytest
from patients import STUDY, description, floored_sites, patients, save, sent_moments

import nucfl
from nucfl import InputError
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.schema.features import Moments
from nucfl.data.schema.floors import coarsen
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.splits import describe, split_site
from nucfl.domain.moments import infer_domain
from nucfl.protocol.answers import read_answer


@pytest.fixture
def base():
    return STUDY


@pytest.fixture
def study(run, tmp_path):
    """Runs real sites on these tables, and gives the sites and the model."""

    def go(changes=None, **tables):
        sites = floored_sites(save(tmp_path, **tables), tmp_path / "state")
        return sites, nucfl.load(run(changes, engine=sites).path)

    return go


@pytest.fixture
def told(tmp_path):
    """The schema that a site would send of a table, if it trained on all of it."""

    def go(table, **options):
        [path] = save(tmp_path, told=table)
        options = ReadOptions(**{"label": "outcome", "ignore": ["mrn"], **options})
        return describe(split_site(read_site(tmp_path / path, options), "a", 0, 0, 0), 5)

    return go


def column(schema, name):
    place = schema.input_names.index(name)
    return schema.columns[place], schema.moments[place]


def test_a_measurement_named_as_categorical_sends_only_its_common_values(study):
    a = patients(300, 0)
    sites, _ = study(
        {"data.categorical": ["pressure"], "data.holdout": 0, "data.test": 0},
        a=a,
        b=patients(100, 1),
    )
    counts = a.pressure.value_counts()
    named = description(sites, "a").data_schema.names_in("pressure")
    assert sorted(map(float, named)) == sorted(counts.index[counts >= 5])
    assert (counts < 5).sum() > 30


@pytest.mark.parametrize("group", [None, "mrn", "visit"])
def test_one_patients_many_rows_count_as_one_whatever_group_the_server_names(told, group):
    table = patients(30, 0, visits=6).assign(visit=lambda t: t.index * 3, dose=0.0)
    table.loc[:5, ["ward", "dose"]] = "isolation", 37.5
    schema = told(table, ignore=["mrn", "visit"], group=group)
    assert schema.names_in("ward") == ["east", "west"]
    assert column(schema, "dose")[1] == Moments(count=180)


def test_a_category_that_is_rare_here_and_named_elsewhere_keeps_its_column(study):
    a, b = patients(80, 0), patients(80, 1)
    a.loc[:1, "ward"], a.loc[2, "ward"], b.loc[:9, "ward"] = "north", "leprosy", "north"
    sites, model = study(a=a, b=b)
    assert description(sites, "a").data_schema.names_in("ward") == ["east", "west"]
    schema = model.card.data_schema
    assert schema.names_in("ward") == ["east", "north", "west"]
    assert "leprosy" not in model.card.model_dump_json()

    rows = read_site(sites.paths["a"], model.card.reading).conform(schema)
    codes = rows.x[:3, schema.input_names.index("ward")]
    assert codes[:2].tolist() == [1, 1] and np.isnan(codes[2])
    alike = pd.concat([a[:1]] * 4).assign(ward=["leprosy", "never seen", None, "north"])
    *others, north = model.predict_proba(alike)[:, 0]
    assert len(set(others)) == 1 and north != others[0]


def test_a_declared_category_of_one_patient_gets_no_weight(study):
    a = patients(80, 0)
    a.loc[0, "ward"] = "leprosy"
    _, model = study({"data.categories": {"ward": ["east", "leprosy"]}}, a=a, b=patients(80, 1))
    assert model.card.data_schema.names_in("ward") == ["east"]


def test_a_class_that_is_rare_at_one_site_is_not_named_there_but_still_trains(study):
    a = patients(60, 0).assign(outcome=["ill"] * 3 + ["well"] * 57)
    sites, model = study({"data.holdout": 0, "data.test": 0}, a=a, b=patients(80, 1))
    described = description(sites, "a")
    assert (described.data_schema.classes, described.examples) == (["well"], 60)
    assert model.classes == ["ill", "well"]


@pytest.mark.parametrize("declared", [{}, {"data.classes": ["ill", "rabies", "well"]}])
@pytest.mark.parametrize("is_real", [True, False])
def test_a_class_that_no_site_names_stops_the_run_at_once(run, tmp_path, declared, is_real):
    a = patients(80, 0)
    a.loc[:1, "outcome"] = "rabies"
    paths = save(tmp_path, a=a, b=patients(80, 1), c=patients(80, 2))
    if not is_real:
        with pytest.raises(InputError, match=r"labels rabies, which no site names.*label_map"):
            run({**declared, "data.sites": paths})
        return
    sites = floored_sites(paths, tmp_path / "state")
    with pytest.raises(InputError, match="a: it has a class that too few people hold") as caught:
        run({**declared, "privacy.secure_aggregation": "updates"}, engine=sites)
    assert "rabies" not in str(caught.value)
    assert not any(sites.asked(name, "update") for name in "abc")


def test_a_declared_class_may_still_have_no_rows(study):
    classes = ["ill", "rabies", "well"]
    assert study({"data.classes": classes}, a=patients(80, 0))[1].classes == classes


def test_a_measurement_named_as_the_label_lists_no_rare_value(told):
    table = patients(200, 0)
    counts = table.age.value_counts()
    assert sorted(map(int, told(table, label="age").classes)) == sorted(counts.index[counts >= 5])


def test_a_label_map_cannot_pick_one_patients_id(told):
    table = patients(60, 0)
    label_map = {str(mrn): "other" for mrn in table.mrn} | {str(table.mrn[0]): "target"}
    with pytest.raises(InputError, match="looks like an identifier"):
        told(table, label="mrn", ignore=[], label_map=label_map)


@pytest.mark.parametrize("few", [1, 4])
def test_a_few_odd_or_missing_values_leave_no_trace(told, few):
    table = patients(100, 0).assign(dose=0.0, rare=np.nan)
    changed = table.copy()
    changed.loc[: few - 1, ["dose", "rare"]] = 37.5
    assert told(changed) == told(table)

    changed.loc[: few - 1, ["pressure", "ward"]] = np.nan
    schema = told(changed)
    moments = column(schema, "pressure")[1]
    assert (moments.count, column(schema, "ward")[1].withheld) == (100, 100)
    # A sum that is not whole would show the true count.
    assert moments.mean * 100 == pytest.approx(round(moments.mean * 100), abs=1e-6)
    assert moments.mean == pytest.approx(changed.pressure.mean(), abs=0.2)


def test_five_odd_or_missing_values_are_counted(told):
    table = patients(100, 0).assign(dose=0.0)
    table.loc[:4, "dose"], table.loc[:4, "age"] = [2, 2.5, 3, 3.5, 4], np.nan
    schema = told(table)
    # The mean of 0.15 is rounded to a step of 1/32, the nearest to a sixteenth of the deviation.
    assert (column(schema, "dose")[1].mean, column(schema, "age")[1].count) == (5 / 32, 95)


def test_bounds_that_leave_one_patient_unclipped_show_nothing(told):
    table = patients(100, 0)
    second, top = np.sort(table.pressure.unique())[-2:]
    schema = told(table, bounds={"pressure": [second, top + 50]}, confirm=["pressure"])
    assert column(schema, "pressure")[1] == Moments(count=100, mean=second)


def test_bounds_with_one_patient_between_them_show_nothing(told):
    table = patients(100, 0)
    table.loc[0, "pressure"] = 130.5
    schemas = [told(table, bounds={"pressure": [130, 131]}, confirm=["pressure"])]
    table.loc[0, "pressure"] = 130.75
    assert told(table, bounds={"pressure": [130, 131]}, confirm=["pressure"]) == schemas[0]
    assert column(schemas[0], "pressure")[1].lower_code == 130


@pytest.mark.parametrize("holds_target", [False, True])
def test_declared_classes_do_not_show_who_is_a_patient(told, holds_target):
    table = patients(30, 0, visits=6)
    classes = [str(mrn) for mrn in table.mrn.unique()[holds_target:]]
    with pytest.raises(InputError) as caught:
        told(table, label="mrn", ignore=[], classes=classes)
    assert caught.value.public.code == "identifier"


def test_a_column_that_one_patient_has_is_used_only_if_other_sites_cover_it(study):
    a, b = (patients(80, seed).assign(dose=0.0, drip=0.0) for seed in (0, 1))
    a.loc[:1, ["dose", "drip"]] = 37.5
    b["drip"] = np.random.default_rng(0).gamma(2, 10, 80).round()
    sites, model = study({"data.holdout": 0, "data.test": 0}, a=a, b=b)
    assert sent_moments(sites, "a")[-2:].tolist() == [[80, 0, 0, 0]] * 2
    pooled, kept = pd.concat([a, b]).drip, column(model.card.data_schema, "drip")[1]
    assert (kept.mean, kept.deviation) == pytest.approx((pooled.mean(), pooled.std()), rel=0.1)
    rows = pd.concat([a[5:6]] * 3).assign(dose=[0, 5, 0], drip=[0, 0, 5])
    plain, dosed, dripped = model.predict_proba(rows)[:, 0]
    assert plain == dosed != dripped


def test_two_models_do_not_differ_by_a_withdrawn_patient(run, tmp_path):
    a, totals = patients(200, 0), []
    for table in (a, a.drop(7)):
        paths = save(tmp_path, a=table, b=patients(150, 1))
        result = run({"data.sites": paths, "data.holdout": 0, "data.test": 0})
        moments = nucfl.load(result.path).card.data_schema.moments[:3]
        totals.append(np.array([own.count * own.mean for own in moments]))
    withdrawn = a.loc[7, ["age", "pressure", "creatinine"]].to_numpy(float)
    assert not np.isclose(totals[0] - totals[1], withdrawn, rtol=0.01).any()


def test_rounding_keeps_the_scale_and_knows_a_flag_from_a_measurement(told):
    rng, table = np.random.default_rng(0), patients(400, 0)
    table["sex"], table["rare"] = rng.integers(1, 3, 400), np.arange(400) < 6
    table["half"] = 2.505 + 0.5 * (z := rng.normal(size=400)) / z.std() - 0.5 * z.mean()
    table.loc[:6, "age"] = np.nan
    exact = merge_schemas({"a": told(table.astype({"rare": int}))})
    rounded = coarsen(exact)
    for name in ("age", "pressure", "creatinine", "sex", "rare", "half"):
        true, kept = (column(schema, name)[1] for schema in (exact, rounded))
        assert abs(kept.mean - true.mean) < true.deviation / 20
        assert kept.deviation == pytest.approx(true.deviation, rel=0.15)
    ranges = infer_domain(rounded).ranges
    assert (ranges["sex"], ranges["rare"]) == ((1, 2), (0, 1)) and ranges["half"][1] > 5
    assert rounded.rows - column(rounded, "age")[1].count >= 10


def test_no_stored_figure_rests_on_under_ten_people(run, tmp_path):
    a = patients(60, 0, visits=3).assign(lactate=np.nan, troponin=np.nan)
    a.loc[:17, "lactate"], a.loc[:20:3, "troponin"] = np.arange(18.0), np.arange(7.0)
    changes = {"data.sites": save(tmp_path, a=a), "data.holdout": 0, "data.test": 0}
    result = run(changes | {"data.group": "mrn"})
    for name in ("lactate", "troponin"):
        kept, moments = column(nucfl.load(result.path).card.data_schema, name)
        assert (kept.kind, moments.count, moments.mean) == ("empty", 0, 0)
    assert any("leaves out lactate, troponin" in note for note in result.summary["notes"])


@pytest.mark.slow
def test_onnx_treats_an_unnamed_category_as_predict_does(study, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from nucfl.use.predict.export import export_onnx

    a = patients(80, 0).assign(dose=0.0)
    a.loc[0, ["ward", "dose"]] = "leprosy", 37.5
    _, model = study(a=a)
    export_onnx(tmp_path / "run0", tmp_path / "model.onnx")
    assert b"leprosy" not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    row = [c["codes"].get("leprosy", np.nan) if c["codes"] else a[c["name"]][0] for c in columns]
    found = session.run(None, {"input": np.float32([row])})[0]
    assert found == pytest.approx(model.predict_proba(a[:1]), abs=1e-6)


def test_a_subgroups_level_is_named_only_for_five_people(run, tmp_path):
    a = patients(40, 0, visits=20)
    a.loc[:39, "ward"] = "isolation"
    sites = floored_sites(save(tmp_path, a=a), tmp_path / "state")
    run({"evaluation.subgroups": ["ward"], "data.test": 0.4}, engine=sites)
    assert description(sites, "a").subgroups == {"ward": ["east", "west"]}


@pytest.mark.slow
def test_a_simulation_of_the_same_files_gives_the_same_weights(run, tmp_path):
    a, b = patients(83, 0, visits=2), patients(81, 1)
    a.loc[0, "ward"], b.loc[:2, "age"] = "leprosy", np.nan
    paths = save(tmp_path, a=a, b=b)
    real = run({"rounds": 2}, engine=floored_sites(paths, tmp_path / "state"))
    assert (real.vector == run({"rounds": 2, "data.sites": paths}).vector).all()


def test_an_external_site_is_held_to_the_floor_too(run, tmp_path):
    sites = floored_sites(save(tmp_path, a=patients(80, 0), b=patients(80, 1)), tmp_path / "state")
    run({"evaluation.external": ["b"]}, engine=sites)
    message, _ = sites.asked("b", "description")[0]
    plan = json.loads(message.content["nucfl"]["plan"]) | {"data_schema": None}
    plan["settings"]["data"] |= {"limit": 1, "categorical": ["age", "pressure", "creatinine"]}
    reply = sites.send_again("b", message, plan_json=json.dumps(plan))
    assert reply.has_error() and "too-few-rows" in reply.error.reason


def test_the_floor_of_training_rows_counts_people(run, tmp_path):
    table = patients(14, 0, visits=10)
    sites = floored_sites(save(tmp_path, a=table), tmp_path / "state")
    with pytest.raises(InputError, match="too few rows"):
        run({"data.group": "mrn", "data.holdout": 0.4, "data.test": 0.3}, engine=sites)


def test_no_hash_lets_a_server_test_a_guess(run, tmp_path, monkeypatch):
    """A server that guesses every row right, and runs the same code, gets another digest."""
    paths = save(tmp_path, a=patients(80, 0))
    run(engine=(sites := floored_sites(paths, tmp_path / "state")))
    message, _ = sites.asked("a", "description")[0]
    true = description(sites, "a")
    monkeypatch.setenv("NUCFL_HOME", str(tmp_path / "guess"))
    guess = floored_sites(paths, tmp_path / "guess")
    guess.exchanged.append(("a", message, guess.sites["a"].handle(message, None)))
    assert description(guess, "a").digest != true.digest
    assert read_answer(sites.asked("a", "description")[0][1], "description").details.keys() <= {
        "identity"
    }


def test_a_small_site_that_names_no_class_fits_the_rest(told):
    small = told(patients(7, 0).assign(outcome=["ill"] * 3 + ["well"] * 4))
    assert small.classes == []
    assert merge_schemas({"a": small, "b": told(patients(80, 1))}).classes == ["ill", "well"]
    with pytest.raises(InputError, match="needs two classes"):
        merge_schemas({"a": small})


@pytest.mark.slow
def test_a_site_under_the_floor_changes_no_input(run, tmp_path):
    paths = save(tmp_path, a=patients(80, 0), b=patients(80, 1), tiny=patients(3, 2))
    results = run({"data.sites": paths}), run({"data.sites": paths[:2]})
    found, expected = (nucfl.load(result.path).card.data_schema for result in results)
    assert found.encoded_shape == expected.encoded_shape == (5,)
    assert [own.mean for own in found.moments] == [own.mean for own in expected.moments]


def test_a_category_of_one_leaves_no_trace_between_the_bias_and_the_weights(run, tmp_path):
    """With one-hot columns alone, their weights move by just as much as the bias does."""
    tables = {name: patients(150, seed) for seed, name in enumerate("ab")}
    tables["a"].loc[3, "ward"] = "north"
    changes = {"data.sites": save(tmp_path, **tables), "data.holdout": 0, "data.test": 0}
    changes |= {"training.weight_decay": 0, "posthoc.method": "none"}
    weights = run(changes | {"rounds": 3}).weights
    bias, wards = weights["1.bias"], weights["1.weight"][:, -2:]
    assert np.abs(bias).max() > 1e-3
    np.testing.assert_allclose(bias, wards.sum(1), atol=1e-6)
