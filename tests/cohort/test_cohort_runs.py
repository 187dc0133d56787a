"""The table, the flow and the list of splits in whole runs, against pandas."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from patients import floored_sites, patients, save
from sklearn.metrics import accuracy_score, log_loss

import nucfl
from nucfl.cli import main
from nucfl.report import pages, write_report
from nucfl.study.config import load_config

STUDY = {"data.label": "outcome", "model.name": "regression", "data.units": {"pressure": "mmHg"}}
STUDY |= {"data.group": "mrn"}


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(pages.Gallery, "add", lambda self, name, figure: figure and name)


def hospital(count, seed, visits=1):
    table, rng = patients(count, seed, visits), np.random.default_rng(seed)
    table.loc[rng.random(len(table)) < 0.2, "creatinine"] = np.nan
    table.insert(4, "smoker", (rng.random(len(table)) < 0.3) * 1)
    return table


def assert_equals_pandas(group, table):
    assert (group["rows"], group["people"]) == (len(table), table.mrn.nunique())
    assert group["outcome"] in ({}, table.outcome.value_counts().to_dict())
    for name in ("age", "pressure", "creatinine"):
        own = group["inputs"][name]
        assert (own["mean"], own["sd"]) == pytest.approx((table[name].mean(), table[name].std()))
        assert own["missing"] == table[name].isna().sum()
    for name in ("ward", "smoker"):
        assert group["inputs"][name]["counts"] == table[name].astype(str).value_counts().to_dict()


def launch(sites, out, **changes):
    config = load_config(STUDY | {"data.sites": list(map(str, sites.paths.values()))} | changes)
    return sites.launch(config, out).summary.model_dump()


@pytest.mark.slow
@pytest.mark.parametrize(("visits", "masks"), [(1, "updates"), (3, False), (2, True)])
def test_the_table_equals_pandas(tmp_path, visits, masks):
    tables = {name: hospital(500, seed, visits) for seed, name in enumerate("abcd")}
    config = STUDY | {"data.sites": save(tmp_path, **tables), "privacy.secure_aggregation": masks}
    config |= {"decision.coverage": 0.8, "data.holdout": 0.3}
    external = {} if masks is True else {"d": tables.pop("d")}
    out = tmp_path / "run"
    cohort = nucfl.run(config | {"evaluation.external": list(external)}, out, "inline")["cohort"]
    whole = pd.concat(tables.values())
    assert_equals_pandas(cohort["overall"], whole)
    for name, rows in whole.groupby("outcome"):
        assert_equals_pandas(cohort["by_outcome"][name], rows)
    assert list(cohort["sites"]) == ([] if masks is True else list(tables))
    for name, group in (cohort["sites"] | cohort["external"]).items():
        assert_equals_pandas(group, (tables | external)[name])
    assert cohort["external"].keys() == external.keys()
    assert cohort["inputs"]["pressure"] == {"kind": "number", "unit": "mmHg"}

    went = pd.read_csv(out / "splits.csv").query("site in @tables")
    assert list(went) == ["site", "row", "split"] and went.row.tolist() == list(whole.index + 1)
    went["mrn"] = whole.mrn.to_numpy()
    went["is_event"] = (whole.outcome == "well").to_numpy()
    for split, rows in went.groupby("split"):
        found = cohort["overall"]["flow"][split]
        assert list(found.values()) == [len(rows), rows.mrn.nunique(), rows.is_event.sum()]
    with (out / "tables/cohort.csv").open(encoding="utf-8-sig") as file:
        lines = {line[0]: line[1] for line in csv.reader(file)}
    mean, sd = whole.pressure.mean(), whole.pressure.std()
    assert lines["pressure (mmHg), mean (SD)"] == f"{mean:.1f} ({sd:.1f})"
    assert lines["smoker = 1"] == f"{whole.smoker.sum():,} ({whole.smoker.mean():.1%})"


def test_a_real_site_keeps_its_table_and_the_rows_that_give_its_metrics(tmp_path, capsys):
    tables = {"a": hospital(600, 0), "b": hospital(600, 1)}
    tables["a"].loc[:1, "ward"] = "annex"
    sites = floored_sites(paths := save(tmp_path, **tables), tmp_path / "state")
    sites.start("a", out=tmp_path / "own", min_rows=5)
    # With no masked sum, the overall column is the sum of the sites'.
    cohort = launch(sites, tmp_path / "run")["cohort"]
    assert cohort["overall"]["inputs"]["age"]["sd"] == pytest.approx(pd.concat(tables).age.std())
    assert cohort["overall"]["inputs"]["ward"]["other"] is None
    assert "annex" not in json.dumps(cohort) and "table of the cohort" in "".join(sites.logs["a"])

    own = json.loads((tmp_path / "own/site.json").read_text())
    assert_equals_pandas(own["cohort"]["overall"], tables["a"])
    assert "ward = annex" in (tmp_path / "own/tables/cohort.csv").read_text("utf-8")
    went = pd.read_csv(tmp_path / "own/splits.csv")
    assert list(went) == ["site", "row", "split"] and set(went.site) == {"a"}
    assert went.row.tolist() == list(range(1, 601)) and "splits" not in own
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(tmp_path / "own"), paths[0], "--out", str(tmp_path / "p.csv")])
    tested = pd.read_csv(tmp_path / "p.csv").merge(went.query("split == 'test'"), on="row")
    loss = log_loss(tested.outcome == "well", tested.p_well)
    assert (len(tested), loss) == pytest.approx([own["own"]["raw"][k] for k in ("count", "nll")])
    assert not (tmp_path / "run/splits.csv").exists()


@pytest.mark.slow
def test_the_server_is_not_told_whom_the_guard_or_the_limit_left_out(tmp_path):
    tables = {"a": hospital(400, 0), "b": hospital(400, 1)}
    changes = {"privacy.secure_aggregation": "updates", "data.limit": 399}
    tables["a"] = tables["a"][:399]
    launch(floored_sites(save(tmp_path, **tables), tmp_path / "state"), tmp_path / "1", **changes)
    tables["a"] = tables["a"][1:]  # one patient withdraws
    sites = floored_sites(save(tmp_path, **tables), tmp_path / "state")
    for name in "ab":
        sites.start(name, out=tmp_path / name, min_rows=5)
    cohort = launch(sites, tmp_path / "2", **changes)["cohort"]

    reasons = pd.read_csv(tmp_path / "a/splits.csv").query("split == 'guard'")
    assert len(reasons) >= 9
    assert pd.read_csv(tmp_path / "b/splits.csv").split.value_counts()["limit"] == 1
    own = json.loads((tmp_path / "a/site.json").read_text())["cohort"]["overall"]["flow"]
    assert (own["read"]["rows"], own["guard"]["rows"]) == (398, len(reasons))
    assert cohort["sites"]["a"]["rows"] == 398 - len(reasons)
    for group in (cohort["overall"], *cohort["sites"].values()):
        assert group["flow"]["read"]["rows"] is None and "guard" not in group["flow"]
    sent = [sums["values"] for request, sums in sites.answers("a") if request == "cohort-column"]
    assert sent and not np.isin(398, sent)


def test_a_simulation_lists_folds_and_the_rows_that_the_limit_left_out(tmp_path):
    table = pd.concat([hospital(150, 0).assign(at="x"), hospital(150, 1).assign(at="=y")])
    [source] = save(tmp_path, all=table)
    config = {"data.source": source, "data.site_column": "at", "data.limit": 250}
    out = tmp_path / "run"
    cohort = nucfl.run(STUDY | config | {"evaluation.folds": 3}, out, "inline")["cohort"]
    flow = {step: own["rows"] for step, own in cohort["overall"]["flow"].items()}
    assert flow == {"read": 300, "limit": 50, "train": 250}
    went = pd.read_csv(out / "splits.csv")
    assert list(went) == ["site", "row", "split", "fold"] and went.row.tolist() == [*range(1, 301)]
    assert set(went.fold.dropna()) == {1, 2, 3} and (went.split == "limit").sum() == 50
    used = (went.split == "train").to_numpy()
    assert went.site[used].tolist() == table["at"][used].replace("=y", "'=y").tolist()


@pytest.mark.parametrize("strategy", ["fedavg", "centralised"])
def test_the_listed_test_rows_give_the_reports_metrics(tmp_path, strategy):
    tables = {"a": hospital(400, 0), "b": hospital(300, 1)}
    config = STUDY | {"data.sites": save(tmp_path, **tables), "data.limit": 350}
    config |= {"model.name": "linear", "rounds": 2, "strategy.name": strategy}
    summary = nucfl.run(config | {"privacy.min_rows": 1}, tmp_path / "run", "inline")
    went = pd.read_csv(tmp_path / "run/splits.csv")
    assert went.query("split == 'limit'").site.tolist() == ["a"] * 50
    tested = went.query("split == 'test'").groupby("site").row
    rows = pd.concat(tables[site].iloc[own - 1] for site, own in tested)
    risks, is_well = nucfl.load(tmp_path / "run").predict_proba(rows)[:, 1], rows.outcome == "well"
    expected = len(rows), log_loss(is_well, risks), accuracy_score(is_well, risks > 0.5)
    reported = [summary["calibrated"][key] for key in ("count", "nll", "accuracy")]
    assert reported == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"data.share": "none"}, "no site consents"), ({"privacy.epsilon": 3}, "a private run")],
)
def test_the_table_gives_way_and_says_why(tmp_path, changes, words):
    config = {"rounds": 1, "data.clients": 2, "data.limit": 300, "model.name": "linear"}
    cohort = nucfl.run(config | changes, tmp_path / "run", "inline")["cohort"]
    assert cohort["overall"] is None and words in write_report(tmp_path / "run").read_text("utf-8")
    assert len(pd.read_csv(tmp_path / "run/splits.csv").query("split != 'limit'")) == 300


def test_arrays_have_an_outcome_and_a_flow_and_a_silent_site_is_named(tmp_path):
    rng = np.random.default_rng(0)
    data = {name: (rng.normal(size=(200, 3)), rng.integers(0, 3, 200)) for name in "abc"}
    config = {"rounds": 1, "model.name": "linear", "data.share": {"c": "none"}}
    cohort = nucfl.run(config, tmp_path / "run", "inline", data=data)["cohort"]
    counts = np.bincount(np.append(data["a"][1], data["b"][1])).tolist()
    assert list(cohort["overall"]["outcome"].values()) == counts and not cohort["inputs"]
    assert cohort["missing_sites"] == ["c"] and cohort["overall"]["flow"]["test"]["rows"] == 80
    assert len(pd.read_csv(tmp_path / "run/splits.csv").query("site == 'b'")) == 200
