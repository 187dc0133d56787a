"""The stop at a new file whose columns have shifted, and the files that must not stop."""

import ast
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from wards import ward

import nucfl
from nucfl.cli import main
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.schema.merging import merge_schemas
from nucfl.drift.stop import find_shifts
from nucfl.errors import InputError
from nucfl.models.building import build_module
from nucfl.runs.model import Card, load_model, save_model
from nucfl.use.adapt import adapt_model
from nucfl.use.predict.output import predict_file

NEW = ward(200, 10)


def swap(first, second):
    return lambda t: t.rename(columns={first: second, second: first})


def in_part(column, code, every):
    return lambda t: t.assign(**{column: t[column].mask(t.index % every == 0, code)})


# Each is undone by the settings that its stop offers.
MENDABLE = {
    "glucose": lambda t: t.assign(glucose=t.glucose / 18),
    "temp": lambda t: t.assign(temp=t.temp * 1.8 + 32),
    "bili": lambda t: t.assign(bili=t.bili * 17.1),
    "smoker": lambda t: t.assign(smoker=t.smoker.map({"yes": "Y", "no": "N"})),
    "diabetes": lambda t: t.assign(diabetes=t.diabetes.map({1: "Y", 0: "N"})),
    "systolic pulse": swap("systolic", "pulse"),
    "smoker unit": swap("smoker", "unit"),
}
OTHERS = {
    "age": lambda t: t.assign(age=t.age * 12),
    "systolic": lambda t: t.assign(systolic=t.systolic / 7.5),
    "diabetes": lambda t: t.assign(diabetes=t.diabetes + 1),
    "unit": lambda t: t.assign(unit=t.unit.map({"heart": "a1", "lung": "a2", "surgery": "a3"})),
    "pulse": in_part("pulse", 999, 10),
    "glucose bili": lambda t: t.assign(glucose=None, bili=t.bili.where(t.index % 10 == 0)),
}


def stop_of(model, table):
    with pytest.raises(InputError, match="would be wrong") as caught:
        model.predict(table)
    return str(caught.value)


def named_in(message):
    return set(re.findall(r"^- (?:Column )?(\w+) ", message, re.MULTILINE))


def readings_in(message):
    return [ast.literal_eval(own) for own in re.findall(r"reading=(\{.*\})\)", message)]


def flags_in(message):
    return [shlex.split(line) for line in message.splitlines() if line.startswith("  --set")]


@pytest.fixture(scope="module", params=["federation", "site", "released"])
def load(request, hospitals, tmp_path_factory):
    run = hospitals
    if request.param == "released":  # it has only its schema's moments
        weights, card = load_model(run / "model.safetensors")
        run = tmp_path_factory.mktemp("released")
        save_model(
            run / "model.safetensors", weights, card.model_copy(update={"input_reference": None})
        )
    site = "north" if request.param == "site" else None
    return lambda reading=None: nucfl.load(run, site, reading=reading)


@pytest.mark.parametrize("columns", MENDABLE)
def test_the_offered_settings_give_the_true_files_risks(load, columns):
    shifted = MENDABLE[columns](NEW)
    message = stop_of(load(), shifted)
    assert named_in(message) == set(columns.split())
    mended = load(readings_in(message)[0]).predict(shifted)
    np.testing.assert_allclose(mended.p_1, load().predict(NEW).p_1, atol=1e-4)


@pytest.mark.parametrize("columns", OTHERS)
def test_any_stop_can_be_confirmed(load, columns):
    shifted = OTHERS[columns](NEW)
    message = stop_of(load(), shifted)
    assert named_in(message) == set(columns.split())
    assert len(load(readings_in(message)[-1]).predict(shifted)) == len(NEW)


def test_honest_files_do_not_stop(load):
    model, many = load(), ward(5000, 11).drop(columns="outcome")
    risks = model.predict(many).p_1
    files = [many.nsmallest(40, "age"), many.nlargest(40, "age"), many[many.smoker == "yes"]]
    files += [many.loc[risks.nlargest(100).index], ward(300, 12, age=80), many[many.diabetes == 1]]
    files.append(many.assign(unit=many.unit.mask(many.index % 2 == 0, "kidney")))
    assert [len(model.predict(table)) for table in files] == [len(table) for table in files]


