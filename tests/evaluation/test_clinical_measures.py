"""The clinical measures from summed histograms, against other libraries on the pooled rows."""

import json
from functools import reduce

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from nucfl.calibration.merging import choose_withheld
from nucfl.evaluation.risk_histogram import risk_shapes, sum_risks
from nucfl.evaluation.risk_metrics import measure_risks, measure_site_risks, measure_subgroups

Z = 1.96
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def patients(rng, count, visits=1, base=-1.0, slope=1.0, shift=0.0):
    """Risks, outcomes and patient ids. One's visits share the outcome and most of the risk."""
    groups = np.repeat(np.arange(count), rng.integers(1, 2 * visits, count))
    truth = rng.normal(base, 1.3, count)
    events = rng.random(count) < expit(truth)
    seen = truth[groups] + rng.normal(0, 0.4 * (visits > 1), len(groups))
    return expit(seen / slope + shift), events[groups], groups


def added(parts):
    return {name: sum(part[name] for part in parts) for name in parts[0]}


@pytest.fixture(params=[(0, -1, 0.6, 0.5), (1, -3, 1.4, -0.3), (2, 1, 1, 0)])
def pooled(request, split):
    seed, base, slope, shift = request.param
    risks, events, _ = patients(np.random.default_rng(seed), 1500, 1, base, slope, shift)
    sums = added([sum_risks(risks[rows], events[rows]) for rows in split(seed, 1500)])
    return risks, events, measure_risks(sums)


def test_auroc_and_losses_are_scikit_learns(pooled):
    risks, events, found = pooled
    error = abs(found.auroc - metrics.roc_auc_score(events, risks))
    assert error <= min(1e-3, found.auroc_binning_error)
    assert found.brier == pytest.approx(metrics.brier_score_loss(events, risks))
    assert found.log_loss == pytest.approx(metrics.log_loss(events, risks))


def test_aurocs_interval_is_delongs(pooled):
    risks, events, found = pooled
    wins = risks[events, None] > risks[~events]
    auroc = wins.mean()
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    margin = Z * np.sqrt(variance) / (auroc * (1 - auroc))
    expected = expit(logit(auroc) + np.array([-margin, margin]))
    assert found.auroc_interval == pytest.approx(expected, abs=1e-3)


def test_slope_and_intercept_are_statsmodels(pooled):
    risks, events, found = pooled
    slope = sm.Logit(1 * events, sm.add_constant(logit(risks))).fit(disp=0)
    level = sm.Logit(1 * events, np.ones(len(risks)), offset=logit(risks)).fit(disp=0)
    assert found.slope == pytest.approx(slope.params[1], abs=5e-3)
    assert found.slope_interval == pytest.approx(slope.conf_int()[1], abs=5e-3)
    assert found.intercept == pytest.approx(level.params[0], abs=1e-3)
    assert found.intercept_interval == pytest.approx(level.conf_int()[0], abs=1e-3)


def test_observed_against_expected_is_exact(pooled):
    risks, events, found = pooled
    assert (found.rows, found.observed) == (1500, events.sum())
    assert found.expected == pytest.approx(risks.sum())
    wilson = np.array(proportion_confint(events.sum(), 1500, method="wilson"))
    assert found.prevalence_interval == pytest.approx(wilson)
    assert found.observed_to_expected_interval == pytest.approx(wilson / risks.mean())


def test_the_curve_is_of_the_rows_in_order_of_risk(pooled):
    risks, events, found = pooled
    bands = np.split(np.argsort(risks), np.cumsum([point.rows for point in found.curve])[:-1])
    assert len(bands) == 10
    assert all(100 < len(band) < 200 for band in bands)
    assert [point.observed for point in found.curve] == [events[band].sum() for band in bands]
    assert [p.mean_risk for p in found.curve] == pytest.approx([risks[b].mean() for b in bands])


