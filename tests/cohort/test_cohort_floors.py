"""The exchange on its own, without training, against an attacker who solves linear equations."""

from itertools import chain, combinations, product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from nucfl.client.rows import SiteRows, divide
from nucfl.cohort.figures import read_column
from nucfl.cohort.layout import Layout
from nucfl.cohort.server import _Exchange
from nucfl.config.policy import SitePolicy, plan_settings
from nucfl.config.sections import Config
from nucfl.core import Total, UnansweredError, add_answers
from nucfl.data.dataset import Dataset
from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.schema import Schema
from nucfl.protocol.messages import Plan

LEVELS = ["a", "b", "c"]
COLUMNS = [Column.of("ward", LEVELS), Column(name="age", kind="number")]


class Sites:
    """Each table has a ward's code, an age, a label y and perhaps a person."""

    def __init__(self, tables):
        config = Config()
        moments = [Moments(withheld=500), Moments(count=500, mean=60, squares=500 * 100)]
        fields = {"kind": "table", "shape": (2,), "classes": ["0", "1"], "columns": COLUMNS}
        rows = int(0.7 * sum(map(len, tables)))
        schema = Schema(**fields, rows=rows, moments=moments, min_rows=5)
        plan = Plan(experiment="0" * 16, settings=plan_settings(config, False), data_schema=schema)
        self.rows, self.sent = {}, []
        for name, table in zip("ABCDEFGHIJKLMNOP", tables, strict=False):
            x, y = table[["ward", "age"]].to_numpy(np.float32), table.y.to_numpy()
            groups = table.person.to_numpy() if "person" in table else None
            data = Dataset(x, y, ["0", "1"], name, "table", columns=COLUMNS, groups=groups)
            split = divide(data, name, config)
            self.rows[name] = SiteRows(name, split, plan, torch.device("cpu"), SitePolicy())
        members = {n: SimpleNamespace(examples=own.sizes["train"]) for n, own in self.rows.items()}
        self.state, layout = SimpleNamespace(sites=members), Layout(schema, config, 10)
        exchange = _Exchange(self, layout)
        totals, complements, names = exchange.pool(list(self.rows), is_by_site=True)
        self.overall, *self.by_outcome = (read_column(layout, own) for own in totals)
        columns = exchange.ask_columns(names, complements)
        self.by_site = {name: read_column(layout, own) for name, own in columns.items()}

    def ask(self, request, sites, observe=None):
        sums, answered = {}, []
        for name in sites:
            job = SimpleNamespace(rows=lambda name=name: self.rows[name], floor=5)
            if answer := request.answer(job).sums:
                request.check(answer, 2)
                sums = add_answers(sums, answer)
                answered.append(name)
                if observe:
                    observe(name, answer)
        if not answered:
            raise UnansweredError
        return Total(sums, tuple(answered))


def table(rng, rows, shares=(0.5, 0.3, 0.2, 0), risk=0.4):
    ward = rng.choice([0, 1, 2, np.nan], rows, p=shares)
    age = rng.normal(60, 10, rows).round()
    return pd.DataFrame({"ward": ward, "age": age, "y": (rng.random(rows) < risk) * 1})


def subsets(count):
    return chain.from_iterable(combinations(range(count), k) for k in range(1, count + 1))


def small_counts_given_away(sites):
    """The unknowns are the rows by site, by training or not, by outcome and by ward."""
    truth = np.zeros((len(sites.rows), 2, 2, 4))
    for place, rows in enumerate(sites.rows.values()):
        for is_held, part in ((0, rows.data.train), (1, rows.data.holdout), (1, rows.data.test)):
            ward = np.nan_to_num(part.x[:, 0], nan=3).astype(int)
            np.add.at(truth[place, is_held], (part.y, ward), 1)

    def select(*chosen):
        picked = np.zeros(truth.shape)
        axes = [
            range(n) if own is None else own for own, n in zip(chosen, truth.shape, strict=True)
        ]
        picked[np.ix_(*axes)] = 1
        return picked.ravel()

    published, names = [], list(sites.rows)
    groups = [
        (sites.overall, None, None),
        *((g, None, [k]) for k, g in enumerate(sites.by_outcome)),
    ]
    groups += [(own, [names.index(name)], None) for name, own in sites.by_site.items()]
    for group, where, outcome in groups:
        counts = [*group.inputs["ward"].counts.values(), group.inputs["ward"].missing]
        shown = [(select(where, None, outcome, [c]), n) for c, n in enumerate(counts)]
        shown += [(select(where, None, outcome, None), group.rows)]
        if outcome is None:
            shown += [(select(where, None, [int(k)], None), n) for k, n in group.outcome.items()]
        for picked, count in (pair for pair in shown if pair[1] is not None):
            assert count == picked @ truth.ravel()
            published.append(picked)
    # At worst, the server has every count of the training rows, and each split's outcomes.
    before = [select([s], [0], [k], [c]) for s, k, c in np.ndindex(len(names), 2, 4)]
    before += [select([s], [1], [k], None) for s, k in np.ndindex(len(names), 2)]
    choices = product(subsets(len(names)), ([1], None), subsets(2), subsets(4))
    asked = np.array([select(*chosen) for chosen in choices])
    counts = asked @ truth.ravel()

    def follow_from(known):
        return np.abs(asked @ np.linalg.pinv(known) @ known - asked).max(1) < 1e-6

    opened = follow_from(np.array(published + before)) & ~follow_from(np.array(before))
    is_small = opened & (counts < 5) | follow_from(np.array(published)) & (counts < 10)
    return counts[is_small & (counts > 0)].tolist()


