"""model.name = "regression", against statsmodels and scikit-learn on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from patients import patients, save
from sklearn.linear_model import LogisticRegression

import nucfl
from nucfl.errors import InputError

ALL_ROWS = {
    "model.name": "regression",
    "data": {"label": "outcome", "ignore": ["mrn"], "holdout": 0, "test": 0},
    "privacy.min_rows": 5,
}


@pytest.fixture
def table():
    table = patients(450, 0)
    table["ward"] = np.random.default_rng(1).choice(
        ["east", "north", "west"], 450, p=[0.2, 0.3, 0.5]
    )
    return table


@pytest.fixture
def fit(run, tmp_path):
    def go(table, changes=None):
        sites = save(tmp_path, a=table[:90], b=table[90:270], c=table[270:])
        done = run(ALL_ROWS | {"data.sites": sites} | (changes or {}))
        done.terms = pd.DataFrame(done.summary["coefficients"]).set_index("term")
        done.notes = " ".join(done.summary["notes"])
        return done

    return go


def design(table, **more):
    wards = {f"ward = {name}": (table.ward == name) * 1.0 for name in ("east", "north")}
    return table[["age", "creatinine", "pressure"]].assign(intercept=1.0, **wards, **more)


def assert_equal(terms, pooled):
    assert set(terms.index) == set(pooled.params.index)
    terms = terms.loc[pooled.params.index]
    np.testing.assert_allclose(terms.estimate, pooled.params, atol=1e-6)
    np.testing.assert_allclose(terms.se.astype(float), pooled.bse, rtol=1e-5)
    np.testing.assert_allclose([*terms.ratio_interval], np.exp(pooled.conf_int()), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("masks", [False, "updates", True])
def test_it_equals_the_pooled_fit_in_the_columns_own_units(fit, table, masks):
    done = fit(table, {"privacy.secure_aggregation": masks})
    pooled = sm.Logit(table.outcome == "well", design(table)).fit(disp=0)
    assert_equal(done.terms, pooled)
    assert done.summary["regression"]["reference_levels"] == {"ward": "west"}
    assert (done.summary["rounds"], done.summary["model"]) == (0, "regression")
    risks = nucfl.load(done.path).predict_proba(table)[:, 1]
    np.testing.assert_allclose(risks, pooled.predict(), atol=1e-5)


def test_the_odds_are_those_of_the_named_outcome(fit, table):
    done = fit(table, {"evaluation.positive": "ill"})
    assert_equal(done.terms, sm.Logit(table.outcome == "ill", design(table)).fit(disp=0))
    assert set(done.terms.outcome) == {"ill"}


def test_a_resume_that_names_the_outcome_turns_the_odds_round(fit, run, table, tmp_path):
    done = fit(table)
    sites = [str(tmp_path / f"{name}.csv") for name in "abc"]
    study = ALL_ROWS | {"data.sites": sites, "evaluation.positive": "ill"}
    turned = run(study, done.path, resume=True).summary["coefficients"]
    assert [-own["estimate"] for own in turned] == pytest.approx(list(done.terms.estimate))


def test_what_is_rare_at_one_site_counts_as_it_is(fit, table):
    table["flag"] = (np.arange(450) % 4 == 0) * 1.0
    table.loc[1:89, ["flag", "ward"]] = 0.0, "west"
    table.loc[0, "ward"] = "east"
    pooled = sm.Logit(table.outcome == "well", design(table, flag=table.flag)).fit(disp=0)
    assert_equal(fit(table).terms, pooled)


def test_missing_values_have_terms_of_their_own(fit, table):
    table.loc[::7, "age"], table.loc[::9, "ward"] = np.nan, None
    done = fit(table)
    flags = {"age is missing": table.age.isna(), "ward is missing or other": table.ward.isna()}
    x = design(table, **flags).astype(float).fillna(done.summary["regression"]["fills"])
    assert_equal(done.terms, sm.Logit(table.outcome == "well", x).fit(disp=0))


def test_a_few_blanks_at_each_site_are_fitted_as_blanks(fit, table):
    table.loc[[0, 1, 2, 100, 101, 300, 301, 302], "ward"] = None
    x = design(table, **{"ward is missing or other": table.ward.isna() * 1.0})
    assert_equal(fit(table).terms, sm.Logit(table.outcome == "well", x).fit(disp=0))


def test_one_blank_in_all_gets_no_term_of_its_own_and_a_note_says_so(fit, table):
    done = fit(table.assign(ward=table.ward.mask(table.index == 0)))
    table.loc[0, "ward"] = "west"
    assert_equal(done.terms, sm.Logit(table.outcome == "well", design(table)).fit(disp=0))
    assert "lack a named category in ward" in done.notes


def test_separation_by_the_reference_level_names_it(fit, table):
    table.loc[table.ward == "west", "outcome"] = "ill"
    done = fit(table)
    assert "separation by the reference ward = west" in done.notes
    assert set(done.terms.index[done.terms.se.notna()]) == {"age", "creatinine", "pressure"}


def test_a_penalty_on_three_classes_equals_scikit_learns(fit, table):
    table = table.drop(columns="ward")
    table.loc[table.index[table.pressure > 125][::2], "outcome"] = "worse"
    done = fit(table, {"model.penalty": 30, "privacy.min_rows": 1})
    x = table[["age", "creatinine", "pressure"]].pipe(lambda own: own / own.std(ddof=0))
    pooled = LogisticRegression(C=1 / 30, tol=1e-12, solver="newton-cg").fit(x, table.outcome)
    risks = nucfl.load(done.path).predict_proba(table)
    np.testing.assert_allclose(risks, pooled.predict_proba(x), atol=1e-5)


def test_a_spline_changes_its_slope_at_knots_that_its_terms_name(fit, table):
    done = fit(table, {"model.splines": ["Age"]})
    knots = {term: float(term.split()[-1]) for term in done.terms.index if " above " in term}
    assert list(knots.values()) == pytest.approx(table.age.quantile([0.25, 0.5, 0.75]), abs=3)
    bends = {term: (table.age - knot).clip(lower=0) for term, knot in knots.items()}
    assert_equal(done.terms, sm.Logit(table.outcome == "well", design(table, **bends)).fit(disp=0))


def test_three_classes_equal_the_pooled_multinomial_fit(fit, table):
    table.loc[table.index[table.pressure > 125][::2], "outcome"] = "worse"
    terms = fit(table).terms
    pooled = sm.MNLogit(table.outcome.astype("category").cat.codes, design(table)).fit(disp=0)
    for place, outcome in enumerate(["well", "worse"]):
        own = terms[terms.outcome == outcome].loc[pooled.params.index]
        np.testing.assert_allclose(own.estimate, pooled.params[place], atol=1e-6)
        np.testing.assert_allclose(own.se, pooled.bse[place], rtol=1e-5)


def test_with_groups_the_errors_are_clustered(fit):
    table = patients(150, 0, visits=3)
    table["outcome"] = table.groupby("mrn").outcome.transform("first")
    done = fit(table, {"data.group": "mrn", "data.ignore": []})
    [ward] = [term for term in done.terms.index if term.startswith("ward")]
    x = table[["age", "creatinine", "pressure"]].assign(intercept=1.0)
    x[ward] = (table.ward == ward.split()[-1]) * 1.0
    model = sm.Logit(table.outcome == "well", x)
    assert_equal(done.terms, model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": table.mrn}))
    assert done.summary["regression"]["is_clustered"]


def test_a_ridge_penalty_equals_scikit_learns_and_has_no_intervals(fit, table):
    terms = fit(table, {"model.penalty": 20, "privacy.min_rows": 1}).terms
    x = design(table).drop(columns="intercept")
    scales = x.std(ddof=0).where(~x.columns.str.startswith("ward"), 1)
    pooled = LogisticRegression(C=1 / 20, tol=1e-12, solver="newton-cholesky")
    pooled.fit(x / scales, table.outcome)
    np.testing.assert_allclose(terms.estimate[x.columns], pooled.coef_[0] / scales, atol=1e-6)
    assert terms.se.isna().all() and terms.ratio_interval.isna().all()


def test_a_collinear_column_is_named_and_left_out(fit, table):
    done = fit(table.assign(sum=table.age + table.pressure))
    assert_equal(done.terms, sm.Logit(table.outcome == "well", design(table)).fit(disp=0))
    assert "leaves out sum" in done.notes


def test_a_category_with_one_outcome_is_named_and_spoils_no_other_term(fit, table):
    table.loc[table.ward == "east", "outcome"] = "ill"
    done = fit(table)
    assert "separation by ward = east" in done.notes
    assert done.terms.se.isna().sum() == 1 and -12 < done.terms.estimate["ward = east"] < -3
    rest = table[table.ward != "east"]
    pooled = sm.Logit(rest.outcome == "well", design(rest).drop(columns="ward = east")).fit(disp=0)
    assert (abs(done.terms.estimate - pooled.params) / pooled.bse).max() < 0.2


def test_complete_separation_ends_with_finite_estimates_and_no_interval(fit, table):
    table["outcome"] = np.where(table.age > 55, "ill", "well")
    done = fit(table, {"data.confirm": ["age"]})
    assert "separation by age" in done.notes and np.isnan(done.terms.se.astype(float)["age"])
    risks = nucfl.load(done.path).predict_proba(table)[:, 0]
    assert ((risks > 0.5) == (table.age > 55)).mean() > 0.97


def test_an_extreme_value_does_not_stop_the_fit(fit, table):
    table.loc[3, "creatinine"] = 5000
    pooled = sm.Logit(table.outcome == "well", design(table)).fit(disp=0, maxiter=200)
    done = fit(table)
    assert_equal(done.terms, pooled)


@pytest.mark.slow
def test_too_many_terms_need_a_penalty(fit, table, tmp_path):
    noise = pd.DataFrame(np.random.default_rng(2).normal(size=(450, 150))).add_prefix("x")
    with pytest.raises(InputError, match=r"too many terms for its rows: 157 for 450.*penalty"):
        fit(table.join(noise))
    terms = fit(table.join(noise), {"model.penalty": "auto"}).terms
    assert abs(terms.estimate["age"] * table.age.std()) > abs(terms.estimate[noise.columns]).max()


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"model.splines": ["ward"]}, "ward is not an input that holds numbers"),
        ({"model.splines": ["flag"]}, "flag has too few different values"),
        ({"model.name": "mlp", "model.penalty": 1}, 'model.penalty is for model.name = "regr'),
        ({"model.penalty": -1}, "model.penalty"),
        ({"data.share": {"b": "none"}}, "needs share = statistics, which is not the policy of b"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_its_cause(fit, table, changes, words):
    with pytest.raises(InputError, match=words):
        fit(table.assign(flag=np.arange(450) % 2), changes)
