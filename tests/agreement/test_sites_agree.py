"""A site with another unit, coding or meaning of its labels stops the run. Honest sites do not."""

import re
import tomllib

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from real_sites import RealSites

import nucfl
from nucfl.config.data import ReadOptions
from nucfl.errors import SitesError
from nucfl.use.predict.export import export_onnx


def patients(seed, count=300):
    rng = np.random.default_rng(seed)
    ill = rng.random(count) < 0.3 + 0.1 * (seed % 3)
    return pd.DataFrame(
        {
            "glucose": rng.normal(6.5 + 2 * ill, 1).round(1),
            "weight": rng.normal(75, 13, count).round(),
            "temp": rng.normal(37.2, 0.7, count).round(1),
            "bilirubin": rng.lognormal(0, 1.1, count).round(2),
            "sex": rng.integers(0, 2, count),
            "grade": rng.integers(0, 4, count),
            "smoker": rng.choice(["never", "current"], count),
            "label": np.where(ill, "ill", "well"),
        }
    )


@pytest.fixture
def study(tmp_path):
    """The settings of a study in which `spoil` has changed the files of the sites in `odd`."""

    def write(spoil, names="xyz", odd="y", sizes=(300,) * 5, **settings):
        for seed, (name, size) in enumerate(zip(names, sizes, strict=False)):
            table = patients(seed, size)
            (spoil(table) if name in odd else table).to_csv(tmp_path / f"{name}.csv", index=False)
        sites = [str(tmp_path / f"{name}.csv") for name in names]
        return {"data.sites": sites, "model.name": "regression", **settings}

    return write


@pytest.fixture
def stop_of(run):
    def go(*arguments, **more):
        with pytest.raises(SitesError) as caught:
            run(*arguments, **more)
        return caught.value

    return go


def column(name, change):
    return lambda table: table.assign(**{name: change(table[name])})


SWAP = column("label", lambda v: v.map({"ill": "well", "well": "ill"}))
MILLIGRAMS = column("glucose", lambda v: v * 18)


@pytest.mark.parametrize("names", ["xy", "xyz"])
@pytest.mark.parametrize(
    "name, change, words",
    [
        ("glucose", lambda v: v * 18, "another unit"),
        ("temp", lambda v: v * 1.8 + 32, "another unit"),
        ("weight", lambda v: v * 2.2, "another unit"),
        ("weight", lambda v: (v - v.mean()) / v.std(), "another unit"),
        ("bilirubin", lambda v: v * 17.1, "another unit"),
        ("sex", lambda v: v + 1, "coded in another way"),
        ("sex", lambda v: 2 * v - 1, "coded in another way"),
        ("grade", lambda v: v + 1, "coded in another way"),
        ("smoker", lambda v: v.str[0], "coded in another way"),
        ("weight", lambda v: 0 * v + 999, "one value in most rows"),
        ("weight", lambda v: v.where(v.index == 7, 999), "one value in most rows"),
    ],
)
def test_the_site_and_the_column_are_named(study, stop_of, names, name, change, words):
    stop = stop_of(study(column(name, change), names, sizes=(400, 300, 300)))
    assert list(stop.by_site) == ["y"]
    assert f"Column {name} at y" in str(stop) and words in str(stop)
    assert f"data.site_map.y.{name}" in str(stop) and f'confirm = ["{name}"]' in str(stop)


def test_two_sites_of_five_in_another_unit_are_both_named(study, stop_of):
    stop = stop_of(study(MILLIGRAMS, "vwxyz", odd="wy"))
    assert list(stop.by_site) == ["w", "y"] and " at y" not in stop.by_site["w"]


def test_every_cause_is_listed_at_once(study, stop_of):
    stop = stop_of(study(lambda table: MILLIGRAMS(table).assign(sex=table["sex"] + 1)))
    assert "2 problems" in str(stop) and "it has 1, 2, and the other sites have 0, 1" in str(stop)


