"""The maths of a time to an event, against statsmodels, scikit-learn and sums over every pair."""

import numpy as np
import pytest
import torch
from follow_up import HORIZON, followed, true_risk
from sklearn.metrics import brier_score_loss, roc_auc_score
from statsmodels.duration.survfunc import SurvfuncRight

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.query import Pool, StoredPredictions
from nucfl.data.schema.outcome import CLASSES, Outcome
from nucfl.evaluation.evaluator import Evaluator
from nucfl.evaluation.thresholds import Thresholds
from nucfl.tasks.outputs.objective import KnownObjective, dca, mdca
from nucfl.tasks.survival import TimeToEvent
from nucfl.tasks.survival.censoring import split_intervals, weigh_by_censoring
from nucfl.tasks.survival.concordance import Concordance, estimate_concordance
from nucfl.tasks.survival.curves import Exposure, kaplan_meier
from nucfl.tasks.survival.follow_up import FollowUp

TASK = TimeToEvent(
    tuple(CLASSES["time"]), outcome=Outcome(kind="time", grid=[HORIZON], horizon=HORIZON)
)


def truly_predicted(table, floor=1):
    logits = np.log(-np.log1p(-true_risk(table)))[:, None]
    outcomes = table[["days", "died"]].to_numpy(float)
    return StoredPredictions(logits, table.died.to_numpy(), floor=floor, outcomes=outcomes)


def measure(table, floor=1):
    known, rule = TASK.view(truly_predicted(table, floor), 0), Thresholds(positive=1, grouped=True)
    pool = Pool(lambda _: known, 2, print)
    return Evaluator(Calibrator(), rule, TASK.classes).evaluate(pool).clinical


def pooled_risk(table, time):
    fit = SurvfuncRight(table.days, table.died)
    return 1 - fit.surv_prob[fit.surv_times <= time][-1]


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_give_the_kaplan_meier_risk_whatever_the_ties(seed):
    table = followed(300, seed).eval("days = days // 50")
    cases, weights = weigh_by_censoring(table.days.to_numpy(), table.died.to_numpy(bool), 7)
    assert weights.sum() == pytest.approx(300)
    assert weights @ cases / 300 == pytest.approx(pooled_risk(table, 7))


def test_the_figures_are_those_of_the_weighted_rows():
    found, risks = measure(table := followed(3000, 0)), true_risk(table)
    cases, weights = weigh_by_censoring(table.days.to_numpy(), table.died.to_numpy(bool), HORIZON)
    assert found.observed == round(3000 * pooled_risk(table, HORIZON))
    assert found.auroc == pytest.approx(
        roc_auc_score(cases, risks, sample_weight=weights), abs=1e-3
    )
    assert found.brier == pytest.approx(
        brier_score_loss(cases, risks, sample_weight=weights), abs=1e-3
    )
    # Leaving the censored rows out would overstate the risk, and calling them well understate it.
    assert cases.mean() + 0.02 < found.prevalence < cases[weights > 0].mean() - 0.02


@pytest.mark.slow
def test_intervals_allow_for_the_weights():
    found = [measure(followed(400, seed, leaves=400), floor=5) for seed in range(120)]
    assert 0.9 <= np.mean([own.slope_interval[0] < 1 < own.slope_interval[1] for own in found]) < 1
    assert np.mean([own.p_value < 0.05 for own in found]) <= 0.07


def test_the_c_index_is_harrells():
    table = followed(250, 1).eval("days = days // 60").round({"age": 0, "marker": 0})
    risks, rows = true_risk(table), list(zip(table.days, table.died, strict=True))
    scores = [
        (1 + np.sign(round(risks[i] - risks[j], 12))) / 2
        for i, (time, died) in enumerate(rows)
        for j, (other, also) in enumerate(rows)
        if died and (other > time or (other == time and not also))
    ]
    found = estimate_concordance(
        Concordance().compute(TASK.view(truly_predicted(table), 0, "every"))
    )
    assert found.value == pytest.approx(np.mean(scores), abs=1e-3)
    assert found.interval[0] < found.value < found.interval[1] < found.value + 0.06


def test_the_curve_is_kaplan_meiers():
    table, grid = followed(4000, 2), [30.0, 90.0, 180.0, 365.0, 730.0]
    curve = kaplan_meier(Exposure(grid=grid).compute(truly_predicted(table, floor=5)), grid)
    assert curve.risks == pytest.approx([pooled_risk(table, time) for time in grid], abs=0.003)
    fit = SurvfuncRight(table.days, table.died)
    error = fit.surv_prob_se[fit.surv_times <= 365][-1]
    assert np.ptp(curve.intervals[3]) == pytest.approx(2 * 1.96 * error, rel=0.03)


def test_no_sum_changes_with_the_day_of_an_event():
    table, grid = followed(200, 3), [100.0, 365.0]
    moved = table.assign(days=table.days.mask(table.died.eq(1) & table.days.between(121, 149), 130))
    assert not moved.equals(table)
    for query in (Exposure(grid=grid), FollowUp()):
        sums, same = (query.compute(truly_predicted(own, floor=5)) for own in (table, moved))
        assert all(np.array_equal(sums[name], same[name]) for name in sums)
    assert not any((own % 5).any() for own in sums.values())


def test_the_loss_is_the_likelihood_of_each_intervals_hazard():
    times, events = np.array([0, 15, 20, 50.0]), np.array([True, False, True, True])
    targets = torch.tensor(np.hstack(split_intervals(times, events, [10, 20])))
    first, second = 0.1, 0.3
    logits = torch.tensor([[first, second]] * 4, dtype=torch.float64).log()
    likelihoods = [
        -np.expm1(-first),
        np.exp(-first - second / 2),
        np.exp(-first) * -np.expm1(-second),
        np.exp(-first - second),
    ]
    loss = KnownObjective(TASK.link_outputs)(logits, targets, 0)
    assert float(loss) == pytest.approx(-np.log(likelihoods).mean())


@pytest.mark.parametrize("name, penalty", [("dca", dca), ("mdca", mdca)])
def test_a_penalty_is_that_of_two_classes_over_the_known_outputs(name, penalty):
    generator = torch.Generator().manual_seed(0)
    risks, draws, gaps = torch.rand(3, 50, 1, generator=generator)
    labels, known = (draws < 0.3).float(), gaps[:, 0] < 0.7
    log_probs = torch.cat([1 - risks, risks], 1).log()[known]
    expected = PENALTIES[name](log_probs, labels[known, 0].long())
    # A second output, of which nothing is known, changes nothing.
    both = risks.repeat(1, 2), labels.repeat(1, 2), torch.stack([known, known & False], 1).float()
    assert float(penalty(*both)) == pytest.approx(float(expected), abs=1e-6)