def test_each_threshold_matches_the_confusion_matrix(pooled):
    risks, events, found = pooled
    for point in found.thresholds:
        (tn, fp), (fn, tp) = metrics.confusion_matrix(events, risks >= point.threshold)
        shares = {
            "sensitivity": (tp, fn),
            "specificity": (tn, fp),
            "ppv": (tp, fp),
            "npv": (tn, fn),
        }
        for name, (hits, misses) in shares.items():
            if not hits + misses:
                assert getattr(point, name) is None
                continue
            assert getattr(point, name) == pytest.approx(hits / (hits + misses))
            wilson = proportion_confint(hits, hits + misses, method="wilson")
            assert getattr(point, f"{name}_interval") == pytest.approx(wilson)
        odds = point.threshold / (1 - point.threshold)
        assert point.net_benefit == pytest.approx((tp - odds * fp) / 1500)
        assert point.net_benefit_of_all == pytest.approx((tp + fn - odds * (fp + tn)) / 1500)


def test_a_risk_on_a_threshold_is_flagged():
    sums = sum_risks(np.array([0.07, 0.07, 0.0699]), np.array([True, False, True]))
    assert measure_risks(sums, [0.07]).thresholds[0].sensitivity == 0.5


@pytest.mark.parametrize(
    ("risks", "events", "auroc", "missing"),
    [
        ([0.3] * 6, [1, 1, 0, 0, 0, 0], 0.5, {"slope"}),
        ([0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], 1, {"slope"}),
        ([0, 0, 1, 1], [1, 1, 0, 0], 0, {"slope"}),
        ([0, 0, 1, 1, 1], [1, 0, 0, 1, 1], 7 / 12, set()),
        ([0.1, 0.6], [1, 1], None, {"slope", "intercept"}),
        ([0, 0], [0, 0], None, {"slope", "intercept", "observed_to_expected"}),
        ([0, 0, 0], [0, 1, 0], 0.5, {"slope", "observed_to_expected"}),
    ],
)
@pytest.mark.parametrize("groups", [None, "one", "two"])
def test_what_the_rows_cannot_give_is_none(risks, events, auroc, missing, groups):
    ids = groups and np.arange(len(risks)) % (1 if groups == "one" else 2)
    sums = sum_risks(np.array(risks, float), np.array(events, bool), ids)
    assert {name: value.shape for name, value in sums.items()} == risk_shapes(bool(groups))
    found = measure_risks(sums).model_dump()
    assert found["auroc"] == pytest.approx(auroc)
    assert {
        k for k in ("slope", "intercept", "observed_to_expected") if found[k] is None
    } == missing
    if interval := found["auroc_interval"]:
        assert interval[1] - interval[0] > 0.5
    json.dumps(found, allow_nan=False)


def test_risks_too_close_to_tell_apart_widen_aurocs_interval():
    events = np.arange(400) % 2 == 0
    found = measure_risks(sum_risks(0.502 + 0.001 * events, events))
    assert found.auroc_interval[1] == metrics.roc_auc_score(events, events)


def test_grouped_intervals_are_statsmodels_cluster_robust_ones():
    risks, events, groups = patients(np.random.default_rng(0), 800, visits=4)
    sites = [groups % 3 == site for site in range(3)]
    found = measure_risks(added([sum_risks(risks[s], events[s], groups[s]) for s in sites]))
    robust = {"disp": 0, "cov_type": "cluster", "cov_kwds": {"groups": groups}}
    ones = np.ones(len(risks))
    slope = sm.Logit(1 * events, sm.add_constant(logit(risks))).fit(**robust)
    level = sm.Logit(1 * events, ones, offset=logit(risks)).fit(**robust)
    mean = sm.OLS(1.0 * events, ones).fit(**robust)
    for interval, fit in (
        (found.slope_interval, slope),
        (found.intercept_interval, level),
        (found.prevalence_interval, mean),
    ):
        assert np.ptp(interval) == pytest.approx(2 * Z * fit.bse[-1], rel=0.08)


