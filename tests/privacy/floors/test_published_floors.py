"""A run on sites' own files publishes no figure about fewer than 10 people."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import nucfl
from nucfl.report import write_report
from nucfl.runs.model import read_simulated_sites
from nucfl.use.adapt import adapt_model
from nucfl.use.monitor import monitor_file
from nucfl.use.predict.output import predict_file

# Each of these keys holds a number of people or rows that some figure describes.
COUNTS = {"count", "rows", "people", "examples", "predicted", "class_rows", "class_mix_rows"}
COUNTS |= {"changed_predictions", "held_out", "held_out_low", "cases"}
EVERYTHING = {
    "evaluation": {"positive": "b", "subgroups": ["sex", "origin"]},
    "decision": {"coverage": 0.8, "per_class": True, "sensitivity": 0.6, "max_error": 0.35},
}


def find_counts(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_counts(inner, (*path, key))
    elif isinstance(value, int | float) and COUNTS & set(path):
        yield path, value


def read_published(run):
    card = nucfl.load(run.path).card.model_dump(mode="json", exclude={"data_schema", "reading"})
    files = {name: (run.path / name).read_text() for name in ("summary.json", "sites.json")}
    return {"card": card, "rounds": run.history} | {k: json.loads(v) for k, v in files.items()}


def find_small(published, floor=10):
    return [(path, count) for path, count in find_counts(published) if 0 < count < floor]


def smallest_gap(places):
    return min(abs(a - b) for a, b in combinations({round(place) for place in places}, 2))


@pytest.mark.slow
@pytest.mark.parametrize("classes, changes", [(2, {}), (2, EVERYTHING), (3, EVERYTHING)])
def test_nothing_that_is_published_counts_from_one_to_nine(run, clinics, classes, changes):
    result = run({"data.sites": clinics([420, 300, 90, 35, 12, 6], classes), **changes})
    published = read_published(result)
    assert find_small(published) == [] and len(list(find_counts(published))) > 80
    summary = published["summary.json"]
    for stage in ("raw", "calibrated"):
        assert sum(summary[stage]["bins"]["count"]) == summary[stage]["count"]
        assert smallest_gap([0, *summary[stage]["risk_curve"]["accepted"]]) >= 10
    # A site of 7 test rows is in the total, so another is withheld with it.
    assert [name for name, site in summary["sites"].items() if site["withheld"]] == ["s02", "s03"]
    assert published["sites.json"]["sites"]["s02"]["summary"]["own"] is None
    assert not any("bins" in (site["raw"] or {}) for site in summary["sites"].values())
    assert "describes fewer than 10 people" in write_report(result.path).read_text()


def test_the_same_run_without_a_floor_would_publish_single_people(run, clinics):
    exact = run({"data.sites": clinics([420, 300, 90, 35, 12, 6]), "privacy.min_rows": 1})
    assert 1 in dict(find_small(read_published(exact))).values()


def test_a_study_can_raise_the_floor(run, clinics):
    result = run({"data.sites": clinics([900, 700, 110]), "privacy.min_rows": 25, **EVERYTHING})
    assert find_small(read_published(result), 25) == [] and result.summary["clinical"]["curve"]


def test_no_two_tables_of_risks_differ_by_a_small_cell(run, clinics):
    clinical = run({"data.sites": clinics([700, 600]), **EVERYTHING}).summary["clinical"]
    rows, points = clinical["rows"], clinical["thresholds"]
    below = [rows * (1 - point["flagged"]) for point in points]
    bands = np.cumsum([band["rows"] for band in clinical["curve"]])
    assert len(points) > 5 and len(bands) > 5 and smallest_gap([0, *below, *bands]) >= 10
    for places in (clinical["sites"], clinical["subgroups"]["sex"]):
        for own in places.values():
            listed = {point["threshold"]: point["flagged"] for point in own["thresholds"]}
            assert listed and listed.keys() <= {point["threshold"] for point in points}
            assert smallest_gap(own["rows"] * np.array([0, 1, *listed.values()])) >= 10


def test_a_test_split_of_one_patient_is_not_measured(run, clinics):
    summary = run({"data.sites": clinics([250, 250]), "data.test": 0.004}).summary
    assert summary["raw"] is summary["clinical"] is None
    assert all(site["raw"] is None for site in summary["sites"].values())


@pytest.mark.slow
def test_a_site_with_three_of_an_outcome_is_withheld_whole_but_its_fault_is_told(run, clinics):
    paths = clinics([600, 500, 400, 185])
    frame = pd.read_csv(paths[-1])
    frame.assign(label=np.where(frame.index % 12, "b", "a")).to_csv(paths[-1], index=False)
    result = run({"data.sites": paths, "evaluation.positive": "b"})
    sites = result.summary["clinical"]["sites"]
    assert [name for name, own in sites.items() if own is None] == ["s02", "s03"]
    assert "At s03, whose figures are withheld, the predicted risk is too low." in str(
        result.summary["notes"]
    )
    own = {name: site.summary.own for name, site in read_simulated_sites(result.path).items()}
    assert [name for name in sorted(own) if own[name].clinical] == ["s00", "s01"]
    assert "of 37<" not in write_report(result.path).read_text()


def test_people_are_counted_and_not_their_rows(run, clinics):
    changes = {"data.sites": clinics([30], visits=12), "data.group": "patient", "data.test": 0.25}
    exact = run({**changes, "data.ignore": ["origin"], "privacy.min_rows": 1}).summary
    floored = run({**changes, "data.ignore": ["origin"]})
    assert exact["raw"]["count"] > 25 and floored.summary["raw"] is None
    assert "fewer than 10 people are behind" in str(floored.summary["notes"])
    assert floored.history[0]["metrics"] is None


def test_a_tiny_site_still_trains_and_keeps_its_own_figures(run, clinics):
    result = run({"data.sites": clinics([200, 150, 4])})
    clients = result.history[-1]["clients"]
    assert clients["s02"] == {"examples": None, "beta": None} and clients["s00"]["loss"] > 0
    assert not result.history[-1]["left_out"]


@pytest.mark.slow
def test_every_command_works_on_the_published_models(run, clinics, tmp_path):
    result = run({"data.sites": clinics([500, 300, 60, 12]), "decision.coverage": 0.6})
    [new] = map(type(tmp_path), clinics([150], seed=1))
    assert read_simulated_sites(result.path)["s02"].summary.borrowed == ["sets"]
    for site in (None, "s00", "s02"):
        predict_file(result.path, new, tmp_path / f"of-{site}.csv", site=site)
        assert pd.read_csv(tmp_path / f"of-{site}.csv")["set"].notna().any()
        findings, _ = monitor_file(result.path, new, None, site, [])
        assert findings.outputs and not findings.outputs.alarm
    assert findings.guarantees  # those of the federation, whose thresholds it borrowed
    card, _ = adapt_model(result.path, new, tmp_path / "adapted", [])
    assert card.has_sets and card.held_out and card.held_out_low is None
    pd.read_csv(new).eval("u = u + 1.5").to_csv(new, index=False)
    assert monitor_file(result.path, new, tmp_path / "later", None, [])[0].outputs.differs


def test_sites_of_one_block_report_a_model_that_is_always_right(run, tmp_path):
    rng, paths = np.random.default_rng(0), [tmp_path / f"s{n}.csv" for n in range(6)]
    for path in paths:
        labels = rng.permutation(np.arange(45) % 2)
        rows = np.column_stack([8 * labels + rng.normal(size=45), labels])
        np.savetxt(path, rows, "%g", ",", header="x,label", comments="")
    data = {"sites": list(map(str, paths)), "confirm": ["x"], "ignore": []}
    study = {"data": data, "evaluation.positive": "1", "decision.coverage": 0.8}
    summary = run(study | {"model.name": "regression", "model.penalty": 1}).summary
    assert summary["raw"]["accuracy"] > 0.97 and summary["clinical"]["auroc"] is None
    assert any("AUROC has only an interval" in note for note in summary["notes"])