def test_a_few_people_never_stop_a_file(load):
    wrong = NEW.assign(temp=99.0, glucose=None)
    visits = wrong.loc[np.repeat([0, 1, 2], 60)].reset_index(drop=True)
    visits["pulse"] += np.random.default_rng(0).integers(-25, 25, 180)
    with_ids = wrong.assign(patient_id=NEW.index % 3)
    for table in (wrong[:1], wrong[:10], visits, with_ids):
        assert (load().predict(table).decision == "refer").all()


def test_a_column_that_a_member_lacked_may_be_empty_only_for_that_member(hospitals):
    empty = NEW.assign(lactate=None)
    assert len(nucfl.load(hospitals).predict(empty)) == len(NEW)
    assert len(nucfl.load(hospitals, "west").predict(empty)) == len(NEW)
    assert "lactate is empty in 100%" in stop_of(nucfl.load(hospitals, "north"), empty)


def test_the_command_names_every_column_writes_nothing_and_takes_its_own_flags(
    hospitals, tmp_path, capsys
):
    shifted = NEW
    for change in (
        *(MENDABLE[k] for k in ("glucose", "temp", "smoker", "diabetes")),
        OTHERS["pulse"],
    ):
        shifted = change(shifted)
    shifted.assign(bili=-9).to_csv(path := tmp_path / "new.csv", index=False)
    command = ["predict", str(hospitals), str(path), "--out", str(out := tmp_path / "out.csv")]
    with pytest.raises(SystemExit, match="2"):
        main(command)
    message = capsys.readouterr().err
    assert named_in(message) == {"glucose", "temp", "smoker", "diabetes", "pulse", "bili"}
    assert re.search(r"it has 6\.\d+ ± 1\.\d+, where it had 1\d\d ± \d\d", message)
    assert not out.exists()
    mend, confirm = flags_in(message)
    predict_file(hospitals, path, out, mend[1::2])
    true = NEW.assign(bili=np.nan, pulse=NEW.pulse.mask(NEW.index % 10 == 0))
    risks = nucfl.load(hospitals).predict_proba(true)[:, 1]
    np.testing.assert_allclose(pd.read_csv(out).p_1, risks, atol=1e-4)
    predict_file(hospitals, path, out, confirm[1::2])
    assert (pd.read_csv(out).decision == "refer").all()


def test_a_conversion_goes_over_the_mapping_that_is_in_force(hospitals):
    halved = {"data.map.glucose.factor": 2}
    shifted = NEW.assign(glucose=NEW.glucose / 36)
    message = stop_of(nucfl.load(hospitals, reading=halved), shifted)
    assert readings_in(message)[0] == {"data.map.glucose.factor": 36}


def test_predict_proba_makes_no_comparison_but_still_refuses_words(hospitals):
    model = nucfl.load(hospitals)
    assert model.predict_proba(MENDABLE["glucose"](NEW)).shape == (len(NEW), 2)
    with pytest.raises(InputError, match="diabetes has"):
        model.predict_proba(MENDABLE["diabetes"](NEW))


def test_adapt_stops_too_and_then_keeps_its_own_rows_as_the_reference(hospitals, tmp_path):
    older = ward(300, 13, age=75)
    MENDABLE["glucose"](older).to_csv(path := tmp_path / "east.csv", index=False)
    with pytest.raises(InputError, match="glucose looks like another unit"):
        adapt_model(hospitals, path, tmp_path / "east", [])
    assert not (tmp_path / "east").exists()
    card, _ = adapt_model(hospitals, path, tmp_path / "east", ["data.map.glucose.factor=18"])
    assert card.input_reference.inputs["age"].mean == pytest.approx(older.age.mean(), rel=1e-4)


def untrained(source, folder):
    schema = merge_schemas({"site": read_site(source, ReadOptions()).describe()})
    weights = build_module("mlp", schema.encoded_shape, len(schema.classes), seed=0).state_dict()
    card = Card(model="mlp", data_schema=schema, reading=ReadOptions())
    save_model(folder / "model.safetensors", weights, card)
    return folder


def write_pictures(folder, pixels):
    for number, picture in enumerate(pixels):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    pixels = np.random.default_rng(0).integers(0, 256, (20, 16, 16), dtype=np.uint8)
    return untrained(write_pictures(folder / "train", pixels), folder / "run"), pixels