def test_groups_that_share_nothing_cost_little():
    risks, events, alone = patients(np.random.default_rng(0), 3000)
    plain = measure_risks(sum_risks(risks, events))
    assert measure_risks(sum_risks(risks, events, alone)) == plain
    grouped = measure_risks(sum_risks(risks, events, alone // 10))
    for name in ("auroc_interval", "slope_interval", "prevalence_interval"):
        assert 1 <= np.ptp(getattr(grouped, name)) / np.ptp(getattr(plain, name)) < 1.2


def test_no_interval_is_wider_than_if_each_group_were_one_row():
    risks, events, alone = patients(np.random.default_rng(0), 3000)
    risks = 0.3 + risks / 20  # so that a band of the curve is a small part of the pairs' cell
    plain, paired = (measure_risks(sum_risks(risks, events, ids)) for ids in (None, alone // 2))
    for one, other in zip(plain.curve, paired.curve, strict=True):
        assert np.ptp(other.prevalence_interval) < 1.5 * np.ptp(one.prevalence_interval)


def estimates(risks, events, groups=None):
    found = measure_risks(sum_risks(risks, events, groups), [0.2]).model_dump()
    found |= found["thresholds"][0]
    return {k[:-9]: (found[k[:-9]], found[k]) for k in found if k.endswith("_interval")}


@pytest.mark.slow
@pytest.mark.parametrize(("count", "visits", "base"), [(150, 4, -1), (600, 3, -3.3)])
def test_intervals_cover_when_a_patients_rows_are_alike(count, visits, base):
    rng, trials = np.random.default_rng(1), 150
    truth = {k: v[0] for k, v in estimates(*patients(rng, 100_000, visits, base)[:2]).items()}
    missed = {grouped: dict.fromkeys(truth, 0) for grouped in (True, False)}
    for _ in range(trials):
        rows = patients(rng, count, visits, base)
        for grouped, misses in missed.items():
            for name, (_, interval) in estimates(*rows[: 2 + grouped]).items():
                misses[name] += not interval[0] <= truth[name] <= interval[1]
    allowed = binom.ppf(0.999, trials, 0.05)
    assert len(truth) == 10
    assert max(missed[True].values()) <= allowed
    assert missed[False]["auroc"] > allowed


def test_right_risks_are_seldom_called_wrong():
    rng, alarms = np.random.default_rng(0), 0
    for trial in range(400):
        rows = patients(rng, 30, visits=1 + 2 * (trial % 2), base=-4 + trial % 5)
        alarms += measure_site_risks(sum_risks(*rows), in_detail=False).p_value < 0.05
    assert alarms <= 0.05 * 400


@pytest.mark.parametrize("shift", [-0.1, 0.3])
def test_the_test_of_the_mean_risk_is_near_the_exact_one(shift):
    risks, events, _ = patients(np.random.default_rng(3), 300, base=0, slope=0.8, shift=shift)
    chances = reduce(np.convolve, np.column_stack([1 - risks, risks]))
    tail = chances[: events.sum()].sum() + chances[events.sum()] / 2
    found = measure_risks(sum_risks(risks, events)).p_value
    assert 1 <= found / (2 * min(tail, 1 - tail)) < 1.25


def test_a_small_site_shows_only_observed_against_expected():
    found = measure_site_risks(sum_risks(np.full(15, 0.65), np.arange(15) > 0))
    assert found.withheld
    assert (found.auroc, found.slope, found.curve, found.thresholds) == (None, None, [], [])
    assert (found.observed, found.expected) == (14, pytest.approx(9.75))
    assert found.p_value == pytest.approx(2 * binom.sf(14, 15, 0.65) + binom.pmf(14, 15, 0.65))


@pytest.mark.parametrize(
    ("sizes", "withheld"),
    [
        ([(10, 10), (50, 80)], []),
        ([(9, 100), (50, 80)], [0, 1]),
        ([(90, 90), (3, 100), (20, 30), (0, 0)], [1, 2]),
        ([(90, 90), (6, 100), (5, 30), (40, 40)], [1, 2]),
        ([(90, 90), (1, 100), (1, 30), (40, 40)], [1, 2, 3]),
        ([(2, 3)], [0]),
    ],
)
def test_a_small_subgroup_cannot_be_had_by_subtraction(sizes, withheld):
    assert choose_withheld(np.array(sizes, float), 10) == withheld
    levels = {
        str(place): sum_risks(np.full(sum(size), 0.4), np.repeat([True, False], size))
        for place, size in enumerate(sizes)
    }
    found = measure_subgroups(levels)
    assert [int(name) for name, metrics in found.items() if metrics is None] == withheld
    assert len(found) == sum(map(any, sizes))
