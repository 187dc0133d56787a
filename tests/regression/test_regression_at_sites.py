"""A regression at real sites: masked, with one cohort, and resumed."""

import numpy as np
import pandas as pd
import pytest
from masked_sites import STEPS, UPDATES, DefaultSites, Killed, step_of
from patients import patients, save

import nucfl
from nucfl.errors import InputError, QuorumLostError
from nucfl.learners.regression.newton import take_step
from nucfl.protocol.messages import Instruction

STUDY = UPDATES | {
    "rounds": 1,
    "model.name": "regression",
    "data": {"label": "outcome", "ignore": ["mrn"]},
    "privacy.min_rows": 5,
}


@pytest.fixture
def tables():
    return {name: patients(150, seed) for seed, name in enumerate("abc")}


@pytest.fixture
def start(tables, tmp_path):
    def go(changes=None):
        paths = save(tmp_path, **tables)
        return DefaultSites(paths, tmp_path / "state"), STUDY | {"data.sites": paths} | (
            changes or {}
        )

    return go


def in_sum(number, step, act):
    """Calls `act` with each site, from that step of the run's so manyth masked sum on."""
    seen = []

    def before(name, _, current, message):
        if current == "advertise" and step_of(message).by_sum.keys() and name == "a":
            seen.append([])
        seen[-1].append(current)
        return (len(seen) > number or (len(seen) == number and step in seen[-1])) and act(name)

    return before


@pytest.mark.slow
@pytest.mark.parametrize("model", ["regression", "auto"])
def test_real_sites_give_the_simulations_weights_and_no_sum_of_their_own(run, start, model):
    sites, study = start({"model.name": model})
    real, simulated = run(study, engine=sites), run(study | {"privacy.secure_aggregation": None})
    np.testing.assert_allclose(real.vector, simulated.vector, atol=1e-6)
    assert real.summary["regression"]["steps"] > 1
    assert not {name for name, _ in sites.answers("a")} & {"newton-sums", "input-quantiles"}
    assert any("gradient and Hessian" in line and "masked" in line for line in sites.logs["a"])


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_a_killed_server_resumes_to_the_unbroken_fit(run, start, tmp_path, step):
    sites, study = start({"model.name": "auto"})

    def kill(name):
        sites.before = lambda *_: False
        sites.queued.clear()
        raise Killed

    sites.before = in_sum(3, step, kill)
    with pytest.raises(Killed):
        run(study, tmp_path / "out", sites)
    resumed = run(study, tmp_path / "out", sites, resume=True)
    unbroken = run(study | {"privacy.secure_aggregation": None})
    np.testing.assert_allclose(resumed.vector, unbroken.vector, atol=1e-6)


@pytest.mark.slow
def test_no_sum_is_opened_without_a_site_and_the_fit_goes_on_when_it_is_back(run, start, tmp_path):
    sites, study = start()
    sites.before = in_sum(4, "mask", lambda name: name == "c")
    with pytest.raises(QuorumLostError, match=r"c: not connected.*--resume"):
        run(study, tmp_path / "out", sites)
    steps = [step_of(m).step for name, m, _ in sites.exchanged if name == "a" and step_of(m)]
    assert steps.count("unmask") == 3
    sites.before = lambda *_: False
    resumed = run(study, tmp_path / "out", sites, resume=True)
    np.testing.assert_allclose(resumed.vector, run(study).vector, atol=1e-6)


def test_a_site_refuses_a_smaller_cohort_that_an_edited_server_asks_for(run, start, monkeypatch):
    sites, study = start()

    sizes = iter([3])

    def ask(run, cohort, request):
        return run.federation.ask(request, cohort[: next(sizes, 2)]).sums

    monkeypatch.setattr("nucfl.learners.regression.learner.ask_cohort", ask)
    monkeypatch.setattr("nucfl.privacy.secagg.journal.Journal.load_cohort", lambda *_: None)
    with pytest.raises(QuorumLostError):
        run(study, engine=sites)
    assert any("another cohort" in line or "other sites" in line for line in sites.logs["a"])


