"""A risk that the sites' files hold, validated and recalibrated with no training."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from given_patients import RISK, go, patients, write
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import nucfl
from nucfl.cli.display import show_summary
from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.runs.model import read_simulated_sites, read_site_summary
from nucfl.study.config import load_config, load_real_config
from nucfl.use.adapt import adapt_model
from nucfl.use.check import check_file

SHIFTS = {"north": 0.0, "south": -0.6, "west": 1.2}


def three_sites(rows=1500):
    return {n: patients(rows, seed, shift) for seed, (n, shift) in enumerate(SHIFTS.items())}


def fit_oracles(table):
    x, y, binomial = logit(table.score.to_numpy()), table.died.to_numpy(), sm.families.Binomial()
    return {
        "rows": len(table),
        "observed_to_expected": y.sum() / table.score.sum(),
        "slope": sm.GLM(y, sm.add_constant(x), binomial).fit().params[1],
        "intercept": sm.GLM(y, np.ones(len(y)), binomial, offset=x).fit().params[0],
        "auroc": roc_auc_score(y, x),
    }


def agrees(measured, table, within=0.004):
    expected = fit_oracles(table)
    return {key: getattr(measured, key) for key in expected} == pytest.approx(expected, abs=within)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("given"), three_sites()
    study = {**RISK, "data.sites": write(folder, tables), "evaluation.subgroups": ["sex"]}
    return folder / "run", go(study, folder / "run"), tables


def test_the_model_as_given_is_measured_on_every_row(finished):
    _, summary, tables = finished
    given = summary.given.metrics.clinical
    assert agrees(given, pd.concat(tables.values()))
    assert all(agrees(given.sites[name], table, 0.015) for name, table in tables.items())
    assert given.subgroups["sex"].keys() == {"f", "m"}
    assert not summary.notes and not summary.rounds


def test_the_recalibration_is_judged_on_other_rows_and_each_site_corrects_it(finished):
    run, summary, _ = finished
    assert summary.posthoc.rows + summary.clinical.rows == 4500
    assert summary.given.metrics.clinical.slope_interval[1] < 0.8
    assert summary.clinical.slope_interval[0] < 1 < summary.clinical.slope_interval[1]
    assert summary.clinical.sites["west"].p_value < 1e-6
    assert all(
        own.summary.own.clinical.p_value > 0.01 for own in read_simulated_sites(run).values()
    )
    new = patients(20_000, 9, SHIFTS["west"])
    risks = nucfl.load(run, site="west").predict_proba(new[["score"]])[:, 1]
    assert risks.mean() == pytest.approx(new.died.mean(), abs=0.025)


@pytest.mark.slow
def test_the_report_leads_with_the_model_as_given(finished, capsys):
    run, summary, _ = finished
    write_report(run)
    show_summary(summary, run)
    page = (run / "report.html").read_text().partition("<summary>Every setting")[0]
    assert page.index("<h2>As given, ") < page.index("<h2>After logistic recalibration")
    assert "As given, at each site" in page and "Recalibrated" in page
    for text in (page, capsys.readouterr().out):
        assert "As given" in text
        assert not [w for w in ("Trained at", "Training", " round", "β", "As trained") if w in text]


@pytest.mark.slow
def test_the_result_is_used_as_any_model_is(finished, tmp_path):
    run, summary, _ = finished
    model, scores = nucfl.load(run), np.array([0.02, 0.3, 0.9])
    expected = logit(scores) / summary.temperature + summary.posthoc.intercept
    for column in (scores, ["2%", "30 %", "90%"]):
        risks = model.predict_proba(pd.DataFrame({"score": column}))[:, 1]
        assert logit(risks) == pytest.approx(expected, abs=1e-5)
    assert model.reasons_to_refer(pd.DataFrame({"score": [0.0, None]}))[1]
    with pytest.raises(InputError, match="percents"):
        model.predict_proba(pd.DataFrame({"score": 100 * scores}))
    with pytest.raises(InputError, match="only recalibrates the risk in score"):
        model.explain(pd.DataFrame({"score": scores}))
    [path] = write(tmp_path, {"east": patients(600, 7, 2.0)})
    assert adapt_model(run, tmp_path / path, tmp_path / "east", [])[0].correction


@pytest.mark.slow
def test_without_a_holdout_every_row_is_a_test_row(tmp_path):
    tables = three_sites(500)
    summary = go({**RISK, "data.sites": write(tmp_path, tables), "data.holdout": 0}, tmp_path / "r")
    assert agrees(summary.clinical, pd.concat(tables.values()), 0.01)
    assert summary.given.metrics.clinical == summary.clinical
    assert summary.posthoc is None and not summary.notes
    west = read_simulated_sites(tmp_path / "r")["west"].summary
    assert west.is_corrected and west.own.raw["count"] == 500
    assert west.own.raw["nll"] < west.federation.raw["nll"]


def test_the_risk_is_not_changed_and_rows_without_one_are_left_out(tmp_path):
    tables = three_sites(300)
    tables["north"].loc[:3, "score"] = 0, 1, 1e-4, 0.99999
    tables["south"].loc[:24, "score"] = np.nan
    written = {name: table.copy() for name, table in tables.items()}
    written["west"]["score"] = [f"{100 * r:.6f}%".replace(".", ",") for r in tables["west"].score]
    written["north"] = written["north"].rename(columns={"score": "p"})
    study = {**RISK, "data.sites": write(tmp_path, written), "data.inputs": ["age", "later"]}
    summary = go({**study, "data.site_map.north.score.from": "p"}, tmp_path / "run")
    pooled, given = pd.concat(tables.values()).dropna(), summary.given.metrics.clinical
    assert (given.rows, given.observed) == (875, pooled.died.sum())
    assert given.expected == pytest.approx(pooled.score.sum(), abs=0.01)
    assert "south: 25 rows have no score, and are left out." in summary.notes
    assert nucfl.load(tmp_path / "run").card.data_schema.input_names == ["score"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.assign(score=100 * t.score), r"site_map\.west\.score\.factor = 0\.01"),
        (lambda t: t.assign(score=t.score / 100), r"site_map\.west\.score\.factor = 1\.0"),
        (lambda t: t.assign(score=logit(t.score)), "log-odds"),
        (lambda t: t.assign(score=(t.score * 12).round()), "a score's points"),
        (lambda t: t.assign(score=t.score.round()), "a class and not a risk"),
        (lambda t: t.assign(score=1 - t.score), 'evaluation.positive = "0"'),
        (lambda t: t.assign(score=t.score.mask(t.index < 9, -99)), r'missing = \["-99"\]'),
        (lambda t: t.assign(score=t.score.astype(object).mask(t.index < 9, "<1%")), "a limit"),
        (lambda t: t.assign(died=t.died + t.died * (t.index % 2)), "into two with data.label_map"),
    ],
)
@pytest.mark.parametrize("is_one_file", [False, True])
def test_what_is_no_risk_of_the_outcome_stops(tmp_path, change, words, is_one_file):
    tables = three_sites(300)
    tables["west"] = change(tables["west"])
    data = {"data.sites": write(tmp_path, tables)}
    if is_one_file:
        whole = pd.concat(table.assign(place=name) for name, table in tables.items())
        data = {"data.source": write(tmp_path, {"all": whole})[0], "data.site_column": "place"}
    with pytest.raises(InputError, match=words):
        go({**RISK, **data}, tmp_path / "run")


@pytest.mark.slow
def test_the_risk_of_the_first_class_and_guarantees(tmp_path):
    tables = {name: t.assign(died=1 - t.died) for name, t in three_sites(800).items()}
    study = {**RISK, "data.sites": write(tmp_path, tables), "evaluation.positive": "0"}
    summary = go({**study, "decision.sensitivity": 0.8}, tmp_path / "run")
    assert summary.given.metrics.clinical.auroc > 0.7
    assert summary.clinical.at_threshold.sensitivity > 0.8


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"privacy.epsilon": 1}, "no noised form"),
        ({"evaluation.folds": 5}, "every row is a test row"),
        ({"model.risk_column": None}, "needs model.risk_column"),
        ({"model.name": "auto"}, 'is for model.name = "given"'),
        ({"data.holdout": 0.6, "data.test": 0.6}, "at most 1"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(changes, words):
    with pytest.raises(InputError, match=words):
        load_config({**RISK, **changes})


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["updates", True])
def test_real_sites_give_the_same_figures_and_keep_their_own(tmp_path, real_sites, masks):
    tables = three_sites(300)
    tables["south"].loc[:24, "score"] = np.nan
    paths = write(tmp_path, tables)
    simulated = go(
        {**RISK, "data.sites": paths, "privacy.secure_aggregation": masks}, tmp_path / "s"
    )
    given = simulated.given.metrics.clinical
    assert agrees(given, pd.concat(tables.values()).dropna(), 0.02)
    if masks is True:
        assert not given.sites
        return
    sites = real_sites(paths)
    for name in tables:
        sites.start(name, tmp_path / name if name == "south" else None, min_rows=5)
    summary = sites.launch(config := load_real_config(RISK), tmp_path / "run").summary
    # Each site's floor merges the cells of a curve in its own way.
    curves = {"curve": True, "sites": {"__all__": {"curve", "thresholds"}}}
    real = summary.given.metrics.clinical
    assert real.model_dump(exclude=curves) == given.model_dump(exclude=curves)
    assert summary.given.without_risk == 25
    assert agrees(read_site_summary(tmp_path / "south").given.clinical, tables["south"].dropna())
    assert "<h2>As given, " in (tmp_path / "south" / "report.html").read_text()
    assert not [line for line in sites.logs["south"] if "update" in line or "scale" in line]
    assert "275 rows" in "\n".join(check_file(tmp_path / paths[1], config, 5))


@pytest.mark.slow
def test_no_site_shows_its_holdout_by_subtraction(tmp_path):
    tables = three_sites(600) | {f"small{n}": patients(56, 10 + n) for n in range(12)}
    summary = go({**RISK, "data.sites": write(tmp_path, tables)}, tmp_path / "run")
    given, after = summary.given.metrics.clinical.sites, summary.clinical.sites
    both = [name for name in tables if given[name] and after[name]]
    assert both and any(given[name] and not after[name] for name in tables)
    for name in both:
        cases = given[name].observed - after[name].observed
        assert min(cases, given[name].rows - after[name].rows - cases) >= 10
