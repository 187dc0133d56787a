"""A model of another outcome, or with other inputs, never takes the place of the one in use."""

import numpy as np
import pytest
from patients import STUDY, patients, save

import nucfl
from nucfl.config.data import ReadOptions
from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.schema import Schema
from nucfl.errors import RunError
from nucfl.models.building import build_module
from nucfl.runs.model import Card, SiteSummary
from nucfl.tasks.identity import identify
from nucfl.use.adapt import choose_place, keeping_model, write_site_folder
from nucfl.use.adapt.trained import TrainingRows


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("nucfl.use.adapt.folder.write_report", lambda *_, **__: None)


def deliver(out, seed=0, classes=("no", "yes"), inputs=("age", "sbp"), positive=None, **reading):
    schema = Schema(
        kind="table",
        shape=(len(inputs),),
        classes=list(classes),
        columns=[Column(name=name, kind="number") for name in inputs],
        rows=100,
        moments=[Moments(count=100, mean=1, squares=100)] * len(inputs),
    )
    weights = build_module("linear", schema.encoded_shape, len(classes)).state_dict()
    weights = {name: tensor + seed for name, tensor in weights.items()}
    options = ReadOptions.model_validate({"label": "died", **reading})
    card = Card(model="linear", data_schema=schema, reading=options, site="a", positive=positive)
    card = identify(card, weights)
    summary = SiteSummary(site="a", classes=schema.classes, basis="member", rows={}, class_mix=[])
    write_site_folder(place := choose_place(out, card), weights, card, summary)
    return place


def id_of(folder):
    return nucfl.load(folder).card.identity.model_id


CUT = {"died": {"from": "days", "values": {"(, 30]": "yes", "(30, )": "no"}}}


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"label": "diabetes"}),
        ({}, {"label": "../../\x1b[2J 死亡 =A1"}),
        ({}, {"classes": ("alive", "dead")}),
        ({}, {"positive": 0}),
        ({"label_map": {"1": "yes", "2": "no"}}, {"label_map": {"1": "yes", "2": "yes"}}),
        ({"map": CUT}, {"map": {"died": CUT["died"] | {"values": {"(, 9]": "yes"}}}}),
        ({"map": CUT}, {"map": {"died": CUT["died"] | {"from": "days_to_stroke"}}}),
        ({}, {"inputs": ("age", "sbp", "lactate")}),
        ({"units": {"age": "years"}}, {"units": {"age": "months"}}),
        ({}, {"map": {"sbp": {"from": "pressure"}}}),
    ],
)
def test_another_model_goes_inside_and_stays_there(tmp_path, first, second):
    out = tmp_path / "own"
    assert deliver(out, **first) == out
    before = id_of(out)
    inner = deliver(out, **second)
    assert inner.parent == out and inner.name.isascii() and inner.name.replace("-", "").isalnum()
    older = id_of(inner)
    assert deliver(out, **second) == inner and not (inner / "earlier-1").exists()
    assert deliver(out, seed=1, **second) == inner
    assert id_of(inner / "earlier-1") == older != id_of(inner)
    assert id_of(out) == before and not (out / "earlier-1").exists()
    assert deliver(out, seed=1, **first) == out


