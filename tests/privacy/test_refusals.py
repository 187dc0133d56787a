"""A refusal does not turn on one person's value, or else the operator sees it before approving."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from patients import STUDY, floored_sites, patients, save

from nucfl import InputError, RunError
from nucfl.config.data import ReadOptions
from nucfl.data import read, read_site
from nucfl.data.schema.encoder import Encoder
from nucfl.data.splits import describe, split_site

READING = {"label": "outcome", "ignore": ["mrn"]}


@pytest.fixture
def base():
    return STUDY


@pytest.fixture
def first_reply(run, tmp_path):
    """The error with which a site of 300 meets a study, or None."""
    sites = floored_sites(save(tmp_path, a=patients(300, 0), b=patients(300, 1)), tmp_path)

    def go(changes):
        sites.exchanged.clear()
        with suppress(InputError):
            run(changes, engine=sites)
        reply = sites.asked("a", "description")[0][1]
        return reply.error.reason if reply.has_error() else None

    return go


def test_bounds_do_not_find_the_highest_value(first_reply):
    highest = patients(300, 0).pressure.max()
    for low in (highest - 0.75, highest + 0.25):
        bounds = {"data.bounds": {"pressure": [low, low + 0.25]}}
        assert first_reply(bounds | {"data.confirm": ["pressure"]}) is None
        assert '"code":"bad-values","key":"data.bounds"' in first_reply(bounds)


def test_a_list_of_labels_does_not_find_the_highest_value(first_reply, tmp_path):
    highest, replies = int(patients(300, 0).pressure.max()), set()
    for top in (highest, highest + 1):
        data = {"label": "pressure", "ignore": ["mrn", "outcome"]}
        mapped = {"label_map": {str(v): "low" if v < 130 else "high" for v in range(top)}}
        for lists in (
            mapped,
            mapped | {"classes": ["low", "high"]},
            {"classes": list(map(str, range(top)))},
        ):
            replies.add(first_reply({"data": data | lists}))
    assert replies == {'{"fault":{"code":"setting-differs","key":"data.label"}}'}
    allowed = read_site(tmp_path / "a.csv", ReadOptions(**data, **mapped), own=ReadOptions(**data))
    assert allowed.classes == ["high", "low"]


def test_a_few_values_that_are_no_codes_count_as_missing_at_a_real_site(tmp_path):
    table, options = patients(100, 0), ReadOptions(**READING, codes=["pressure"])
    table.loc[:3, "pressure"] += 0.5
    save(tmp_path, few=table, more=table.assign(pressure=[-1.0] * 5 + [1.0] * 95))
    rows = read_site(tmp_path / "few.csv", options)
    assert np.isnan(rows.x).sum() == np.isnan(rows.x[:4, 1]).sum() == 4
    assert "count as missing: under 10 in pressure" in str(rows.notes)
    for reader, name in ((read, "few.csv"), (read_site, "more.csv")):
        with pytest.raises(InputError, match="not whole numbers"):
            reader(tmp_path / name, options)


@pytest.mark.parametrize("high", [1, 6])
def test_honest_bounds_on_a_marker_that_few_have_are_not_refused(run, tmp_path, high):
    tables = {name: patients(300, seed).assign(troponin=0.0) for seed, name in enumerate("ab")}
    for own in tables.values():
        own.loc[:23, "troponin"] = [*(80.0 + np.arange(high)), *np.arange(1.0, 25 - high)]
    sites = floored_sites(save(tmp_path, **tables), tmp_path)
    assert len(run({"data.bounds": {"troponin": [0.5, 50]}}, engine=sites).history) == 1


@pytest.mark.parametrize(
    ("others", "changes", "expected"),
    [
        (
            "b",
            {"data.bounds": {"pressure": [129.5, 130.5]}, "data.confirm": ["*"]},
            "would single them out",
        ),
        ("b", {"data.classes": ["ill", "well"]}, "even if one patient causes it"),
        ("b", {}, "too few people here are of the class odd"),
        ("bcdefghij", {"strategy.min_clients": 2}, "any strategy.min_clients at 6 or more"),
    ],
)
def test_the_operator_sees_a_refusal_before_the_server_can(
    run, tmp_path, others, changes, expected
):
    table = patients(100, 0)
    table.loc[0, "outcome"] = "odd"
    tables = {name: patients(30, seed) for seed, name in enumerate(others, 1)}
    sites = floored_sites(save(tmp_path, a=table, **tables), tmp_path)
    sites.start("a", approve=None, min_rows=5)
    sites.offline |= set(others)
    with pytest.raises(RunError, match="a: its operator has not approved"):
        run(changes | {"strategy.timeout": 0.05, "data": {"holdout": 0, "test": 0}}, engine=sites)
    words = sites.approval_record("a").waiting().words
    assert expected in words and "blurred by a few rows' worth of noise" in words


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [{"min_clients": 2}, {"fraction": 0.2}])
def test_one_persons_flag_does_not_train_in_a_small_sum_of_many_sites(run, tmp_path, strategy):
    tables = {name: patients(30, seed).assign(flag=0) for seed, name in enumerate("abcdefghij")}
    tables["a"].loc[0, "flag"], tables["j"]["flag"] = 1, np.arange(30) % 2
    sites = floored_sites(paths := save(tmp_path, **tables), tmp_path)
    changes = {"strategy": strategy, "rounds": 2, "data": {"sites": paths, "holdout": 0, "test": 0}}
    assert np.array_equal(run(changes, engine=sites).vector, run(changes).vector)
    rows = sites.sites["a"]._admitted[-1]
    assert not rows.tensors("train")[0][:, rows.plan.agreed.input_names.index("flag")].any()


@pytest.mark.parametrize("usual", [0, 101])
def test_a_code_that_one_person_has_is_not_used(tmp_path, usual):
    save(tmp_path, a=patients(60, 0).assign(flag=[7] + [usual] * 59))
    rows = read_site(tmp_path / "a.csv", ReadOptions(**READING, codes=["flag"]))
    schema = describe(split_site(rows, "a", 0, 0, 0), 5)
    assert torch.equal(
        Encoder(schema)(rows.tensors(schema)[0])[:, 0], torch.full((60,), 1.0 * usual)
    )
