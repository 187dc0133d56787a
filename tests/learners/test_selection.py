"""Keeping the best round, and only as much of a network as held-out rows support."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from real_sites import PRIVATE
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import nucfl
from nucfl import InputError
from nucfl.calibration.query import StoredPredictions
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.splits import split_holdout, split_site
from nucfl.engines.local_run import is_small
from nucfl.evaluation.selection_loss import SelectionLoss
from nucfl.learners.selection import NOISE
from nucfl.study.config import load_config

OVERFITS = {
    "rounds": 6,
    "model.name": "mlp",
    "training": {"lr": 0.05, "epochs": 6},
    "posthoc.method": "none",
    "data.holdout": 0.5,
}
LAST = {"training.keep": "last"}


def summed_loss(logits, labels):
    return log_loss(labels, softmax(logits, 1), normalize=False)


def loss_after_temperature(logits, labels):
    return minimize_scalar(lambda s: summed_loss(s * logits, labels), bounds=(1 / 8, 4)).fun


def measure(logits, labels, groups=None, floor=1):
    query = SelectionLoss()
    query.check(sums := query.compute(StoredPredictions(logits, labels, groups, floor=floor)), 3)
    return sums, query.calibrated_loss(sums)


@pytest.fixture
def overconfident():
    logits = np.random.normal(size=(2000, 3))
    return 2.4 * logits, (logits + np.random.gumbel(size=logits.shape)).argmax(1)


def test_a_round_is_judged_by_its_loss_after_a_temperature(overconfident):
    expected = loss_after_temperature(*overconfident)
    assert measure(*overconfident)[1] == pytest.approx(expected, abs=0.1)


def test_a_risk_is_judged_after_an_intercept_too():
    scores, query = np.random.normal(size=1000), SelectionLoss()
    labels = (np.random.random(1000) < expit(scores - 1)).astype(int)
    logits = np.column_stack([0 * scores, 2 * scores - 1])
    fitted = LogisticRegression(C=1e9).fit(logits, labels).predict_proba(logits)
    lowest = log_loss(labels, fitted, normalize=False)
    loss = query.calibrated_loss(query.compute(StoredPredictions(logits, labels)))
    assert lowest <= loss < lowest + NOISE < loss_after_temperature(logits, labels) - 10


def test_copies_of_a_persons_row_add_no_evidence(overconfident):
    copied = [np.repeat(each, 4, 0) for each in (*overconfident, np.arange(2000))]
    assert measure(*copied)[1] == pytest.approx(measure(*overconfident)[1])


def test_under_a_floor_the_sums_are_rounded(overconfident):
    (sums, loss), exact = measure(*overconfident, floor=5), measure(*overconfident)[1]
    assert not (sums["loss"] * 16 % 1).any() and loss == pytest.approx(exact, abs=0.1)


@pytest.mark.slow
def test_the_kept_round_is_the_last_within_noise_of_the_lowest_loss(run, base):
    halves = [
        split_holdout(split_site(read_site(Path(p), ReadOptions()), n, 0, 0.5, 0.2).holdout, 0)[0]
        for n, p in zip("abc", base["data"]["sites"], strict=True)
    ]
    x, y = (np.concatenate([getattr(half, key) for half in halves]) for key in "xy")
    best, path, vectors, losses = run(OVERFITS), None, [], []
    for number in range(1, 7):
        last = run(OVERFITS | LAST | {"rounds": number}, path, resume=number > 1)
        path, probs = last.path, nucfl.load(last.path).predict_proba(x)
        vectors.append(last.vector)
        losses.append(loss_after_temperature(np.log(probs.clip(1e-300)), y))
    kept = np.flatnonzero(np.array(losses) < min(losses) + NOISE)[-1]
    assert np.argmin(losses) < kept < 5 and best.summary["kept_round"] == kept + 1
    assert np.array_equal(best.vector, vectors[kept])


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"strategy.fraction": 0.7}])
def test_a_resume_may_add_rounds_and_guarantees(run, changes):
    then = OVERFITS | changes | {"decision.coverage": 0.5}
    resumed = run(then, run(OVERFITS | changes | {"rounds": 2}).path, resume=True)
    unbroken = run(then)
    assert np.array_equal(resumed.vector, unbroken.vector) and resumed.summary == unbroken.summary


def test_a_resume_that_ends_a_run_early_judges_its_last_round(run, tmp_path):
    def stop(line):
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run({}, tmp_path / "broken", on_round=stop)
    assert run({"rounds": 2}, tmp_path / "broken", resume=True).summary["kept_round"] == 2


def test_only_the_last_round_takes_an_exchange_of_its_own(run, real_sites):
    run(engine=(sites := real_sites()))
    kinds = [message.metadata.message_type for message, _ in sites.asked("a", "selection")]
    assert [kind == "train" for kind in kinds] == [True, True, False]


def test_rounds_are_compared_on_the_same_sites(run, real_sites):
    sites, settings = real_sites(), {**OVERFITS, "strategy.timeout": 0.05, "rounds": 3}
    run(settings, engine=sites, on_round=lambda line: line["round"] == 2 and sites.offline.add("c"))
    assert sum("at several scales" in line for line in sites.logs["a"]) == 3 + 1


@pytest.mark.parametrize("more", [{}, {"decision.coverage": 0.5}])
def test_a_site_answers_only_if_both_halves_keep_the_floor(run, rows, real_sites, more):
    """Five held-out rows and four more, whose sum the whole holdout's would give away."""
    paths = [rows("a", 45), rows("b", 50, 1), rows("c", 90, 2)]
    sites = real_sites(paths)
    for name in "abc":
        sites.start(name, min_rows=5)
    run({"data.sites": paths, "rounds": 1, "privacy.min_rows": 5, **more}, engine=sites)
    assert [n for n in "abc" if "selection" in dict(sites.answers(n))] == ["b", "c"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"data.holdout": 0},
        {"data.share": "none"},
        {"data.holdout": 0.05, "privacy.min_rows": 5},
        PRIVATE,
    ],
)
def test_the_default_gives_way_to_the_last_round(run, changes):
    result = run({"rounds": 2, **changes})
    assert result.summary["kept_round"] == 2
    stored = tomllib.loads((result.path / "config.toml").read_text())
    assert run(stored, result.path, resume=True).summary["kept_round"] == 2