@pytest.mark.parametrize(
    "changes",
    [
        {"label": "Died", "positive": 1, "label_map": {"Yes": "yes"}},
        {"inputs": ("sbp",), "units": {"sbp": "mmHg"}},
        {"inputs": ("age", "sbp", "lactate"), "map": {"lactate": {"from": ""}}},
    ],
)
def test_a_model_that_serves_the_same_files_replaces_the_earlier_one(tmp_path, changes):
    out = deliver(tmp_path / "own")
    before = id_of(out)
    own = ["monitor/monitor.json", "splits.csv", "plots/ece.svg"]
    for path in (out / name for name in [*own, "mine.csv"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("of the first")
    assert deliver(out, seed=1, **changes) == out and id_of(out / "earlier-1") == before
    assert all((out / "earlier-1" / name).exists() and not (out / name).exists() for name in own)
    assert (out / "mine.csv").exists()


@pytest.fixture
def base(tmp_path):
    tables = {name: patients(150, seed) for seed, name in enumerate("ab")}
    return STUDY | {"data": STUDY["data"] | {"sites": save(tmp_path, **tables)}}


def test_a_second_study_at_a_real_site_and_adapt_say_where_its_model_went(
    run, real_sites, command, tmp_path, caplog
):
    sites, out = real_sites(), tmp_path / "own"
    sites.start("a", out)
    run(engine=sites)
    before = (out / "model.safetensors").read_bytes()
    second = run({"data.label": "ward", "data.ignore": ["mrn", "outcome"]}, engine=sites)
    [inner] = out.glob("ward-west-*")
    assert f"of outcome = well. This model, of ward = west, goes into {inner}." in caplog.text
    assert nucfl.load(inner).card.identity.federation_model_id == id_of(second.path)

    [new] = save(tmp_path, new=patients(60, 7))
    status, said = command("adapt", second.path, new, "--out", out)
    assert status == 0 and f"Model:  {inner}" in said and nucfl.load(inner).card.site == "new"
    assert (out / "model.safetensors").read_bytes() == before

    # The record of the training rows has moved with the earlier model, and is in the site's home.
    [copy] = save(tmp_path, copy=patients(150, 0)[::-1][:100])
    for source in (inner, second.path / "model.safetensors"):
        (second.path / "config.toml").unlink(missing_ok=True)
        status, said = command("adapt", source, copy, "--out", tmp_path / "other")
        assert status == 2 and "was trained on" in said


PRIVATE = {
    "privacy.epsilon": 2,
    "data.classes": ["ill", "well"],
    "data.bounds": {"*": [0, 200]},
    "data.categories": {"ward": ["east", "west"]},
}


@pytest.mark.parametrize("changes", [{}, PRIVATE])
def test_a_site_whose_own_fit_fails_ends_with_an_error(
    run, real_sites, tmp_path, monkeypatch, changes
):
    monkeypatch.setattr("nucfl.calibration.site_correction.choose_correction", lambda *_: 1 / 0)
    sites, results = real_sites(), []
    with (
        pytest.raises(RunError, match=r"did not get its model.*ZeroDivisionError"),
        keeping_model(deliver(tmp_path / "own"), sites.paths["a"]) as keeper,
    ):
        sites.sites["a"]._keep = keeper
        results.append(run(changes, engine=sites))
    assert ("a" in results[0].summary["undelivered"]) == (not changes)


def test_a_site_that_ends_with_no_model_fails_unless_it_has_one_from_before(tmp_path, caplog):
    with pytest.raises(RunError, match="holds no model"), keeping_model(tmp_path / "own", tmp_path):
        pass
    with keeping_model(deliver(tmp_path / "own"), tmp_path):
        pass
    assert "has written no model since it started" in caplog.text


def test_adapt_refuses_a_simulations_training_rows_in_any_form(run, command, tmp_path):
    [external] = save(tmp_path, c=patients(80, 2))
    sites = [str(tmp_path / f"{name}.csv") for name in "abc"]
    done, rows = run({"data.sites": sites, "evaluation.external": ["c"]}), patients(150, 0)
    own = tmp_path / "own"
    assert command("adapt", done.path, external, "--out", own)[0] == 0

    rows.iloc[::-1, ::-1].to_csv(tmp_path / "saved.csv", sep=";", decimal=",", index=False)
    grown = patients(400, 5)
    grown.iloc[:100] = rows[:100]
    copies = save(tmp_path, grown=grown, part=rows[:40], blind=rows.drop(columns="outcome"))
    for path in (*copies, tmp_path / "saved.csv"):
        status, said = command("adapt", own, path, "--out", tmp_path / "refused")
        assert status == 2 and "was trained on" in said and not (tmp_path / "refused").exists()

    confirmed = command("adapt", own, sites[0], "--out", own, "--set=data.confirm=training_rows")
    assert confirmed[0] == 0 and "too good to be true" in confirmed[1]
    assert command("adapt", own, sites[1], "--out", own)[0] == 2


@pytest.mark.parametrize("patterns", [8, 300, 3000, 10**12])
def test_rows_that_match_by_chance_are_not_taken_for_training_rows(patterns):

    for rng in map(np.random.default_rng, range(20)):
        old, new = (patterns * rng.random((2, 1000)) ** 2).astype(np.int64)
        known = TrainingRows(np.sort(old[:700]), np.sort(old[700:]))
        assert known.count_in(new) == known.count_in(new[:50]) == 0
        assert known.count_in(rng.permutation(old)) >= 700