def test_declared_categories_with_other_codes_stop(study, stop_of):
    stop = stop_of(study(column("sex", lambda v: v + 1), **{"data.categorical": ["sex"]}))
    assert "Column sex at y looks coded" in str(stop)


def test_a_childrens_hospital_runs_once_it_is_confirmed(study, stop_of, run):
    settings = study(column("weight", lambda v: v / 4))
    assert "weight" in str(stop_of(settings))
    assert sorted(run(settings | {"data.confirm": ["Weight"]}).summary["sites"]) == [*"xyz"]


@pytest.mark.parametrize("names, size", [("xy", 200), ("xyz", 300), ("xyz", 3000)])
def test_swapped_labels_name_that_site_alone_even_if_it_is_the_largest(study, stop_of, names, size):
    stop = stop_of(study(SWAP, names, sizes=(300, size, 300)))
    assert list(stop.by_site) == ["y"] and "look swapped at y" in str(stop)
    line = re.search("as with (.*) under", str(stop))[1]
    assert tomllib.loads(line)["site_map"]["y"]["label"]["values"] == {"ill": "well", "well": "ill"}


def test_of_two_equal_sites_with_opposite_labels_one_is_named(study, stop_of, tmp_path):
    settings = study(lambda _: SWAP(patients(3)), "xy")
    assert len(stop_of(settings).by_site) == 1


@pytest.mark.parametrize(
    "size, spoil",
    [(20, column("temp", lambda v: v * 1.8 + 32)), (50, column("sex", lambda v: v + 1))],
)
def test_a_small_site_is_found_too(study, stop_of, size, spoil):
    assert list(stop_of(study(spoil, sizes=(300, size, 300))).by_site) == ["y"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [{"ill": "sick", "well": "well"}, {"ill": "case", "well": "control"}]
)
def test_labels_under_other_names_stop_unless_all_are_declared(study, stop_of, run, names):
    settings = study(column("label", lambda v: v.map(names)))
    assert "The labels at y are" in str(stop_of(settings))
    classes = sorted({*names, *names.values()})
    assert (
        run(settings | {"data.classes": classes, "model.penalty": 1}).summary["classes"] == classes
    )


def test_unlike_but_honest_sites_run_without_a_word(study, run):
    def older_men(table):
        return table.assign(weight=table["weight"] + 18, sex=1, smoker="never")

    assert run(study(older_men)).summary["notes"] == []


