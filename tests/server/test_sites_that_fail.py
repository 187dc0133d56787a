"""Sites that die, change or stay away, and what the run then says."""

import threading
from pathlib import Path

import numpy as np
import pytest

import nucfl
from nucfl import RunError
from nucfl.errors import SitesError
from nucfl.runs.folder import claim_next_folder
from nucfl.runs.model import load_model

QUICK = {"strategy.timeout": 0.05}
PROMISED = {**QUICK, "decision": {"coverage": 0.6}}


def after(number, action):
    return lambda record: record["round"] == number and action()


@pytest.mark.slow
@pytest.mark.parametrize("dead", ["bc", "abc"])
def test_the_final_questions_need_a_quorum_and_can_be_resumed(run, real_sites, tmp_path, dead):
    sites, out = real_sites(), tmp_path / "out"
    with pytest.raises(
        RunError, match=r"valid replies and needs 2.*Continue with --resume"
    ) as raised:
        run(PROMISED, out, sites, on_round=after(3, lambda: sites.offline.update(dead)))
    assert "data.holdout" not in str(raised.value) and not (out / "summary.json").exists()
    assert (out / "unfinished.safetensors").exists()
    sites.offline.clear()
    assert run(PROMISED, out, sites, resume=True).summary == run(PROMISED, engine=sites).summary
    assert not (out / "unfinished.safetensors").exists()


@pytest.mark.slow
def test_results_say_which_sites_they_cover(run):
    result = run({**PROMISED, "data.share": {"b": "none"}})
    scope = {"sites": ["a", "c"], "missing": ["b"]}
    assert result.summary["scope"] == dict.fromkeys(
        ["calibration", "decision", "evaluation"], scope
    )
    assert load_model(result.path / "model.safetensors")[1].scope["decision"].missing == ["b"]
    page = nucfl.report.write_report(result.path).read_text()
    assert "Not covered: b." in result.summary["notes"][0] and "Not covered: b." in page
    assert run(PROMISED).summary["notes"] == []


@pytest.mark.parametrize("count", [90, 70])
def test_a_site_that_restarts_with_other_data_takes_part_in_nothing(run, rows, real_sites, count):
    sites = real_sites()
    result = run(
        PROMISED, engine=sites, on_round=after(1, lambda: (rows("b", count, 7), sites.start("b")))
    )
    assert ["".join(line["clients"]) for line in result.history] == ["abc", "ac", "ac"]
    assert all(scope["missing"] == ["b"] for scope in result.summary["scope"].values())
    assert "The data of b changed" in result.summary["notes"][0]


def test_a_sample_that_cannot_reach_the_quorum_is_refused_before_round_1(run, rows, real_sites):
    sites = real_sites([rows(name, 40, seed) for seed, name in enumerate("uvwxyz")])
    sites.offline.update("yz")
    settings = {"strategy": {"fraction": 0.5, "min_clients": 3, "timeout": 0.05}}
    with pytest.raises(RunError, match="4 of 6 sites joined, so a round would sample 2"):
        run(settings, engine=sites)
    assert not any(message.metadata.message_type == "train" for _, message, _ in sites.exchanged)
    sites.offline.remove("y")
    assert {len(line["clients"]) for line in run(settings, engine=sites).history} == {3}


def test_a_latecomer_joins_the_next_round(run, real_sites):
    sites = real_sites()
    sites.offline.add("c")
    result = run(
        {**QUICK, "strategy.name": "scaffold"}, engine=sites, on_round=after(1, sites.offline.clear)
    )
    assert ["".join(line["clients"]) for line in result.history] == ["ab", "abc", "abc"]


def test_a_latecomer_with_another_class_is_told_so_each_time_it_comes(run, base, real_sites):
    own = np.load(path := base["data"]["sites"][2])
    np.savez(path, x=own["x"], y=own["y"] + 5)
    sites, told = real_sites(), []
    sites.offline.add("c")

    def come(record):
        told.append(sites.refused.pop("c", ""))
        sites.offline.clear()

    assert list(run(QUICK, engine=sites, on_round=come).summary["sites"]) == ["a", "b"]
    assert [("5, 6, 7" in text) for text in told] == [False, True, True] and not sites.refused


def test_only_a_site_whose_data_is_at_fault_is_asked_to_leave(run, base, real_sites):
    Path(base["data"]["sites"][1]).write_bytes(b"no archive")
    sites = real_sites()
    sites.start("c", allow=[])
    with pytest.raises(SitesError, match=r"b: .*c: .*--allow") as raised:
        run(QUICK, engine=sites)
    assert list(raised.value.by_site) == ["b"] and "--allow" not in raised.value.by_site["b"]


def test_a_resume_without_a_site_resets_the_state_and_says_so(run, base):
    scaffold = {"strategy.name": "scaffold"}
    short = run({**scaffold, "rounds": 2})
    result = run({**scaffold, "data.sites": base["data"]["sites"][:2]}, short.path, resume=True)
    assert list(result.history[-1]["clients"]) == list(result.summary["sites"]) == ["a", "b"]
    assert "without c" in result.summary["notes"][0] and "was reset" in result.summary["notes"][1]


@pytest.mark.slow
def test_an_update_that_the_server_dropped_does_not_advance_the_sites_state(run, real_sites):
    def run_with(lose):
        sites = real_sites()

        def handle(message, *rest, true=sites.sites["c"].handle):
            if message.metadata.group_id != "2":
                return true(message, *rest)
            if lose == "the reply":
                true(message, *rest)
            return sites.sites["c"].gate.send_error(ConnectionError(), message)

        sites.sites["c"].handle = handle
        return run({"strategy.name": "scaffold", "rounds": 4}, engine=sites)

    lost = run_with("the reply")
    assert list(lost.history[1]["left_out"]) == ["c"] and not lost.summary["notes"]
    assert np.array_equal(lost.vector, run_with("the message").vector)


def test_runs_that_start_at_once_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    barrier, claimed, glob = threading.Barrier(2), [], Path.glob
    waits = [barrier.wait] * 2

    def look_together(path, pattern):
        found = list(glob(path, pattern))
        if waits:
            waits.pop()()
        return found

    monkeypatch.setattr(Path, "glob", look_together)
    threads = [threading.Thread(target=lambda: claimed.append(claim_next_folder())) for _ in "ab"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(map(str, claimed)) == ["runs/1", "runs/2"]
