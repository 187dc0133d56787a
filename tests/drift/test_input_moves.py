"""The reference of each input, and the moves that `monitor` names."""

import json

import numpy as np
import pandas as pd
import pytest
from wards import ward

import nucfl
from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.schema.merging import merge_schemas
from nucfl.drift.moves import compare_inputs
from nucfl.drift.reference import InputFigures, describe_sample, describe_site
from nucfl.drift.sample import Sample


def moved(model, table):
    card, rows = model.card, model.read(table, keep="labels")
    moves = compare_inputs(rows, card.data_schema, card.input_reference, card.reading, 0.05)
    return {move.name: move.moved for move in moves.moved}


def test_the_federations_reference_is_that_of_the_pooled_rows(hospitals):
    pooled = pd.concat(map(pd.read_csv, hospitals.parent.glob("*.csv")))
    reference = nucfl.load(hospitals).card.input_reference
    shares = pooled.unit.value_counts(normalize=True).to_dict()
    assert reference.inputs["unit"].categories == pytest.approx(shares, abs=0.03)
    bili = reference.inputs["bili"]
    below = [(pooled.bili.dropna() < cut).mean() for cut in bili.cuts[1:-1]]
    assert len(below) > 5
    assert np.cumsum(bili.shares)[:-1] == pytest.approx(below, abs=bili.hidden + 0.02)
    assert reference.sparse == ["lactate"]


@pytest.mark.parametrize("site", [None, "west"])
def test_no_published_share_is_of_fewer_than_ten_people(hospitals, site):
    for figures in nucfl.load(hospitals, site).card.input_reference.inputs.values():
        assert figures.people % 10 == 0
        for share in (*figures.shares, *figures.categories.values()):
            assert share * (figures.people + 10) >= 10


def test_a_few_peoples_values_change_nothing_that_is_published():
    names = ["a", "b", "rare"]
    with_rare, without = (
        InputFigures.of_categories(names, np.array([60.0, 40, n]), 10) for n in (9, 0)
    )
    assert with_rare == without
    x = np.sort(np.random.default_rng(0).normal(50, 10, (200, 1)), axis=0)
    schema = merge_schemas({"site": Dataset(x, np.arange(200) % 2, ["a", "b"], "x").describe()})
    references = []
    for wild in (1e4, 1e6):
        x[-3:] = wild
        references.append(describe_sample(Sample(np.arange(200), x), schema, floor=10))
    assert references[0] == references[1]
    assert references[0].inputs["0"].cuts[-1] < 80


def test_references_stay_small_with_many_sites_or_columns():
    x = np.random.default_rng(0).normal(size=(40, 5000)).astype(np.float32)
    wide = Dataset(x, np.arange(40) % 2, ["a", "b"], "x")
    schema = merge_schemas({"site": wide.describe()})
    own = describe_site([wide], schema, is_published=False)
    assert len(own.model_dump_json()) < 1.1 * len(schema.model_dump_json())
    narrow = Dataset(x[:, :30], wide.y, wide.classes, "x")
    of_many = merge_schemas({"site": narrow.describe()}).model_copy(update={"rows": 500 * 40})
    assert describe_site([narrow], of_many, is_published=True) is None


def test_a_site_is_compared_with_its_own_rows(hospitals):
    south = ward(3000, 20, age=68)
    assert moved(nucfl.load(hospitals, "south"), south) == {}
    assert moved(nucfl.load(hospitals, "north"), south) == {"age": ["level"]}


def test_each_kind_of_move_is_named_although_predict_does_not_stop(hospitals):
    model, new = nucfl.load(hospitals, "north"), ward(1000, 21)
    new = new.assign(
        glucose=new.glucose + 12,
        pulse=78 + (new.pulse - 78) / 4,
        temp=37.2 + (new.temp - 37.2) * 2,
        smoker=new.smoker.mask(new.index % 2 == 0, "yes"),
        diabetes=1 - new.diabetes,
        bili=new.bili.mask(new.index % 3 == 0),
    )
    assert len(model.predict(new)) == len(new)
    assert moved(model, new) == {
        "glucose": ["level"],
        "pulse": ["spread"],
        "temp": ["spread"],
        "smoker": ["categories"],
        "diabetes": ["level"],
        "bili": ["gaps"],
    }


def test_one_patients_many_rows_are_not_a_move(hospitals):
    new = ward(300, 22).assign(patient_id=np.arange(300))
    oldest = new.loc[[new.age.idxmax()] * 200].assign(pulse=np.arange(200) % 50 + 50)
    assert moved(nucfl.load(hospitals, "north"), pd.concat([new, oldest])) == {}


@pytest.mark.slow
@pytest.mark.parametrize("floor", [1, 10])
def test_no_unlucky_reference_keeps_alarming(hospitals, floor):
    model = nucfl.load(hospitals)
    schema, rows = model.card.data_schema, model.read(ward(12_000, 23), keep="inputs")
    alarms = 0
    for start in range(0, 2400, 60):
        reference = describe_sample(
            Sample.of(rows.take(range(start, start + 60)), schema), schema, floor
        )
        looks = [rows.take(range(3000 + start, 3040 + start)), rows.take(range(6000, 12_000))]
        alarms += any(
            compare_inputs(own, schema, reference, ReadOptions(), 0.05).moved for own in looks
        )
    assert alarms <= 2


def test_a_private_run_has_only_its_schema_and_still_stops(tmp_path):
    pytest.importorskip("opacus")
    columns = ["age", "glucose", "smoker", "outcome"]
    ward(3000, 24)[columns].to_csv(tmp_path / "all.csv", index=False)
    data = {"source": str(tmp_path / "all.csv"), "label": "outcome", "clients": 2}
    data |= {"partition": "iid", "classes": ["0", "1"], "categories": {"smoker": ["no", "yes"]}}
    data |= {"bounds": {"age": [18, 100], "glucose": [40, 400]}}
    study = {"rounds": 1, "data": data, "privacy": {"epsilon": 3}, "training": {"epochs": 1}}
    nucfl.run(study, tmp_path / "run", "inline")
    model, new = nucfl.load(tmp_path / "run"), ward(2000, 25)[columns]
    assert not model.card.input_reference.inputs
    sites = json.loads((tmp_path / "run" / "sites.json").read_text())["sites"]
    assert not any("input_reference" in own["changes"] for own in sites.values())
    assert moved(model, new) == {}
    with pytest.raises(nucfl.InputError, match="glucose looks like another unit"):
        model.predict(new.assign(glucose=new.glucose / 18))
