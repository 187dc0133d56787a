"""The steps that a site and a server take through a Task, against independent references."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jinja2 import Environment, PackageLoader
from sklearn.metrics import accuracy_score, log_loss

from nucfl import InputError
from nucfl.calibration import fit_temperature
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Pool
from nucfl.config.sections import Config
from nucfl.runs.records import SiteResult, Summary
from nucfl.tasks import known_queries, task_of

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=1200)
LOGITS = 3 * (RNG.normal(size=(1200, 3)) + np.eye(3)[LABELS])
SITES = {"pool": SiteResult(examples=1)}
SUMMARY = Summary(rounds=1, kept_round=1, classes=["a", "b", "c"], mean_beta=0, sites=SITES)
TASK = task_of(SUMMARY)


def test_the_objective_shifts_the_logits_by_the_sites_class_counts():
    logits = torch.tensor(LOGITS[:4]).float()
    targets = TASK.encode(torch.tensor([0, 0, 0, 1]), None, None, 1)
    base = TASK.base_loss(Config().calibration)
    objective = TASK.objective(base, TASK.penalties["dca"], targets, lambda counts: counts)
    expected = F.cross_entropy(logits + torch.tensor([3, 1, 0]), targets)
    assert objective(logits, targets, 0.0).item() == pytest.approx(expected.item())


def test_the_servers_steps_ask_only_known_queries_and_match_the_pooled_rows():
    asked, notes = [], []

    class Spy(Pool):
        def each(self, query):
            asked.append(type(query))
            return super().each(query)

    pool = Spy(Pool.of(LOGITS, LABELS, print).predict, TASK.outputs, notes.append)
    config = Config(decision={"coverage": 0.9}, evaluation={"positive": "b"})
    TASK.check(config)
    metrics = TASK.round_metrics(pool.sum(TASK.round_query(config)).sums)
    assert metrics["accuracy"] == pytest.approx(accuracy_score(LABELS, LOGITS.argmax(1)))
    loss = pytest.approx(log_loss(LABELS, TASK.link(LOGITS)))
    query = TASK.loss_query()
    assert query.raw_loss(pool.sum(query).sums) == loss and asked[-1] is TASK.loss_query

    unnamed = TASK.fit_calibrator(pool, Config()).values["temperature"]
    assert unnamed == pytest.approx([fit_temperature(LOGITS, LABELS)], rel=1e-5)
    calibrator = Calibrator.of("logistic", TASK.fit_calibrator(pool, config).values)
    thresholds = TASK.fit_thresholds(pool, config, calibrator)
    summary = SUMMARY.model_copy(deep=True)
    assert TASK.evaluate(summary, pool, config, calibrator, thresholds, {}) == ("pool",)
    assert summary.clinical.observed == (LABELS == 1).sum()
    alone = TASK.measure(pool, config, calibrator, thresholds, {})
    assert alone.raw == summary.raw and 0.9 <= alone.measured.covered < 0.92
    assert TASK.describe_outputs(pool, calibrator)["class_mix_rows"] == 1200
    assert set(asked) <= set(known_queries()) and not notes

    source = PackageLoader("nucfl.report").get_source(Environment(), "model.html")[0]
    assert all(f'"{name}": ' in source for name in TASK.report_sections(alone))


def test_donated_rows_name_their_donors():
    donor = Pool(Pool.of(LOGITS, LABELS, print).predict, 3, print, "north")
    fit = TASK.fit_calibrator(donor, Config(posthoc={"source": "donated"}))
    assert (fit.rows, fit.sites) == (5, ("north",))


@pytest.mark.parametrize(
    ("evaluation", "words"),
    [({"subgroups": ["sex"]}, "Name it in evaluation.positive"), ({"positive": "z"}, "positive")],
)
def test_a_config_that_does_not_suit_the_classes_is_refused(evaluation, words):
    with pytest.raises(InputError, match=words):
        TASK.check(Config(evaluation=evaluation))
