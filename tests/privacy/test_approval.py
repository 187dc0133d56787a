"""A site sends nothing until its operator has approved the study, and then only what it implies."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
from real_sites import PRIVATE

from nucfl import InputError, RunError
from nucfl.calibration.penalties import ConfidenceGap
from nucfl.config.values import merge_config, nest_keys
from nucfl.errors import UnapprovedError
from nucfl.evaluation.bins import EvaluationBins
from nucfl.privacy.approval.allowance import TRIES
from nucfl.privacy.approval.record import ApprovalRecord, Approvals, Proposal, approve_waiting
from nucfl.privacy.dp.ledger import Ledger
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import encode_requests
from nucfl.protocol.records import ARRAYS, from_record, to_record
from nucfl.study.config import load_config, planned_config, study_terms

QUICK = {"rounds": 1, "strategy.timeout": 0.2, "strategy.min_clients": 3}


@pytest.fixture
def sites(real_sites):
    """Site a has a careful operator."""
    (started := real_sites()).start("a", approve=None)
    return started


def waiting(run, sites, changes, **more):
    """The study that a waits with, once the server has given up on it."""
    sites.exchanged.clear()
    with pytest.raises(RunError, match="a: its operator has not approved the study"):
        run(changes, engine=sites, **more)
    said = {reply.error.reason for name, _, reply in sites.exchanged if name == "a"}
    assert said == {'{"fault":{"code":"unapproved"}}'}
    return sites.approval_record("a").waiting()


def approve(sites):
    record = sites.approval_record("a")
    record.approve(study := record.waiting())
    return study


def terms_of(base, changes):
    return study_terms(planned_config(load_config(merge_config(base, nest_keys(changes)))))


def write_table(path, seed):
    rng = np.random.default_rng(seed)
    columns = {"mrn": np.arange(120) // 2 + 1000 * seed, "age": rng.normal(60, 9, 120).round()}
    words = {"sex": rng.choice(["f", "m"], 120), "died": rng.choice(["no", "yes"], 120)}
    pd.DataFrame(columns | words | {"ward": rng.choice(["x", "y"], 120)}).to_csv(path, index=False)
    return str(path)


def test_the_study_is_shown_in_words_and_both_sides_say_what_they_wait_for(
    run, real_sites, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "nucfl")
    paths = [write_table(tmp_path / f"{name}.csv", seed) for seed, name in enumerate("abc")]
    (sites := real_sites(paths)).start("a", approve=None, min_rows=5)
    data = {"sites": paths, "label": "died", "group": "mrn", "ignore": ["ward"]}
    study = waiting(run, sites, QUICK | {"data": data, "privacy.secure_aggregation": False})
    lines = study.words.splitlines()
    assert "secure_aggregation = false" in lines[1] and "fewer than 5 people" in lines[2]
    for expected in (
        "Sites: a, b, c.",
        "Outcome: the column died, with the classes no, yes.",
        "Columns read as inputs: age, sex.",
        "They are of 60 people, known by mrn",
        "- a model update",
        "training.lr: 0.05, in place of 0.01",
    ):
        assert expected in study.words
    assert "conformal" not in study.words and "FedCal" not in study.words
    assert caplog.text.count(study.words) == 1
    assert caplog.text.count("Waiting for a to approve the study.") == 1
    assert sites.logs["a"] == [f"study {study.hash} waits for approval"]


def test_a_file_that_does_not_suit_is_named_to_the_operator_alone(run, real_sites, tmp_path):
    paths = [write_table(tmp_path / f"{name}.csv", seed) for seed, name in enumerate("abc")]
    pd.read_csv(paths[0]).rename(columns={"died": "dead"}).to_csv(paths[0], index=False)
    (sites := real_sites(paths)).start("a", approve=None)
    data = {"sites": paths, "label": "died", "group": "mrn"}
    assert "has no column named died" in waiting(run, sites, QUICK | {"data": data}).words


def test_an_operators_copy_may_confirm_more_than_the_server_but_not_less(run, sites, base):
    study = QUICK | {"data.confirm": ["0"]}
    terms = study_terms(planned_config(load_config(merge_config(base, nest_keys(study)))))
    sites.start("a", approve=terms | {"data.confirm": []})
    assert "data.confirm" in waiting(run, sites, study).words
    sites.start("a", approve=terms | {"data.confirm": ["1", "0"]})
    assert run(study, engine=sites).summary["rounds"] == 1


def test_an_approval_outlasts_restarts_and_resumes_but_not_a_change(run, sites, tmp_path):
    waiting(run, sites, QUICK)
    study = approve(sites)
    sites.start("a", approve=None)
    done = run(QUICK, engine=sites)
    assert f"study {study.hash} with a, b, c: approved by its operator" in sites.logs["a"]
    sites.start("a", approve=None)
    run(QUICK | {"strategy.timeout": 9}, done.path, sites, resume=True)
    longer = waiting(run, sites, QUICK | {"rounds": 2}, out=done.path, resume=True)
    assert longer.words.endswith("\n  rounds: 2, in place of 1")
    approve(sites)
    assert run(QUICK | {"rounds": 2}, done.path, sites, resume=True).summary["rounds"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"seed": 65609},
        {"data.holdout": 0.1},
        {"data.limit": 55},
        {"training.weight_decay": 0.01},
        {"strategy.name": "fedprox"},
        {"posthoc.method": "histogram"},
        {"evaluation.bins": 1000},
        {"decision.coverage": 0.9},
    ],
    ids=str,
)
def test_a_file_approves_its_own_values_and_no_others(run, real_sites, base, change):
    (sites := real_sites()).start("a", approve=terms_of(base, QUICK))
    words = waiting(run, sites, QUICK | change).words
    assert f"  {next(iter(change))}: " in words.partition("given to --approve:")[2]
    assert "a" in run(QUICK, engine=sites).history[0]["clients"]


def test_a_file_pins_the_first_list_of_sites(run, real_sites, base, rows):
    (sites := real_sites()).start("a", approve=(terms := terms_of(base, QUICK)))
    run(QUICK, engine=sites)
    others = [*base["data"]["sites"][:2], rows("d", 50, 4)]
    (sites := real_sites(others)).start("a", approve=terms)
    assert 'sites: ["a", "b", "d"], in place of ["a", "b", "c"]' in waiting(run, sites, QUICK).words


def test_approving_any_is_never_stored(run, real_sites):
    run(QUICK, engine=(sites := real_sites()))
    sites.start("a", approve=None)
    assert waiting(run, sites, QUICK) and not sites.approval_record("a").studies()


def test_a_site_that_approves_late_joins_late_and_delays_no_round(run, sites):
    def on_round(record):
        if record["round"] == 2:
            asked.append(len(sites.asked("a", "description")) - asked[0])
            approve(sites)
        elif record["round"] == 1:
            asked.append(len(sites.asked("a", "description")))

    asked = []
    done = run({"rounds": 3, "strategy.timeout": 0.2}, engine=sites, on_round=on_round)
    assert ["".join(line["clients"]) for line in done.history] == ["bc", "bc", "abc"]
    assert asked[1] == 1


def test_each_private_run_needs_its_own_approval_and_waiting_costs_nothing(
    run, sites, tmp_path, monkeypatch
):
    monkeypatch.setattr("nucfl.server.transport._RESEND_SECONDS", 0)
    charged = []
    monkeypatch.setattr(Ledger, "release", lambda *_: charged.append(1))
    first = waiting(run, sites, PRIVATE | QUICK)
    approve(sites)
    second = waiting(run, sites, PRIVATE | QUICK)
    assert first.hash != second.hash and "a new run, at a new cost" in second.words
    assert not charged


def test_a_limit_is_refused_at_once_with_its_key(run, sites):
    with pytest.raises(InputError, match=r"no approval lifts \(training.batch_size\)"):
        run(QUICK | {"training.batch_size": 1}, engine=sites)
    assert sites.approval_record("a").waiting() is None


def test_a_peers_new_key_waits_for_approval(tmp_path, capsys):
    approvals = Approvals(record := ApprovalRecord(tmp_path), print, {"rounds": 1})
    approvals.require(Proposal(terms={"rounds": 1}, sites=["a", "b", "c"]), list)
    approvals.check_peers({"b": b"1"})
    approvals.check_peers({"b": b"1", "c": b"2"})
    with pytest.raises(UnapprovedError):
        approvals.check_peers({"b": b"3", "c": b"2"})
    assert record.peers() == {"b": "31", "c": "32"}
    assert approve_waiting(tmp_path, "a").startswith("Approved")
    assert "new identity keys:\n  b=33\n" in capsys.readouterr().out
    approvals.check_peers({"b": b"3", "c": b"2"})
    with pytest.raises(InputError, match="No study is waiting at a"):
        approve_waiting(tmp_path, "a")


def test_the_servers_text_cannot_rewrite_the_screen(tmp_path):
    approvals = Approvals(record := ApprovalRecord(tmp_path), print)
    with pytest.raises(UnapprovedError):
        approvals.require(Proposal(terms={}, sites=[]), lambda: ["Sites: a\x1b[2J\nMasked\u202e"])
    assert record.waiting().words.splitlines()[1:] == [r"Sites: a\x1b[2J\nMasked\u202e"]


def test_a_request_that_the_study_does_not_imply_is_withheld(run, real_sites):
    run(QUICK, engine=(sites := real_sites()))
    message, _ = sites.asked("a", "slopes")[0]
    reply = sites.send_again("a", message, requests=encode_requests([ConfidenceGap()]))
    assert not read_answer(reply, "gap").sums and "does not imply it" in sites.logs["a"][-1]
    finer = encode_requests([EvaluationBins(bins=999)])
    for changes in ({"round": 2}, {"requests": finer}):
        error = sites.send_again(
            "a", sites.asked("a", "assessment")[0][0], **{"round": 1} | changes
        )
        assert json.loads(error.error.reason)["fault"]["code"] == "not-implied"


def test_a_repeat_gets_the_stored_reply_and_new_models_run_out(run, real_sites, monkeypatch):
    run(QUICK, engine=(sites := real_sites()))
    message, first = sites.asked("a", "slopes")[0]
    sites.start("a")
    with monkeypatch.context() as patch:
        patch.setattr("nucfl.client.predictions.infer", None)
        again = read_answer(sites.send_again("a", message), "slopes").sums
    np.testing.assert_equal(again, read_answer(first, "slopes").sums)
    answered = 0
    for _ in range(2 * TRIES):
        arrays = from_record(message.content[ARRAYS])
        message.content[ARRAYS] = to_record({name: 2 * array for name, array in arrays.items()})
        answered += sites.send_again("a", message).has_content()
    assert answered == TRIES - 1


@pytest.mark.parametrize(
    ("change", "words"),
    [({"strategy.fraction": 0.99}, "different sites"), ({"strategy.name": "fednova"}, "two sums")],
)
def test_a_study_that_weakens_the_masks_says_so_beside_them(run, sites, change, words):
    masked = QUICK | {"privacy.secure_aggregation": "updates"}
    assert "BUT" not in waiting(run, sites, masked).words
    assert words in waiting(run, sites, masked | change).words.splitlines()[2]
