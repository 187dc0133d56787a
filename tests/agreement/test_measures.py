"""The two measures, against other libraries and on sites that are honest."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu
from sklearn.datasets import load_breast_cancer, load_wine

from nucfl.agreement import columns, labels
from nucfl.agreement.profile import Sample
from nucfl.agreement.reference import Verdict, judge_together
from nucfl.data.arrays import from_arrays


def verdicts(parts):
    """Of sites given as (x, y), as a server that sees each profile would gather them."""
    classes = [str(k) for k in range(1 + max(y.max() for _, y in parts))]
    rows = [from_arrays(x.astype(np.float32), y, "rows", classes) for x, y in parts]
    schema = rows[0].describe()
    samples = {str(place): Sample.of(own, schema) for place, own in enumerate(rows)}
    profiles = {name: sample.summarise(5) for name, sample in samples.items()}
    return list(judge_together(samples, profiles)[1].values())


def test_the_chance_is_that_of_mann_and_whitney_to_the_width_of_a_cell():
    rng = np.random.default_rng(0)
    own, others = rng.lognormal(1.5, 1, 3000), rng.lognormal(0, 1, 4000)
    histograms = (columns.count_numbers(values, 5)[None] for values in (own, others))
    expected = mannwhitneyu(own, others).statistic / own.size / others.size
    assert columns.measure_chance(*histograms)[0] == pytest.approx(expected, abs=0.005)


def test_a_few_wild_values_leave_no_trace_in_a_histogram():
    values = np.random.default_rng(0).normal(100, 10, 200)
    wild, tame = np.append(values, [1e6] * 4), np.append(values, [values.max()] * 4)
    assert (columns.count_numbers(wild, 5) == columns.count_numbers(tame, 5)).all()


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
@pytest.mark.parametrize("seed", range(5))
def test_sites_that_differ_only_in_their_classes_agree(load, seed):
    """Some of these columns all but separate the classes, and so would separate the sites."""
    (x, y), rng = load(return_X_y=True), np.random.default_rng(seed)
    shares = rng.dirichlet([0.1] * 4, y.max() + 1)
    sites = np.array([rng.choice(4, p=shares[k]) for k in y])
    parts = [(x[sites == site], y[sites == site]) for site in np.unique(sites)]
    assert verdicts(parts) == [Verdict()] * len(parts)


def test_sites_that_lie_all_along_a_range_are_not_two_units():
    rng = np.random.default_rng(0)
    parts = [(rng.normal(1.6**k, 0.1 * 1.6**k, (80, 1)), rng.integers(0, 2, 80)) for k in range(6)]
    assert verdicts(parts) == [Verdict()] * 6


def test_labels_that_follow_no_input_raise_no_stop():
    rng = np.random.default_rng(0)
    for _ in range(30):
        parts = [(rng.normal(size=(n, 3)), rng.integers(0, 2, n)) for n in (60, 200, 2000)]
        assert verdicts(parts) == [Verdict()] * 3


def test_a_difference_between_sites_is_not_taken_for_one_between_classes():
    """Pooled, the ill have higher values. At every site they have lower ones."""
    rng, parts = np.random.default_rng(0), []
    for share in (0.2, 0.5, 0.8):
        y = (rng.random(1000) < share).astype(int)
        parts.append((rng.normal(20 + 2 * share - 0.3 * y, 1)[:, None], y))
    assert verdicts(parts) == [Verdict()] * 3


def test_two_swapped_classes_among_many_are_found():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(6, 10))
    parts = [(centres[y] + rng.normal(size=(300, 10)), y) for y in rng.integers(0, 6, (3, 300))]
    parts[1] = parts[1][0], np.array([0, 4, 2, 3, 1, 5])[parts[1][1]]
    assert [each.swapped for each in verdicts(parts)] == [None, (1, 4), None]


def test_a_rare_outcome_that_no_input_explains_is_swapped_where_it_is_the_rule():
    rng = np.random.default_rng(0)
    parts = [(rng.normal(size=(900, 3)), 1 * (rng.random(900) < p)) for p in (0.05, 0.94, 0.07)]
    assert [each.swapped for each in verdicts(parts)] == [None, (0, 1), None]


@pytest.mark.parametrize(
    "held, odd",
    [
        (["01", "01", "12"], ["2"]),
        (["01", "01", "012"], ["2"]),
        (["01", "12"], ["1"]),
        (["01234", "01234", "12345"], ["2"]),
        (["01234", "01", "01234", "0123"], []),
        (["01", "012"], []),
        (["012", "345", "167"], []),
        (["ab", "cd", "ef"], ["1", "2"]),
        (["012", "123"], ["1"]),
        (["01", "12", "02"], ["1", "2"]),
        (["01", "0", "1"], []),
    ],
)
def test_other_names_for_the_classes(held, odd):
    assert labels.find_other_names({str(k): list(own) for k, own in enumerate(held)})[1] == odd
