"""Cross-validation, against statsmodels and scikit-learn on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from masked_sites import UPDATES, DefaultSites, Killed, step_of
from patients import patients, save
from scipy.special import logit
from sklearn.metrics import log_loss, roc_auc_score

import nucfl
from nucfl.errors import InputError, RunError
from nucfl.protocol.records import FOLDS
from nucfl.runs.checkpoint import load_checkpoint
from nucfl.runs.model import read_simulated_sites
from nucfl.validation import learner

FORMULA = "ill ~ age + pressure + creatinine + ward"


def hospital(seed, shift=0.0, count=200, visits=1):
    table, rng = patients(count, seed, visits), np.random.default_rng(100 + seed)
    is_ill = (table.age - 55) / 15 + shift + rng.logistic(size=len(table)) > 0
    return table.assign(outcome=np.where(is_ill, "ill", "well"))


@pytest.fixture
def tables():
    return {"a": hospital(0), "b": hospital(1, 0.2), "c": hospital(2, -1.5)}


@pytest.fixture
def base(tables, tmp_path):
    return {
        "data": {"sites": save(tmp_path, **tables), "label": "outcome", "ignore": ["mrn"]},
        "model": {"name": "regression"},
        "evaluation": {"folds": 5, "positive": "ill"},
    }


def pool(tables, run=None):
    """With a run, each row also has the fold that it wrote down."""
    parts = (own.assign(site=name, row=own.index + 1) for name, own in tables.items())
    rows = pd.concat(parts, ignore_index=True)
    if run:
        rows = rows.merge(pd.read_csv(run.path / "splits.csv")[["site", "row", "fold"]])
    return rows.assign(ill=(rows.outcome == "ill") * 1)


def predict_out_of_fold(rows):
    fit = lambda kept: smf.logit(FORMULA, kept).fit(disp=0)  # noqa: E731
    risks = [fit(rows[rows.fold != fold]).predict(own) for fold, own in rows.groupby("fold")]
    return rows.assign(risk=pd.concat(risks))


@pytest.mark.slow
@pytest.mark.parametrize(("floor", "tolerance"), [(1, 2e-3), (5, 0.04)])
@pytest.mark.parametrize("folds", [5, "sites"])
def test_the_figures_are_those_of_pooled_fits_on_the_same_folds(
    run, tables, folds, floor, tolerance
):
    done = run({"evaluation.folds": folds, "privacy.min_rows": floor})
    rows, result = predict_out_of_fold(pool(tables, done)), done.summary["validation"]
    slope = smf.logit("ill ~ score", rows.assign(score=logit(rows.risk))).fit(disp=0).params.score
    assert result["rows"] == len(rows) == done.summary["regression"]["rows"] == 600
    assert result["risk"]["auroc"] == pytest.approx(
        roc_auc_score(rows.ill, rows.risk), abs=tolerance / 4
    )
    assert result["risk"]["slope"] == pytest.approx(slope, abs=tolerance)
    exactly = 1e-6 if floor == 1 else 0.005
    assert result["log_loss"] == pytest.approx(log_loss(rows.ill, rows.risk), abs=exactly)
    by_site = result["measures"]["observed_to_expected"]["sites"]
    for site, own in rows.groupby("site"):
        ratio = own.ill.sum() / own.risk.sum()
        assert by_site[site]["estimate"] == pytest.approx(ratio, abs=3 * exactly)
    whole = smf.logit(FORMULA, rows).fit(disp=0).predict(rows)
    risks = nucfl.load(done.path).predict_proba(rows[tables["a"].columns])[:, 0]
    np.testing.assert_allclose(risks, whole, atol=1e-5)


@pytest.mark.slow
def test_a_patients_rows_share_a_fold_and_single_rows_are_shared_out_evenly(run, tables, tmp_path):
    single = pool(tables, run())
    assert np.ptp(single.groupby(["site", "ill"]).fold.value_counts().unstack(), axis=1).max() <= 1
    visits = {name: hospital(seed, count=60, visits=3) for seed, name in enumerate("def")}
    grouped = pool(visits, run({"data.sites": save(tmp_path, **visits)}))
    assert grouped.fold.nunique() == 5
    assert (grouped.groupby("mrn").fold.nunique() == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["regression", "auto"])
def test_the_fit_without_a_site_knows_nothing_of_its_outcomes(run, tables, tmp_path, model):
    study = {"evaluation.folds": "sites", "model.name": model, "privacy.min_rows": 1}
    before = load_checkpoint(run(study).path / "checkpoint/server.safetensors").fold_models
    save(tmp_path, c=hospital(2, 1.5))
    after = load_checkpoint(run(study).path / "checkpoint/server.safetensors").fold_models
    np.testing.assert_allclose(before["c"], after["c"], atol=1e-9)
    assert abs(before["a"] - after["a"]).max() > 0.3


def test_a_site_that_is_off_when_left_out_is_right_after_its_own_correction(run):
    done = run({"evaluation.folds": "sites", "model.name": "auto"})
    left_out, own = done.summary["clinical"]["sites"]["c"], read_simulated_sites(done.path)["c"]
    assert done.summary["model"] == "regression"
    assert left_out["mean_risk"] - left_out["prevalence"] > 0.2
    assert own.summary.measured_on == "sites"
    assert own.summary.own.clinical.p_value > 0.3


@pytest.mark.slow
@pytest.mark.renders
def test_the_report_has_the_forest_plots_and_says_how_it_measured(base, tmp_path):
    summary = nucfl.run(base | {"evaluation": {"folds": "sites"}}, out=tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "each site was left out in turn" in page
    assert "Average" in page
    assert len(list(tmp_path.glob("run/plots/forest-*.pdf"))) == 4
    sent = summary["privacy"]["sent"]
    assert any("can work out each site's own" in each["what"] for each in sent)


def test_three_classes_are_pooled_by_their_accuracy(run, tables, tmp_path):
    for seed, table in enumerate(tables.values()):
        is_other = np.random.default_rng(seed).random(len(table)) < 0.25
        table["outcome"] = table.outcome.mask(is_other, "unsure")
    save(tmp_path, **tables)
    summary = run({"evaluation.positive": None}).summary
    accuracies = summary["validation"]["measures"]["accuracy"]
    assert accuracies["sites"]["a"]["estimate"] == summary["sites"]["a"]["raw"]["accuracy"]
    assert accuracies["summary"]["estimate"] == pytest.approx(summary["raw"]["accuracy"], abs=0.01)


def test_a_guarantee_keeps_its_holdout_and_a_test_set_its_place(run, tmp_path):
    [test] = save(tmp_path, later=hospital(7, count=150))
    summary = run({"decision.coverage": 0.8, "data.test_source": test}).summary
    assert (summary["raw"]["count"], summary["validation"]["rows"]) == (150, 540)
    assert summary["decision"]["rows"] == 30
    assert summary["validation"]["measures"]["auroc"]["sites"].keys() == set("abc")


def test_an_external_site_is_judged_by_the_final_model(run, tables):
    done = run({"evaluation.external": ["c"]})
    risks = nucfl.load(done.path).predict_proba(tables["c"])[:, 0]
    assert done.summary["validation"]["rows"] == 400
    assert done.summary["external"]["c"]["clinical"]["expected"] == pytest.approx(risks.sum())


def test_a_category_of_one_site_alone_gets_no_coefficient_of_noise(run, tables, tmp_path):
    tables["c"].loc[::3, "ward"] = "north"
    save(tmp_path, **tables)
    state = load_checkpoint(
        run({"evaluation.folds": "sites"}).path / "checkpoint/server.safetensors"
    )
    east, north, west = state.fold_models["c"][0, -3:]
    assert min(east, west) <= north <= max(east, west)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"evaluation.folds": 1}, "from 2 to 50"),
        ({"model.name": "mlp"}, "cannot go with mlp"),
        ({"data.test": 0.2}, "Remove data.test"),
        ({"privacy.epsilon": 1, "model.name": "auto"}, "no noised form"),
        ({"evaluation.folds": "sites", "privacy.secure_aggregation": True}, "rules out"),
        ({"evaluation.folds": "sites", "evaluation.external": ["a", "b"]}, "only one trains"),
        ({"evaluation.folds": 50, "data.limit": 100}, "10 people for each fold"),
        ({"model.name": "auto", "data.share": {"a": "none"}}, "not the policy of a"),
    ],
)
def test_what_cannot_be_cross_validated_is_refused_with_the_reason(run, changes, words):
    with pytest.raises(InputError, match=words):
        run(changes)


@pytest.mark.slow
def test_a_resume_can_neither_add_folds_nor_change_them(base, tmp_path):
    nucfl.run(base | {"evaluation": {}}, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"evaluation\.folds was None"):
        nucfl.run({"evaluation.folds": 5}, out=tmp_path / "run", resume=True)


class TestRealSites:
    @pytest.fixture
    def sites(self, base, tmp_path):
        sites = DefaultSites(base["data"]["sites"], tmp_path / "state")
        for name in sites.paths:
            sites.start(name, out=tmp_path / name, min_rows=5)
        return sites

    @pytest.mark.slow
    def test_a_killed_server_resumes_to_the_simulations_figures(self, run, sites, tmp_path):
        study = UPDATES | {"evaluation.folds": "sites"}

        def kill(name, _, step, message):
            asked = sum("fold-sums" in line for line in sites.logs[name] if "advertise" in line)
            if step == "unmask" and "fold-sums" in step_of(message).by_sum and asked == 2:
                sites.before = lambda *_: False
                sites.queued.clear()
                raise Killed

        sites.before = kill
        with pytest.raises(Killed):
            run(study, out=tmp_path / "run", engine=sites)
        real = run(study, out=tmp_path / "run", engine=sites, resume=True).summary["validation"]
        simulated = run({"evaluation.folds": "sites"}).summary["validation"]
        assert real["log_loss"] == pytest.approx(simulated["log_loss"], abs=1e-6)
        assert "fold-sums" not in {name for name, _ in sites.answers("a")}
        sent = {f for n, m, _ in sites.exchanged for f in m.content.get(FOLDS, ()) if n == "a"}
        assert sent == {"a"}
        assert "fitted without\nthis site" in (tmp_path / "a/report.html").read_text()

    @pytest.mark.parametrize("folds", [5, "sites"])
    def test_leaving_sites_out_is_shown_at_approval(self, run, sites, folds):
        sites.start("a", approve=None, min_rows=5)
        study = {"evaluation.folds": folds, "strategy.timeout": 0.2, "strategy.min_clients": 3}
        with pytest.raises(RunError, match="a: its operator has not approved"):
            run(UPDATES | study, engine=sites)
        shown = " ".join(sites.approval_record("a").waiting().words.split())
        assert ("BUT: It leaves out each site in turn" in shown) == (folds == "sites")

    @pytest.mark.slow
    def test_a_folds_only_holder_of_a_category_cannot_be_read_from_the_sums(
        self, run, tables, tmp_path, monkeypatch
    ):
        """Two folds' Hessians at zero differ by a quarter of such a person's row."""
        tables["a"].loc[:7, "ward"] = "north"
        save(tmp_path, **tables)
        seen, ask = [], learner.ask_cohort

        def record(run, cohort, request):
            seen.append(request.read(total := ask(run, cohort, request)))
            return total

        monkeypatch.setattr(learner, "ask_cohort", record)
        hessians = []
        for floor in (1, 5):
            seen.clear()
            run({"privacy.min_rows": floor, "evaluation.folds": 8})
            hessians.append(np.array([own["hessian"] for own in seen[0].values()]))
        noise = (hessians[1] - hessians[0])[:, -6:]  # the cells of the three wards
        assert (noise - noise.mean(0)).std() > 1.5 * 0.25
        assert noise.mean(0).std() > 0.25