@pytest.mark.parametrize("seed", range(25))
def test_no_difference_of_cells_counts_too_few_people(seed):
    rng = np.random.default_rng(seed)
    usual = rng.dirichlet([2, 1, 0.5, 0.3])
    sizes = [400, *rng.choice([6, 30, 100, 400], 3)]
    risks = rng.choice([0.03, 0.3, 0.5], 4)
    tables = [
        table(rng, n, rng.dirichlet(20 * usual + 0.01), r)
        for n, r in zip(sizes, risks, strict=True)
    ]
    assert small_counts_given_away(Sites(tables)) == []


def test_one_sites_rare_cell_costs_another_sites_and_not_the_total():
    rng = np.random.default_rng(0)
    tables = [table(rng, rows) for rows in (300, 400, 500)]
    tables[2]["ward"] = np.repeat([0, 1, 2], [300, 197, 3])
    sites = Sites(tables)
    expected = pd.concat(tables).ward.value_counts().sort_index().tolist()
    assert list(sites.overall.inputs["ward"].counts.values()) == expected
    shown = {
        n: [c is not None for c in g.inputs["ward"].counts.values()]
        for n, g in sites.by_site.items()
    }
    assert shown == {"A": [True, False, False], "B": [True] * 3, "C": [True, False, False]}


def test_sites_that_are_all_too_small_still_make_a_total():
    rng = np.random.default_rng(0)
    sites = Sites(tables := [table(rng, 9, (0.5, 0.5, 0, 0)) for _ in range(16)])
    whole = pd.concat(tables)
    assert not sites.by_site and sites.overall.rows == 144
    assert sites.overall.inputs["ward"].counts["a"] == (whole.ward == 0).sum()
    assert sites.overall.inputs["age"].mean == pytest.approx(whole.age.mean())


def test_many_rows_of_a_few_people_are_too_few():
    rng = np.random.default_rng(0)
    tables = [table(rng, 3000, (0.5, 0.5, 0, 0)).assign(person=np.arange(3000) // 20) for _ in "AB"]
    tables[0].loc[:179, "ward"] = 2
    sites = Sites(tables)
    assert sites.overall.inputs["ward"].counts["c"] is None and sites.overall.people == 300


@pytest.mark.parametrize("outliers", [[9000], [9000, 8000], [500] * 4])
def test_a_wild_value_withholds_every_mean_that_it_is_in(outliers):
    rng = np.random.default_rng(0)
    tables = [table(rng, 300) for _ in "ABC"]
    tables[0].loc[: len(outliers) - 1, "age"] = outliers
    sites = Sites(tables)
    for group in (sites.overall, *sites.by_outcome, sites.by_site["A"]):
        assert (group.inputs["age"].mean, group.inputs["age"].sd) == (None, None)
    assert sites.by_site["B"].inputs["age"].mean == pytest.approx(tables[1].age.mean())


def test_a_small_sites_outlier_is_hidden_among_half_of_all_rows():
    rng = np.random.default_rng(0)
    tables = [table(rng, rows) for rows in (30, 300, 400, 1500)]
    tables[0].loc[0, "age"] = 160
    sites = Sites(tables)
    assert sites.overall.inputs["age"].sd == pytest.approx(pd.concat(tables).age.std())
    assert [n for n, own in sites.by_site.items() if own.inputs["age"].sd is None] == ["A", "D"]


def test_a_few_values_beside_two_common_ones_cannot_be_solved_for():
    rng = np.random.default_rng(0)
    tables = [table(rng, 300).assign(age=rng.choice([50, 70], 300)) for _ in "AB"]
    assert Sites(tables).overall.inputs["age"].mean == pytest.approx(pd.concat(tables).age.mean())
    tables[0].loc[0, "age"] = 63
    assert Sites(tables).overall.inputs["age"].mean is None


@pytest.mark.parametrize("seed", range(3))
def test_a_few_missing_numbers_leave_a_rounded_mean(seed):
    rng = np.random.default_rng(seed)
    tables = [table(rng, 400) for _ in "ABC"]
    tables[0].loc[:1, "age"] = np.nan
    sites = Sites(tables)
    for group, rows in ((sites.overall, pd.concat(tables)), (sites.by_site["A"], tables[0])):
        age = group.inputs["age"]
        assert age.missing is None and age.is_rounded and age.mean == round(age.mean, 1)
        step = 1 if age.mean % 1 == age.sd % 1 == 0 else 0.1
        assert (age.mean, age.sd) == pytest.approx((rows.age.mean(), rows.age.std()), abs=step)
    assert not sites.by_site["B"].inputs["age"].is_rounded