@pytest.mark.parametrize(
    "data, words", [({"holdout": 0}, "holdout"), ({"share": "none"}, "consents")]
)
def test_asking_for_the_best_needs_held_out_rows(run, data, words):
    with pytest.raises(InputError, match=words):
        run({"training.keep": "best", "data": data})


def test_a_checked_config_still_gives_way():
    assert load_config(load_config(), ["data.holdout=0"]).training.keep == "last"


def test_rounds_that_no_site_can_judge_are_not_thrown_away(run):
    path = run({"rounds": 1}).path
    assert run({"data.share": "none"}, path, resume=True).summary["kept_round"] == 3


def draw_table(rows, seed, interaction):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    logits = x[:, 2] + interaction * x[:, 0] * x[:, 1]
    ill = logits + rng.logistic(size=rows) > 0
    return pd.DataFrame(x, columns=list("pqrs")).assign(label=np.where(ill, "yes", "no"))


@pytest.fixture
def table(tmp_path):
    def settings(interaction, **changes):
        paths = [str(tmp_path / f"{name}.csv") for name in "abc"]
        for seed, path in enumerate(paths):
            draw_table(300, seed, interaction).to_csv(path, index=False)
        training = {"epochs": 2, "batch_size": 32, "lr": 0.03}
        usual = {"data.sites": paths, "model.name": "auto", "rounds": 6, "training": training}
        return {**usual, "posthoc.method": "none", **changes}

    return settings


def new_loss(result, interaction):
    rows = draw_table(2000, 9, interaction)
    return log_loss(rows.label, nucfl.load(result.path).predict_proba(rows.drop(columns="label")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedavg", "scaffold", "fedmr", "fedcross", "ccvr"])
def test_a_network_that_finds_an_interaction_is_kept(run, table, name):
    result = run(table(3, **{"strategy.name": name, "data.share": "samples"}))
    summary = result.summary
    assert summary["network_share"] > 0 and summary["kept_round"] > 0
    assert 0 < summary["mean_beta"] < 1
    assert new_loss(result, 3) < 0.56  # no regression gets under 0.65


@pytest.mark.slow
def test_a_last_layer_that_was_retrained_for_the_worse_is_undone(run, table):
    harmful = {"strategy.name": "ccvr", "strategy.head_lr": 5.0, "data.share": "samples"}
    result = run(table(3, **harmful))
    assert any("undone" in note for note in result.summary["notes"])
    assert np.array_equal(result.vector, run(table(3)).vector)


@pytest.mark.slow
def test_a_useless_network_is_given_up_and_leaves_the_regression(run, table, monkeypatch):
    monkeypatch.setattr("nucfl.learners.selection.PATIENCE_STEPS", 60)  # five rounds' steps
    result = run(table(0, rounds=30))
    summary = result.summary
    assert (summary["rounds"], summary["kept_round"], summary["network_share"]) == (6, 0, 0)
    assert not any(w.any() for name, w in result.weights.items() if name.startswith("network"))
    resumed = run(table(0, rounds=30), run(table(0, rounds=3)).path, resume=True)
    assert np.array_equal(resumed.vector, result.vector) and resumed.summary == summary
    longer = run(table(0, rounds=40), result.path, resume=True).summary
    longer["identity"]["study"] = summary["identity"]["study"]  # more rounds are another study
    assert longer == summary


@pytest.mark.slow
def test_under_keep_last_every_round_runs_and_the_share_is_still_judged(run, table, monkeypatch):
    monkeypatch.setattr("nucfl.learners.selection.PATIENCE_STEPS", 1)
    summary = run(table(0, **LAST)).summary
    assert (summary["rounds"], summary["network_share"]) == (6, 0)
    assert run(table(3, **LAST)).summary["kept_round"] == 6


def test_a_network_that_diverges_does_not_lose_the_regression(run, table):
    result = run(table(0, **{"training.lr": 1e6}))
    assert result.summary["network_share"] == 0 and new_loss(result, 0) < 0.63
    assert any("ended early" in note for note in result.summary["notes"])


def test_a_network_that_no_site_has_the_rows_to_judge_is_soon_given_up(run, table):
    summary = run(table(3, rounds=30, **{"data.holdout": 0.02, "privacy.min_rows": 5})).summary
    assert (summary["rounds"], summary["network_share"]) == (4, 0)
    assert any("could be checked" in note for note in summary["notes"])


@pytest.mark.slow
def test_real_sites_give_the_network_of_a_simulation(run, table, real_sites):
    settings = table(3, rounds=3, privacy={"min_rows": 5, "secure_aggregation": "updates"})
    sites = real_sites(settings["data.sites"])
    real = run(settings, engine=sites)
    assert real.summary["network_share"] > 0
    assert real.vector == pytest.approx(run(settings).vector, abs=1e-4)


def test_a_default_run_on_a_large_table_does_without_ray(tmp_path):
    draw_table(5000, 0, 0).to_csv(tmp_path / "a.csv", index=False)
    sites = [read_site(tmp_path / "a.csv", ReadOptions())] * 4
    assert is_small(load_config(), sites)
    assert not is_small(load_config({"model.name": "mlp"}), sites)
