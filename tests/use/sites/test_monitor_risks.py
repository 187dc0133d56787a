"""What `nucfl monitor` makes of a risk model's labels and inputs, with no [decision]."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from wards import ward

import nucfl
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.reference import Reference
from nucfl.evaluation.risk_histogram import sum_risks
from nucfl.evaluation.risk_metrics import measure_overall_risks
from nucfl.evaluation.spending import share_of_look
from nucfl.tasks.classification.monitored import choose_measures
from nucfl.use.monitor.checks import FALSE_ALARMS, divide_levels
from nucfl.use.monitor.history import History, Labelled, Look
from nucfl.use.monitor.labelled import find_departure


@pytest.fixture
def look(hospitals, save, command, tmp_path):
    def at(rows, *flags, site="north"):
        named = ["--site", site] if site else []
        out = tmp_path / "monitor"
        status, said = command("monitor", hospitals, save(rows), "--out", out, *named, *flags)
        found = json.loads((out / "monitor.json").read_text()) if status in (0, 3) else None
        return status, " ".join(said.split()), found

    return at


def raised(found):
    return [check["key"] for check in found["measures"] if check["alarm"]]


def test_the_measures_are_those_of_other_libraries(look, hospitals, tmp_path):
    first, second = ward(600, 11), ward(600, 12)
    assert look(first)[0] == 0
    status, said, found = look(second)
    assert status == 0 and "Observed / expected" in said and "No input has measurably moved" in said
    model, checks = nucfl.load(hospitals, "north"), {c["key"]: c for c in found["measures"]}
    risks = [model.predict_proba(rows)[:, 1] for rows in (first, second)]
    for scope, p, y in (
        ("this_look", risks[1], second.outcome),
        ("so_far", np.concatenate(risks), np.append(first.outcome, second.outcome)),
    ):
        slope = sm.Logit(np.asarray(y), sm.add_constant(logit(p))).fit(disp=0).params[1]
        right = {"observed_to_expected": y.sum() / p.sum(), "slope": slope}
        for key, value in (right | {"auroc": roc_auc_score(y, p)}).items():
            assert checks[key][scope]["value"] == pytest.approx(value, abs=2e-3)
    assert (tmp_path / "monitor" / "plots" / "auroc.svg").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "key", "words"),
    [
        (lambda y, rng: y * (rng.random(len(y)) < 0.5), "observed_to_expected", "too high"),
        (lambda y, rng: y | (rng.random(len(y)) < 0.6), "observed_to_expected", "too low"),
        (lambda y, rng: rng.permutation(y), "auroc", "apart less well"),
    ],
)
def test_changed_outcomes_raise_an_alarm(look, change, key, words):
    rows = ward(1000, 13)
    rows["outcome"] = change(rows.outcome.to_numpy(), np.random.default_rng(0))
    status, said, found = look(rows)
    assert status == 3 and key in raised(found) and words in said
    assert not found["inputs"]["alarm"] and not found["outputs"]["alarm"]


def test_wrong_labels_raise_an_alarm_among_three_classes(finished, draw, save, command):
    rows = draw(1, 300)
    turned = rows.label.map({"cold": "flu", "flu": "well", "well": "cold"})
    status, said = command("monitor", finished(), save(rows.assign(label=turned)))
    assert status == 3 and "wrong more often" in said


def test_labels_under_another_heading_are_not_passed_over(look):
    rows = ward(200, 14).rename(columns={"outcome": "died"})
    status, said, _ = look(rows)
    assert status == 2 and "--set data.label=died" in said
    assert look(rows, "--set", "data.label=died")[2]["measured_rows"] == 200


def test_without_labels_the_columns_that_moved_are_named(look):
    rows = ward(600, 15).drop(columns="outcome")
    status, said, found = look(
        rows.assign(pulse=rows.pulse + 14, bili=rows.bili.where(rows.age > 57))
    )
    moved = {each["name"]: each["moved"] for each in found["inputs"]["inputs"] if each["moved"]}
    assert status == 3 and moved == {"pulse": ["level"], "bili": ["gaps"]}
    assert "have moved from this site's own rows: pulse, bili" in said


def test_one_sites_rows_are_no_alarm_for_the_federations_model(look):
    status, said, _ = look(ward(2000, 16, age=72), site=None)
    assert status == 0 and "have moved from the training rows: age" in said


def test_a_misread_file_raises_an_alarm_and_counts_only_once_it_is_mended(look, tmp_path):
    rows = ward(400, 17).assign(glucose=lambda own: (own.glucose / 18).round(2))
    status, said, _ = look(rows, site=None)
    assert status == 3 and "glucose looks like another unit" in said
    assert "data.map.glucose.factor" in (tmp_path / "monitor" / "report.html").read_text()
    status, _, found = look(rows, "--set", "data.map.glucose.factor=18", site=None)
    assert (status, found["rows_so_far"]) == (0, 400)


class Stream:
    """Right risks of 25% on average, with a holdout and then looks at them."""

    def __init__(self, seed, holdout):
        self.rng, self.history = np.random.default_rng(seed), History()
        clinical = measure_overall_risks(sum_risks(*self.draw(holdout)), "yes", named=False)
        raw = {"count": holdout, "accuracy": 0.5, "confidence": 0.5}
        self.measures = choose_measures(Reference.of(Metrics(raw=raw, clinical=clinical)), 2, None)

    def draw(self, count):
        risks = expit(self.rng.normal(-1.45, 1.3, count))
        return risks, self.rng.random(count) < risks

    def alarms(self, risks, events):
        keys, history = self.rng.integers(2**63, size=len(risks)), self.history
        rows = Labelled(keys, keys, keys, np.column_stack([risks, events]), keys)
        history.count(rows, np.ones(len(keys), bool), np.full(len(keys), -1), takes_over=False)
        history.add(Look(time="", file="", rows=len(keys), repeats=0, counts={}), keys)
        level = divide_levels(0)[0] / len(self.measures)
        return any(find_departure(measure, history, level) for measure in self.measures)


@pytest.mark.slow
def test_halved_cases_are_found_and_twelve_good_looks_are_not():
    found, false = [], []
    for seed in range(5000, 5040):
        stream = Stream(seed, 500)
        risks, events = stream.draw(1000)
        found.append(stream.alarms(risks, events & (stream.rng.random(1000) < 0.5)))
        stream = Stream(seed, 100)
        false.append(any(stream.alarms(*stream.draw(300)) for _ in range(12)))
    assert np.mean(found) >= 0.95 and np.mean(false) <= 0.05


def test_all_looks_together_spend_five_percent():
    assert FALSE_ALARMS * sum(map(share_of_look, range(1, 10**5))) == pytest.approx(0.05, rel=1e-3)