@pytest.mark.parametrize("count", [1, 20])
def test_ten_bit_scans_in_sixteen_bits_stop_until_their_window_is_given(pictures, tmp_path, count):
    run, pixels = pictures
    deep = write_pictures(tmp_path / "deep", (pixels[:count] * (1023 / 255)).astype(np.uint16))
    message = stop_of(nucfl.load(run), deep)
    assert "nearly flat in 8 bits" in message
    mended = nucfl.load(run, reading=readings_in(message)[0]).predict(deep)
    true = nucfl.load(run).predict(write_pictures(tmp_path / "true", pixels[:count]))
    np.testing.assert_allclose(mended.p_a, true.p_a, atol=0.01)
    predict_file(run, deep, tmp_path / "out.csv", flags_in(message)[0][1::2])
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").p_a, mended.p_a, atol=1e-6)


def test_one_flat_scan_among_sound_ones_is_referred(pictures, tmp_path):
    run, pixels = pictures
    deep = pixels.astype(np.uint16) * 257
    deep[0] //= 64
    table = nucfl.load(run).predict(write_pictures(tmp_path, deep))
    assert table.file[table.decision == "refer"].tolist() == ["a/0.png"]


def test_pixels_on_another_scale_stop(pictures):
    run, pixels = pictures
    model = nucfl.load(run)
    for shifted in (pixels // 16, pixels * 16.0, (pixels - 128.0) / 64):
        assert "pixels are on another scale" in stop_of(model, shifted)
    assert len(model.predict(pixels // 2)) == len(model.predict(pixels[:5] // 16)) * 4
    confirmed = nucfl.load(run, reading={"data.confirm": "pixels"})
    assert len(confirmed.predict(pixels // 16)) == 20


def test_an_array_stops_on_another_scale_but_not_for_holding_one_class(tmp_path):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    np.savez(tmp_path / "digits.npz", x=x, y=y)
    model = nucfl.load(untrained(tmp_path / "digits.npz", tmp_path / "run"))
    assert sum(len(model.predict(x[y == digit])) for digit in range(10)) == len(x)
    for factor in (16, 1 / 16):
        assert "- Feature" in stop_of(model, x[:100] * factor)


@pytest.mark.parametrize("mean", [0.4, 0.7, 1.5])
def test_a_measurement_of_both_signs_is_not_taken_for_a_positive_one(tmp_path, mean):
    """The model has moments alone, which would also fit a long tail above 0."""
    rng = np.random.default_rng(0)
    old, new = (pd.DataFrame({"excess": rng.normal(mean, 1, 600)}) for _ in range(2))
    old.assign(label=np.arange(600) % 2).to_csv(tmp_path / "old.csv", index=False)
    schema = merge_schemas({"site": read_site(tmp_path / "old.csv", ReadOptions()).describe()})
    weights = build_module("linear", schema.encoded_shape, 2).state_dict()
    card = Card(model="linear", data_schema=schema, reading=ReadOptions())
    save_model(tmp_path / "model.safetensors", weights, card)
    assert set(nucfl.load(tmp_path).predict(new).reason) == {""}
    assert "excess" in stop_of(nucfl.load(tmp_path), new * 18)


def test_a_shifted_table_stops_whatever_the_study_confirmed(hospitals, tmp_path):
    weights, card = load_model(hospitals / "model.safetensors")
    card.reading = card.reading.model_copy(update={"confirm": ["age"]})
    save_model(tmp_path / "model.safetensors", weights, card)
    model, shifted = nucfl.load(tmp_path), OTHERS["age"](NEW)
    for use in (model.predict, model.explain):
        with pytest.raises(InputError, match="would be wrong"):
            use(shifted)
    for name in ("age", "*"):
        confirmed = nucfl.load(tmp_path, reading={"data.confirm": [name]})
        assert len(confirmed.predict(shifted)) == len(NEW)


def test_a_validations_own_confirm_settles_its_stop(hospitals):
    """A study of a given model compares its sites' rows under the study's options."""
    model = nucfl.load(hospitals)
    rows, schema = model.read(OTHERS["age"](NEW)), model.card.data_schema
    assert [stop.subject for stop in find_shifts(rows, schema, None, ReadOptions())] == ["age"]
    assert not find_shifts(rows, schema, None, ReadOptions(confirm=["age"]))
