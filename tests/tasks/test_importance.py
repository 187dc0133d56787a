"""The inputs' importance: what it measures, and what its sums keep to themselves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from patients import STUDY, patients, save

import nucfl
from nucfl.calibration.calibrator import Calibrator
from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.schema import Schema
from nucfl.report import write_report
from nucfl.runs.model import read_simulated_sites, read_site_summary
from nucfl.tasks.classification.explanation.importance import CommonestCategories, MeanShares
from nucfl.tasks.inputs import InputRows
from nucfl.use.adapt import adapt_model


@pytest.fixture
def base(tmp_path):
    tables = {
        name: patients(count, count) for name, count in zip("abc", (300, 200, 150), strict=True)
    }
    for table in tables.values():
        table.loc[::2, "ward"] = "west"
    return STUDY | {"rounds": 3, "data": STUDY["data"] | {"sites": save(tmp_path, **tables)}}


@pytest.mark.slow
def test_the_run_and_each_site_report_the_mean_size_of_the_shares(run, base, real_sites, tmp_path):
    sites = real_sites()
    sites.start("a", out=tmp_path / "own", min_rows=5)
    for name in "bc":
        sites.start(name, min_rows=5)
    done = run({"privacy.secure_aggregation": "updates"}, engine=sites)
    tables = [pd.read_csv(path) for path in base["data"]["sites"]]
    own = read_site_summary(tmp_path / "own")
    adapted = adapt_model(
        done.path, sites.paths["b"], tmp_path / "adapted", ["data.confirm=training_rows"]
    )[1]
    for folder, rows, importance in (
        (done.path, pd.concat(tables), done.summary["importance"]),
        (tmp_path / "own", tables[0], own.importance.model_dump()),
        (tmp_path / "adapted", tables[1], adapted.importance.model_dump()),
    ):
        sizes = nucfl.load(folder).explain(rows).filter(like="share_").abs().mean()
        expected = {name.removeprefix("share_"): size for name, size in sizes.items()}
        assert importance["inputs"] == pytest.approx(expected, rel=0.12)
        assert next(iter(importance["inputs"])) == "age" and importance["outcome"] == "well"
        assert importance["baseline"]["ward"] == "west"
    assert "mean share of the risk, over at least 5 people" in str(sites.logs["a"])
    page = (tmp_path / "own" / "report.html").read_text()
    assert "Which inputs matter" in page and "a regression on this site" in page
    assert "<bdi>creatinine</bdi>" in write_report(done.path).read_text()


PRIVATE = {
    "privacy.epsilon": 3,
    "data.ignore": ["mrn", "ward"],
    "data.classes": ["ill", "well"],
    "data.bounds": {"*": [0, 250]},
}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"data.share": "none"}, PRIVATE])
def test_a_run_that_may_not_ask_has_none_and_can_still_explain(run, base, changes):
    done = run(changes | {"rounds": 1})
    assert done.summary["importance"] is None
    assert "share of the risk" not in str(done.summary) and "commonest" not in str(done.summary)
    assert all(own.summary.importance is None for own in read_simulated_sites(done.path).values())
    assert nucfl.load(done.path).explain(base["data"]["sites"][0]).attrs["exact"]


@pytest.mark.slow
def test_masks_change_nothing(run):
    plain, masked = (run({"privacy.secure_aggregation": on, "rounds": 1}) for on in (False, True))
    expected = plain.summary["importance"]["inputs"]
    assert masked.summary["importance"]["inputs"] == pytest.approx(expected, rel=0.04)


SCHEMA = Schema(
    kind="table",
    shape=(2,),
    classes=["no", "yes"],
    columns=[Column(name="dose", kind="number"), Column.of("ward", list("abcdefgh"))],
    rows=1000,
    moments=[Moments(count=900, mean=1, squares=900), Moments(withheld=1000)],
)


@dataclass
class Site:
    dose: np.ndarray
    ward: np.ndarray
    people: np.ndarray | None = None
    blanked: np.ndarray | None = None
    floor: int = 5

    def table(self):
        def predict(raw):
            dose, ward = np.nan_to_num(raw, nan=-1).T.astype(float)
            return np.column_stack([0 * dose, 0.01 * dose * (2 + ward) + ward])

        raw = np.column_stack([self.dose, self.ward]).astype("f4")
        return InputRows(SCHEMA, raw, predict, self.people, self.blanked)

    def answers(self):
        shares = MeanShares(calibrator=Calibrator(), columns=2, commonest={}, outcome=1)
        sums = shares.compute(self) | CommonestCategories(categories=8).compute(self)
        return {name: array.tolist() for name, array in sums.items()}


USUAL = {
    "nobody else has a value": np.full(40, np.nan),
    "all others have 0": np.zeros(40),
    "all others have 0 or 1": np.arange(40.0) % 2,
}


@pytest.mark.parametrize("usual", USUAL)
@pytest.mark.parametrize("holders, visits", [(1, 1), (9, 1), (1, 30)])
def test_what_a_few_people_hold_moves_no_answer(usual, holders, visits):
    def answer(dose, ward, floor):
        doses, wards = USUAL[usual].copy(), np.zeros(40)
        doses[:holders], wards[:holders] = dose, ward
        people = np.repeat(np.arange(40), [visits] + [1] * 39)
        return Site(doses[people], wards[people], people, floor=floor).answers()

    assert answer(30, 3, 5) == answer(70, 6, 5)
    assert answer(30, 3, 1) != answer(70, 6, 1)


def test_an_outlier_a_rare_class_and_a_lone_category_do_not_show():
    doses, wards = np.random.default_rng(0).normal(size=40), np.zeros(40)
    first, second = (Site(np.append(far, doses[1:]), wards).answers() for far in (500, 5000))
    assert first == second
    blanked = np.arange(40) < 2
    first, second = (
        Site(np.where(blanked, dose, doses), wards, blanked=blanked).answers() for dose in (0, 3)
    )
    assert first == second
    first, second = (Site(doses[:12], np.arange(12) % 4 + shift).answers() for shift in (0, 4))
    assert first == second and not any(first["votes"])
    assert Site(doses[:9], wards[:9]).answers()["sums"] == [0, 0]