def test_a_latecomer_is_named_and_left_out_of_the_regression(run, start):
    sites, study = start({"strategy.timeout": 0.2})
    sites.offline.add("c")
    sites.before = in_sum(3, "mask", lambda _: sites.offline.clear())
    summary = run(study, engine=sites).summary
    assert summary["regression"]["rows"] == 180 and "c" in summary["sites"]
    assert "The regression is not fitted to c, which joined later." in summary["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("model, is_shown", [("regression", True), ("auto", False)])
def test_the_default_hessian_does_not_isolate_a_row(
    run, start, tables, monkeypatch, model, is_shown
):
    """Two flags for missing values differ in one person, so their rows differ by that person's."""
    tables["a"].loc[:19, ["pressure", "creatinine"]] = np.nan
    tables["a"].loc[20, "pressure"] = np.nan
    seen = []

    def record(problem, fit, sums):
        upper = np.zeros((len(problem.coding),) * 2)
        upper[np.triu_indices(len(upper))] = sums["hessian"]
        seen.append((upper + np.triu(upper, 1).T)[-2:])
        return take_step(problem, fit, sums)

    monkeypatch.setattr("nucfl.learners.regression.newton.take_step", record)
    sites, study = start({"model.name": model, "data.holdout": 0, "data.test": 0})
    run(study, engine=sites)
    row = np.diff(np.mean(seen, 0), axis=0)[0]
    # The row's weight is the same in the intercept, its ward and its own flag, and 0 in the rest.
    error = np.abs(np.sort(row[-4:] / row[0]) - [0, 0, 1, 1]).max()
    assert error < 1e-9 if is_shown else error > 0.3


def test_a_rare_outcomes_gradient_is_blurred_by_a_whole_case(run, start, tables, monkeypatch):
    for own in tables.values():
        own["outcome"] = "well"
    tables["a"].loc[:5, "outcome"] = "ill"
    seen = []

    def record(problem, fit, sums):
        seen.append(sums["noise"][0])
        return take_step(problem, fit, sums)

    monkeypatch.setattr("nucfl.learners.regression.newton.take_step", record)
    run(start({"model.name": "auto", "data.holdout": 0, "data.test": 0})[1])
    assert seen[0] == pytest.approx(2 * 0.5**2) and min(seen) > 0.45 and seen[-1] > 0.8


def test_in_blurred_sums_a_patient_counts_as_ten_visits_at_most(run, start, tables):
    """With no inputs to go by, the model's risk is the share of the rows that count."""
    tables["a"] = pd.concat([tables["a"], *[tables["a"].iloc[[0]]] * 299], ignore_index=True)
    for own in tables.values():
        own["outcome"] = np.where((own.mrn == own.mrn[0]) | (own.index % 2 == 0), "ill", "well")
    changes = {
        "model.name": "auto",
        "data": {"label": "outcome", "group": "mrn", "holdout": 0, "test": 0},
    }
    done = run(start(changes)[1])
    # The rows as they stand are 70% ill.
    assert nucfl.load(done.path).predict_proba(tables["b"])[:, 0].mean() == pytest.approx(
        0.51, abs=0.02
    )


def test_one_wild_value_is_not_the_published_deviation(run, start, tables):
    deviations = []
    for value in (9_000, 170_000):
        tables["a"].loc[0, "pressure"] = value
        done = run(start({"data.holdout": 0, "data.test": 0})[1])
        deviations.append(nucfl.load(done.path).card.data_schema.moments[1].deviation)
    assert deviations[0] == deviations[1] < 1.5 * tables["b"].pressure.std()


def test_a_site_builds_no_model_that_auto_does_not_stand_for(run, start):
    sites, study = start({"model.name": "auto"})
    run(study, engine=sites)
    message = sites.asked("a", "delivery")[-1][0]
    plan = Instruction.read(message).plan.model_copy(update={"architecture": "toys:small"})
    reply = sites.send_again("a", message, plan_json=plan.model_dump_json())
    assert reply.has_error() and "bad-request" in reply.error.reason
    with pytest.raises(InputError, match="does not know the model"):
        _ = plan.model