@pytest.mark.slow
def test_a_measurement_that_is_always_zero_at_a_site_is_missing_there(study, run, tmp_path):
    mended = run(study(column("glucose", lambda v: 0 * v)), tmp_path / "mended")
    assert "glucose is mostly 0 at y" in mended.summary["notes"][0]
    rows = pd.read_csv(tmp_path / "y.csv").drop(columns="label")
    blank = run(study(column("glucose", lambda v: np.nan * v)), tmp_path / "blank")
    expected = nucfl.load(blank.path).predict_proba(rows.assign(glucose=np.nan))
    model = nucfl.load(mended.path)
    assert model.predict_proba(rows) == pytest.approx(expected, abs=0.02)
    assert model.predict_proba(rows[:3]) == pytest.approx(expected[:3], abs=0.02)

    export_onnx(mended.path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    raw = rows.assign(smoker=rows["smoker"] == "never").to_numpy(np.float32)
    [name] = (each.name for each in session.get_inputs())
    assert session.run(None, {name: raw})[0] == pytest.approx(model.predict_proba(rows), abs=1e-5)


def test_an_external_site_and_the_servers_test_set_are_held_to_the_sites(study, stop_of, tmp_path):
    assert "Column glucose at y" in str(
        stop_of(study(MILLIGRAMS, **{"evaluation.external": ["y"]}))
    )
    SWAP(patients(9)).to_csv(test := tmp_path / "test.csv", index=False)
    stop = stop_of(study(lambda table: table, **{"data.test_source": str(test)}))
    assert "look swapped at" in str(stop) and " map.label.values" in str(stop)


@pytest.mark.parametrize("spoil", [MILLIGRAMS, SWAP])
def test_sites_judge_themselves_where_the_server_sees_only_a_total(study, stop_of, spoil):
    settings = study(spoil, "wxyz", **{"privacy.secure_aggregation": True})
    assert list(stop_of(settings).by_site) == ["y"]


def test_a_site_that_shares_no_statistics_still_judges_itself(study, stop_of):
    settings = study(MILLIGRAMS, **{"data.share": {"y": "none"}, "model.name": "linear"})
    assert "it has" not in str(stop := stop_of(settings)) and list(stop.by_site) == ["y"]


def test_a_real_sites_operator_may_confirm_its_own_column(study, stop_of, run, tmp_path):
    settings = study(MILLIGRAMS)
    sites = RealSites(settings.pop("data.sites"), tmp_path / "state")
    assert list(stop_of(settings, engine=sites).by_site) == ["y"]
    sites.start("y", own=ReadOptions(confirm=["Glucose"]))
    assert sorted(run(settings, engine=sites).summary["sites"]) == [*"xyz"]


@pytest.mark.parametrize("min_rows", [1, 5])
def test_one_file_at_two_real_sites_stops_in_any_order(study, stop_of, tmp_path, min_rows):
    settings = study(lambda _: patients(0).sample(frac=1, random_state=0).iloc[:, ::-1])
    sites = RealSites(settings.pop("data.sites"), tmp_path / "state")
    for name in "xyz":
        sites.start(name, min_rows=min_rows)
    assert "y holds the same rows as x" in str(stop_of(settings, engine=sites))


@pytest.mark.parametrize("measured", [2, 75])
def test_a_measurement_that_is_mostly_zero_at_one_site_is_missing_there(study, run, measured):
    # Ten distinct weights beside the zeros would stop the file by itself.
    spoil = column("weight", lambda v: (v // 20 * 20 + 10).where(v.index < measured, 0))
    summary = run(study(spoil)).summary
    assert "weight is mostly 0 at y" in summary["notes"][0]


@pytest.mark.parametrize("spoil", [MILLIGRAMS, SWAP])
def test_files_are_compared_before_centralised_training_pools_them(study, stop_of, spoil):
    settings = study(spoil, **{"strategy.name": "centralised", "model.name": "linear"})
    assert list(stop_of(settings).by_site) == ["y"]


def test_a_real_sites_own_file_is_no_test_set(study, stop_of, tmp_path):
    settings = study(lambda table: table, **{"posthoc.source": str(tmp_path / "y.csv")})
    sites = RealSites(settings.pop("data.sites"), tmp_path / "state")
    assert "y.csv holds the same rows as y" in str(stop_of(settings, engine=sites))


def test_a_run_that_cannot_compare_its_sites_says_so(study, run):
    settings = study(lambda table: table, **{"data.share": "none", "model.name": "linear"})
    assert "were not compared" in run(settings).summary["notes"][0]


def test_a_late_site_in_another_unit_is_left_out_and_told(study, run, tmp_path):
    settings = study(MILLIGRAMS, **{"model.name": "linear", "strategy.timeout": 0.2})
    sites = RealSites(settings.pop("data.sites"), tmp_path / "state")
    sites.offline.add("y")
    result = run(settings, engine=sites, on_round=lambda _: sites.offline.clear())
    assert sorted(result.summary["sites"]) == ["x", "z"]
    assert any(note.startswith("y cannot join") for note in result.summary["notes"])


def test_no_cell_that_leaves_a_real_site_is_under_its_floor(study, run, tmp_path):
    settings = study(lambda table: table)
    sites = RealSites(settings.pop("data.sites"), tmp_path / "state")
    for name in "xyz":
        sites.start(name, min_rows=7)
    run(settings, engine=sites)
    histograms = dict(sites.answers("x"))["profile"]["histograms"]
    assert histograms.any() and not (histograms % 7).any()
