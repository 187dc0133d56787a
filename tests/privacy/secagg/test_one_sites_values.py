"""Ways to one site's values that go around the masks: by its state, by zeros, and by subtracting.

A mock server takes each of them, and the sites give it nothing to open.
"""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from masked_sites import MASKED, UPDATES, DefaultSites, MaskedSites, step_of

from nucfl.config.policy import SitePolicy, plan_settings
from nucfl.config.values import merge_config, nest_keys
from nucfl.errors import InputError, QuorumLostError
from nucfl.learners import sgd
from nucfl.privacy.secagg import wire
from nucfl.privacy.secagg.site import Masks
from nucfl.protocol.messages import Assignment, Instruction
from nucfl.protocol.records import ALGORITHM
from nucfl.protocol.requests import LocalTraining
from nucfl.study.config import load_config

STATEFUL = {"strategy.name": "feddyn", "posthoc.method": "none", "evaluation.every": 0}


@pytest.fixture
def base(base, rows, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    base["data"]["sites"].append(rows("d", 70, 4))
    base["training"]["epochs"] = 1
    return base


@pytest.fixture
def strict(base, tmp_path):
    return MaskedSites(base["data"]["sites"], tmp_path / "state")


@pytest.fixture(params=["true", "updates"])
def whole(request, base, tmp_path):
    """Sites that join only a sum of all four, and the settings of their run."""
    if request.param == "updates":
        return DefaultSites(base["data"]["sites"], tmp_path), UPDATES | {"strategy.min_clients": 4}
    sites = MaskedSites(base["data"]["sites"], tmp_path)
    for name in sites.paths:
        sites.start(name, min_cohort=4)
    return sites, MASKED


def opened(sites, number):
    """The sums of that round for which any site was brought to reveal its shares."""
    steps = (step_of(m) for _, m, _ in sites.exchanged if Instruction.read(m).round == number)
    return {name for step in steps if step and step.step == "unmask" for name in step.by_sum}


def states_behind(sites, number):
    """By site, the state from which it made its last masked update of that round."""
    return {
        name: Assignment.read(message).accepted
        for name, message, reply in sites.exchanged
        if Instruction.read(message).round == number
        and reply.has_content()
        and wire.MASKED + "update" in reply.content
    }


def send_states(monkeypatch, number, choose):
    """The mock server names other states in that round, and signs them as it would true ones."""

    def make_setup(run, state, now, *more, honest=sgd._make_setup):
        setup = honest(run, state, now, *more)
        return replace(setup, tokens=choose(setup.tokens)) if now == number else setup

    monkeypatch.setattr(sgd, "_make_setup", make_setup)


def test_a_site_is_not_told_another_state_than_the_one_that_all_signed(run, whole):
    sites, masks = whole

    def drop_state(name, number, step, message):
        if (number, step) == (2, "mask") and name != "a":
            told = Assignment.read(message).model_copy(update={"accepted": None})
            message.content[ALGORITHM] = told.to_record()

    sites.before = drop_state
    with pytest.raises(QuorumLostError, match="not those that the whole cohort signed"):
        run(STATEFUL | masks, engine=sites)
    assert not opened(sites, 2)


@pytest.mark.slow
def test_a_reset_of_all_sites_but_one_becomes_a_reset_of_all(run, whole, monkeypatch):
    sites, masks = whole
    send_states(monkeypatch, 2, lambda tokens: {k: v for k, v in tokens.items() if k == "a"})
    run(STATEFUL | masks | {"rounds": 2}, engine=sites)
    assert states_behind(sites, 2) == dict.fromkeys("abcd")
    assert all("last confirmed sum" in "".join(log) for log in sites.logs.values())


@pytest.mark.slow
def test_a_site_does_not_go_back_to_an_earlier_state(run, whole, monkeypatch):
    sites, masks = whole
    send_states(monkeypatch, 3, lambda tokens: tokens and states_behind(sites, 2))
    run(STATEFUL | masks, engine=sites)
    assert states_behind(sites, 3) == dict.fromkeys("abcd")
    assert all("last confirmed sum" in "".join(log) for log in sites.logs.values())


@pytest.mark.slow
def test_state_from_a_sum_that_nobody_confirmed_is_not_used_by_one_site_alone(
    run, whole, monkeypatch, tmp_path
):
    """The others have confirmed nothing, so they cannot know that they are being reset."""
    sites, masks = whole
    send_states(monkeypatch, 2, lambda tokens: {k: v for k, v in tokens.items() if k == "a"})

    def forget_confirming(record):
        for folder in tmp_path.glob("*/*/masks/confirmed"):
            shutil.rmtree(folder)

    run(STATEFUL | masks | {"rounds": 2}, engine=sites, on_round=forget_confirming)
    assert states_behind(sites, 2) == dict.fromkeys("abcd")


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"evaluation.external": ["b", "c", "d"]}, "evaluation.external"),
        ({"strategy.name": "fedmr"}, "strategy.name"),
        ({"posthoc.source": "donated"}, "posthoc.source"),
    ],
)
def test_a_site_repeats_the_checks_that_a_mock_server_skips(run, strict, monkeypatch, changes, key):
    def edit_plan(*arguments):
        return merge_config(plan_settings(*arguments), nest_keys(changes))

    monkeypatch.setattr("nucfl.server.roster.plan_settings", edit_plan)
    with pytest.raises(InputError, match=f"past a limit .*{key}"):
        run(MASKED, engine=strict)
    assert all(reply.has_error() for *_, reply in strict.exchanged)


