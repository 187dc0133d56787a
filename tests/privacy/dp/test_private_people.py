"""With data.group, a private run protects a person, and no count tells who is a patient."""

import json

import dp_accounting as google
import numpy as np
import pandas as pd
import pytest
from real_sites import RealSites

from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.splits import split_holdout
from nucfl.errors import InputError
from nucfl.privacy.dp.noise import SecretStream
from nucfl.privacy.dp.people import split_people
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import Instruction
from nucfl.protocol.records import ARRAYS, EXAMPLES, METRICS, from_record
from nucfl.runs.migrations import migrate_checkpoint_2
from nucfl.study.config import load_config

STUDY = {
    "privacy.epsilon": 3,
    "rounds": 1,
    "model.name": "linear",
    "training.epochs": 1,
    "training.batch_size": 100,
    "data.group": "mrn",
    "data.classes": ["ill", "well"],
    "data.bounds": {"age": [0, 120]},
}


def visits(people, seed=0):
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(people), rng.integers(1, 6, people))
    age = (rng.normal(60, 12, people)[who] + rng.normal(0, 2, len(who))).round(1)
    label = np.where(age + rng.normal(0, 6, len(who)) > 60, "ill", "well")
    return pd.DataFrame({"mrn": [f"M{seed}-{n}" for n in who], "age": age, "label": label})


@pytest.fixture
def site_with(tmp_path):
    def start(*frames, **policy):
        paths = [tmp_path / f"{name}.csv" for name in "abc"[: len(frames)]]
        for frame, path in zip(frames, paths, strict=True):
            frame.to_csv(path, index=False)
        sites = RealSites(paths, tmp_path / "state")
        for name in sites.paths:
            sites.start(name, **policy)
        return sites

    return start


def sizes_in(replies):
    texts = (read_answer(reply, "description").text for _, reply in replies)
    return [json.loads(text)["examples"] for text in texts]


@pytest.mark.slow
def test_a_run_learns_and_every_count_that_leaves_is_one_noised_count_of_people(run, site_with):
    sites = site_with(visits(1500), visits(1500, 1), epsilon=3, min_rows=5)
    summary = run(STUDY | {"rounds": 2, "training.lr": 0.3}, engine=sites).summary
    assert summary["raw"]["accuracy"] == pytest.approx(0.85, abs=0.08)
    assert summary["raw"]["count"] == pytest.approx(600, abs=110)
    *_, size = sizes_in(sites.asked("a", "description"))
    assert size == pytest.approx(900, abs=150) and summary["sites"]["a"]["examples"] == size
    assert {reply.content[METRICS][EXAMPLES] for _, reply in sites.asked("a", "update")} == {size}
    assert dict(sites.answers("a"))["scaling"]["rows"] == size
    assert sites.ledger("a").spent()[0] == 3

    for site in summary["privacy"]["sites"].values():
        step = google.GaussianDpEvent(site["noise_multiplier"])
        steps = google.PoissonSampledDpEvent(site["sample_rate"], step)
        training = [google.SelfComposedDpEvent(steps, site["steps"])]
        training = google.ComposedDpEvent([*training, google.ZCDpEvent(site["scaling_rho"])])
        held_out = google.ZCDpEvent(site["statistics_rho"])
        for kind, event in (("training", training), ("statistics", held_out)):
            rest = google.rdp.RdpAccountant().compose(event).get_epsilon(site["delta"])
            assert rest + site[f"{kind}_count_epsilon"] == pytest.approx(3, rel=0.01)


def test_a_seed_cannot_be_aimed_to_tell_whether_a_named_person_is_a_patient(run, site_with):
    """Under the public split, this seed holds out M0-7 and nobody else."""
    aimed = STUDY | {"seed": 43100, "data.holdout": 1e-4, "privacy.epsilon": 1}
    frame = visits(200)
    sites = site_with(frame[frame["mrn"] != "M0-7"], pinned={"data.group": "mrn"})
    # With nobody held out, a site once stayed silent.
    assert run(aimed, engine=sites).summary["posthoc"]["rows"] >= 1


@pytest.mark.slow
def test_a_count_has_the_noise_that_was_paid_for_and_a_restart_repeats_it(run, site_with):
    sites = site_with(visits(300))
    run(STUDY | {"data.holdout": 0, "data.test": 0, "posthoc.method": "none"}, engine=sites)
    (_, first), (message, reply) = sites.asked("a", "description")
    assert sizes_in([(None, first)]) == [1000]  # the same at every site
    sites.start("a")
    assert sizes_in([(None, sites.send_again("a", message))]) == sizes_in([(None, reply)])
    plan = json.loads(Instruction.read(message).plan_json)
    plans = (json.dumps(plan | {"experiment": f"{n:x}"}) for n in range(60))
    noise = (
        np.array(sizes_in((0, sites.send_again("a", message, plan_json=p)) for p in plans)) - 300
    )
    assert 0.5 < np.abs(noise).mean() * 0.05 * 3 < 1.8  # a Laplace variable's mean size is 1 / ε
    assert sites.ledger("a").spent()[0] == 3 * 61


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.name": "toys:normed"}, "BatchNorm"),
        ({"data.limit": 50}, "depend on the other people"),
        ({"privacy.epsilon": 4}, "b: its privacy budget"),
    ],
)
def test_a_refused_study_costs_nothing_and_gets_no_count(run, site_with, changes, words):
    sites = site_with(visits(100), visits(100, 1))
    sites.start("b", epsilon=3)
    with pytest.raises(InputError, match=words):
        run(STUDY | changes, engine=sites)
    assert sites.ledger("a").spent()[0] == 0
    assert set(sizes_in(sites.asked("a", "description"))) <= {1000}


