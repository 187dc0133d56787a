"""The random-effects summary, against closed forms and its own coverage."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from nucfl.evaluation.validation import Estimate, SiteEstimates, pool_estimates

Z = stats.norm.ppf(0.975)


def pool(values, errors, scale="plain", back=float):
    errors = np.broadcast_to(errors, len(values))
    sites = {
        str(k): Estimate(estimate=back(v), interval=(back(v - Z * e), back(v + Z * e)))
        for k, (v, e) in enumerate(zip(values, errors, strict=True))
    }
    return pool_estimates(SiteEstimates("", scale, None, sites))


@pytest.mark.parametrize(("scale", "back"), [("plain", float), ("log", np.exp), ("logit", expit)])
def test_equal_errors_give_the_samples_variance_less_theirs_and_students_interval(scale, back):
    values = np.array([0.1, 0.9, 0.4, 1.3, -0.2, 0.7])
    pooled, between = pool(values, 0.2, scale, back), values.var(ddof=1) - 0.04
    assert pooled.tau**2 == pytest.approx(between, rel=1e-4)
    assert pooled.i_squared == pytest.approx(between / values.var(ddof=1), rel=1e-4)
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert pooled.interval == pytest.approx([back(end) for end in interval], rel=1e-4)
    margin = stats.t.ppf(0.975, 4) * np.sqrt(between + stats.sem(values) ** 2)
    ends = [back(values.mean() + side * margin) for side in (-1, 1)]
    assert pooled.new_site_interval == pytest.approx(ends, rel=1e-4)


def test_sites_that_agree_get_the_inverse_variance_mean():
    values, errors = np.array([1.0, 1.01, 0.98]), np.array([0.1, 0.2, 0.4])
    pooled = pool(values, errors)
    assert pooled.tau == 0
    assert pooled.estimate == pytest.approx(np.average(values, weights=errors**-2))
    assert pooled.new_site_interval is None
    assert pool([1.0], 0.1) is None


def test_a_perfect_site_counts_and_leaves_the_summary_finite():
    sites = {
        "a": Estimate(estimate=1, interval=(0.7, 1)),
        "b": Estimate(estimate=0.8, interval=(0.7, 0.87)),
    }
    pooled = pool_estimates(SiteEstimates("", "logit", None, sites))
    assert 0.8 < pooled.estimate < 1
    assert np.isfinite(logit(pooled.interval[0]))


def test_both_intervals_cover_about_95_in_100():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        errors, truths = rng.uniform(0.05, 0.3, 12), rng.normal(0, 0.3, 13)
        pooled = pool(truths[:12] + rng.normal(0, errors), errors)
        (low, high), (least, most) = pooled.interval, pooled.new_site_interval
        covered.append([low < 0 < high, least < truths[12] < most])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.035)