@pytest.mark.parametrize("masks", [MASKED, UPDATES], ids=["true", "updates"])
def test_a_site_with_no_rows_joins_no_sum_whatever_its_floor(masks):
    config = load_config(masks)
    protection, so_far = Masks(config, SitePolicy(min_rows=0), None), LocalTraining.disclose(config)
    assert protection.disclose(LocalTraining, so_far, 0).withheld == "no rows"
    assert not protection.disclose(LocalTraining, so_far, 1).withheld


AGAIN = MASKED | {"rounds": 1, "evaluation.bins": 10, "strategy.timeout": 0.2}


@pytest.mark.slow
def test_a_resume_without_one_site_opens_no_second_sum_and_finishes_once_it_is_back(
    run, strict, tmp_path
):
    first = run(MASKED | {"rounds": 1}, out := tmp_path / "out", strict)
    strict.exchanged.clear()
    strict.offline.add("d")
    with pytest.raises(QuorumLostError, match=r"opened with d, .*subtracted.*as they were"):
        run(AGAIN, out, strict, True)
    assert not opened(strict, 1)
    strict.offline.clear()
    again = run(AGAIN, out, strict, True)
    assert again.summary["scope"] == first.summary["scope"]
    assert np.array_equal(again.vector, first.vector)


def test_a_resume_with_one_more_site_keeps_to_the_first_cohort(run, strict, tmp_path):
    strict.drop("d", 1, "advertise")
    first = run(MASKED | {"rounds": 1}, tmp_path / "out", strict)
    strict.drop("", 0, "advertise")
    again = run(AGAIN, tmp_path / "out", strict, True)
    assert again.summary["scope"] == first.summary["scope"]
    assert again.summary["scope"]["evaluation"]["missing"] == ["d"]


@pytest.mark.slow
def test_more_rounds_without_one_site_do_not_evaluate_the_finished_model_again(
    run, strict, tmp_path
):
    run(MASKED | {"rounds": 1}, tmp_path / "out", strict)
    strict.drop("d", 2, "advertise")
    longer = run(MASKED | {"rounds": 2}, tmp_path / "out", strict, True)
    steps = [step for _, message, _ in strict.exchanged if (step := step_of(message))]
    with_update = [s.by_sum for s in steps if s.step == "unmask" and "update" in s.by_sum]
    assert with_update and all(len(sums) == 1 for sums in with_update)
    assert longer.summary["scope"]["evaluation"]["missing"] == ["d"]


def test_the_sites_hold_a_mock_server_that_forgets_the_cohort_to_it(run, strict, tmp_path):
    run(MASKED | {"rounds": 1}, out := tmp_path / "out", strict)
    shutil.rmtree(out / "checkpoint/masks/cohorts", ignore_errors=True)
    for name in strict.paths:
        strict.start(name)
    strict.exchanged.clear()
    strict.offline.add("d")
    with pytest.raises(QuorumLostError, match="was confirmed for other sites"):
        run(AGAIN, out, strict, True)
    assert not opened(strict, 1)