def test_a_site_with_nobody_to_train_on_answers_like_any_other(run, site_with):
    sites = site_with(visits(20))
    result = run(STUDY | {"data.holdout": 1 - 1e-9, "data.test": 1e-10}, engine=sites)
    assert not any(reply.has_error() for *_, reply in sites.exchanged)
    assert np.isfinite(result.vector).all() and result.summary["raw"]


def test_the_floor_goes_by_the_noised_count(run, site_with, monkeypatch):
    def count(rows, _):
        return {"train": 4 if rows.name == "c" else 50, "calibration": 5, "conformal": 0, "test": 4}

    monkeypatch.setattr("nucfl.privacy.dp.site.count_people", count)
    sites = site_with(visits(8), visits(300, 1), visits(300, 2), min_rows=5)
    summary = run(STUDY, engine=sites).summary
    assert summary["sites"].keys() == {"a", "b"} and "starts without: c" in " ".join(
        summary["notes"]
    )
    assert (summary["posthoc"]["rows"], summary["raw"]) == (10, None)


def test_no_person_straddles_splits_and_none_moves_another(tmp_path):
    visits(400).to_csv(tmp_path / "a.csv", index=False)
    rows = read_site(tmp_path / "a.csv", ReadOptions(group="mrn"))
    config = load_config(STUDY | {"data.holdout": 0.4})

    def sides(some, secret):
        split = split_people(some, config, secret)
        parts = split.train, *split_holdout(split.holdout, config.seed), split.test
        assert sum(len(set(part.groups)) for part in parts) == len(set(some.groups))
        return [sorted(part.x[:, 0].tolist()) for part in parts]

    whole, fewer = (
        sides(rows, 1),
        sides(rows.take(np.flatnonzero(rows.groups != rows.groups[0])), 1),
    )
    assert sum(own != other for own, other in zip(whole, fewer, strict=True)) == 1
    assert all(own != other for own, other in zip(whole, sides(rows, 2), strict=True))


def test_a_person_with_many_rows_moves_an_update_by_no_more_than_the_clip(
    run, site_with, monkeypatch
):
    monkeypatch.setattr(SecretStream, "add_noise", lambda _, g, __, then_scale: g.mul_(then_scale))
    sizes = {"train": 50, "calibration": 0, "conformal": 0, "test": 0}
    monkeypatch.setattr("nucfl.privacy.dp.site.count_people", lambda *_: sizes)
    monkeypatch.setattr("nucfl.privacy.dp.server.scaling_query", lambda _: None)
    study = STUDY | {"data.holdout": 0, "data.test": 0, "posthoc.method": "none"}
    study |= {"privacy.clip": 0.1, "training.lr": 0.1, "training.momentum": 0}
    frequent = pd.DataFrame({"mrn": "X", "age": [119.0] * 40, "label": "well"})
    updates = []
    for frame in (visits(50), pd.concat([visits(50), frequent])):
        run(study, engine=(sites := site_with(frame)))
        updates.append(from_record(sites.asked("a", "update")[0][1].content[ARRAYS])["parameters"])
    assert 0.99 * 0.1 < 50 / 0.1 * np.linalg.norm(updates[0] - updates[1]) <= 0.1 * 1.001


class StopError(Exception):
    pass


def stop(*_):
    raise StopError


@pytest.mark.slow
@pytest.mark.parametrize("before_counts", [False, True])
def test_a_resume_keeps_the_split_and_the_counts_at_no_cost(
    run, site_with, tmp_path, monkeypatch, before_counts
):
    frames, study = (visits(200), visits(200, 1)), STUDY | {"rounds": 2}
    with monkeypatch.context() as patch, pytest.raises(StopError):
        if before_counts:
            patch.setattr("nucfl.server.roster.Roster.describe_again", stop)
        run(study, tmp_path / "out", site_with(*frames, epsilon=3), on_round=stop)
    result = run(study, tmp_path / "out", sites := site_with(*frames, epsilon=3), resume=True)
    first, second = ({n: c["examples"] for n, c in r["clients"].items()} for r in result.history)
    assert first == second and len(first) == 2 and 1000 not in first.values()
    assert result.summary["raw"] and sites.ledger("a").spent()[0] == 3


def test_a_masked_simulation_resumes_and_goes_without_a_penalty_that_noise_would_steer(
    run, site_with, tmp_path
):
    paths = site_with(*(visits(100, seed) for seed in range(3))).paths.values()
    study = STUDY | {"data.sites": list(map(str, paths)), "privacy.secure_aggregation": True}
    study |= {"rounds": 2, "calibration.loss": "global-dca", "strategy.name": "feddyn"}
    with pytest.raises(StopError):
        run(study, tmp_path / "out", on_round=stop)
    result = run(study, tmp_path / "out", resume=True)
    assert [(len(line["clients"]), line["pressure"]) for line in result.history] == [(3, 0)] * 2
    assert "trains without global-dca" in " ".join(result.summary["notes"])


def test_a_released_run_that_protected_rows_stops_with_that_cause():
    with pytest.raises(InputError, match="finish it with the earlier version"):
        migrate_checkpoint_2({"fixed": {"privacy.epsilon": 1.0, "data.group": "mrn"}})
