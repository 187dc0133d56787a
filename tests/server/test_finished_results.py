"""Finished results stay until their replacement is whole, and nothing unfinished passes for one."""

import errno
import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from pydantic import BaseModel
from real_sites import PRIVATE

import nucfl
from nucfl import InputError, RunError
from nucfl.cli import main
from nucfl.engines.launch import launch
from nucfl.learners.sgd import SGD
from nucfl.privacy.dp.ledger import Ledger
from nucfl.protocol.records import from_record, to_record
from nucfl.report import write_report
from nucfl.runtime.files import writing
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.learner import Learner
from nucfl.server.transport import Transport
from nucfl.study.config import config_for_resume

RESULTS = ("model.safetensors", "summary.json", "sites.json", "config.toml")
DECIDED = {"rounds": 2, "decision.coverage": 0.7}
QUICK = {"rounds": 1, "strategy.timeout": 0.05}


def results_in(path):
    return {name: (path / name).read_bytes() for name in RESULTS if (path / name).exists()}


def extend_and_break(run, path, monkeypatch, how):
    def on_round(record):
        if record["round"] == 3 and how == "interrupt":
            raise KeyboardInterrupt
        if record["round"] == 3 and how == "sites fail":
            patch.setattr("nucfl.client.local_round.train", lambda *_: 1 / 0)

    def fill_disk(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, RunError)):
        if how == "full disk":
            patch.setattr("nucfl.server.app.save_model", fill_disk)
        run(DECIDED | {"rounds": 5}, path, resume=True, on_round=on_round)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["interrupt", "sites fail", "full disk"])
def test_a_broken_extension_leaves_the_results_and_can_be_finished(run, monkeypatch, how):
    path = run(DECIDED).path
    before = results_in(path)
    extend_and_break(run, path, monkeypatch, how)
    assert results_in(path) == before and len(before) == len(RESULTS)
    summary = nucfl.run(out=path, engine="inline", resume=True)  # it remembers the new rounds
    unbroken = run(DECIDED | {"rounds": 5})
    assert summary["rounds"] == 5 and results_in(path) == results_in(unbroken.path)


@pytest.mark.slow
def test_a_broken_extension_can_be_given_up(run, monkeypatch):
    path = run(DECIDED).path
    before, page = results_in(path), write_report(path).read_text()
    extend_and_break(run, path, monkeypatch, "interrupt")
    assert (path / "report.html").read_text() == page == write_report(path).read_text()
    nucfl.run({"rounds": 2}, path, "inline", resume=True)
    assert results_in(path) == before
    assert nucfl.run(out=path, engine="inline", resume=True)["rounds"] == 2


def test_a_failed_runs_weights_are_refused_until_it_is_ended(
    run, base, tmp_path, monkeypatch, capsys
):
    path = tmp_path / "failed"
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"unfinished\.safetensors"):
        fail = lambda _: patch.setattr("nucfl.client.local_round.train", lambda *_: 1 / 0)  # noqa: E731
        run(out=path, on_round=fail)
    for model in (str(path), str(path / "unfinished.safetensors")):
        for command in (["predict", model, base["data"]["sites"][0]], ["export", model]):
            with pytest.raises(SystemExit, match="2"):
                main([*command, "--out", str(tmp_path / "result")])
            assert "has not finished" in capsys.readouterr().err
    ended = run({"rounds": 1}, path, resume=True)
    assert np.array_equal(ended.vector, run({"rounds": 1}).vector) and nucfl.load(path).classes


def test_a_finished_private_simulation_draws_no_new_noise(run, rows):
    path = run(PRIVATE | QUICK).path
    before = results_in(path)
    for saved in path.glob("checkpoint/*-*.safetensors"):  # the last release saved no sums
        saved.unlink()
    run(PRIVATE | QUICK, path, resume=True)
    with pytest.raises(InputError, match=r"data\.share cannot change.*no second set"):
        run(PRIVATE | QUICK | {"data.share": "none"}, path, resume=True)
    assert results_in(path) == before


def keep_away(sites, name, requests):
    """The site is not connected for these requests."""

    def push(messages, true=sites.push_messages):
        asked = any(f"request.{r}" in m.content["nucfl"] for m in messages for r in requests)
        ids = true(messages)
        for message_id in ids if asked else ():
            if sites.names[sites.queued[message_id].metadata.dst_node_id] == name:
                sites.cancel(message_id)
        return ids

    sites.push_messages = push


def test_a_site_that_returns_cannot_cost_a_finished_private_run_its_metrics(run, real_sites):
    keep_away(sites := real_sites(), "c", ["temperature-gaps"])
    done = run(PRIVATE | QUICK, engine=sites)
    before = results_in(done.path)
    assert done.summary["scope"]["calibration"]["missing"] == ["c"]
    run(PRIVATE | QUICK, done.path, real_sites(), resume=True)
    assert results_in(done.path) == before and done.summary["raw"]["count"] == 12 + 18 + 8


@pytest.mark.slow
@pytest.mark.parametrize("away", [["temperature-gaps"], ["temperature-gaps", "noised-bins"]])
def test_a_private_run_that_is_killed_at_its_end_resumes_from_the_sums_it_had(
    run, real_sites, tmp_path, monkeypatch, away
):
    def kill(path, weights, card):
        killed.append(card.calibrator.temperature)
        raise KeyboardInterrupt

    killed, path = [], tmp_path / "out"
    keep_away(sites := real_sites(), "c", away)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nucfl.server.app.save_model", kill)
        run(PRIVATE | QUICK, path, sites)
    summary = run(PRIVATE | QUICK, path, real_sites(), resume=True).summary
    assert [summary["temperature"]] == killed
    assert summary["raw"]["count"] == (30 if "noised-bins" in away else 38)
    assert summary["sites"]["a"]["raw"]["count"] == 12
    assert "summed bins of the test rows" in json.dumps(summary["privacy"])


@pytest.mark.parametrize("spent", ["c", "abc"])
def test_missing_metrics_are_put_down_to_a_spent_budget(run, real_sites, monkeypatch, spent):
    def release(ledger, run, cap, account, share, *more, true=Ledger.release):
        overdraws = account == "test rows" and ledger.site in spent
        return true(ledger, run, cap, account, share + overdraws, *more)

    monkeypatch.setattr(Ledger, "release", release)
    summary = run(PRIVATE | QUICK, engine=real_sites()).summary
    assert (summary["raw"] is None) == (spent == "abc")
    assert f"{', '.join(spent)}: its privacy budget is spent" in " ".join(summary["notes"])


@pytest.mark.parametrize("change", ["away", "shares nothing"])
def test_a_bare_resume_never_replaces_results_with_those_of_fewer_sites(run, real_sites, change):
    sites = real_sites()
    before = results_in(path := (done := run(QUICK, engine=sites)).path)
    metrics = done.history[-1]["metrics"]
    sites.offline.add("c") if change == "away" else sites.start("c", share="none")
    run(QUICK, path, sites, resume=True)
    assert results_in(path) == before and done.history[-1]["metrics"] == metrics


def test_a_server_that_died_at_the_report_needs_no_site_to_finish(run, real_sites):
    sites = real_sites()
    before = results_in(path := run(QUICK, engine=sites).path)
    transport = Transport(sites, sites.names, 0.05, 1)
    sites.offline.update("abc")
    started = nullcontext(Started(Aggregator(transport), real_sites=True))
    launch(config_for_resume(path, None, ()), lambda *_: started, path, resume=True)
    assert results_in(path) == before and (path / "report.html").exists()


def test_a_private_site_that_has_lost_its_ledger_names_it(run, real_sites, home, caplog):
    def lose(record):
        if record["round"] == 1:
            monkeypatch.setenv("NUCFL_HOME", str(home / "new"))
            shutil.rmtree(sites.folder / "b")
            sites.start("b")

    sites = real_sites()
    with pytest.MonkeyPatch.context() as monkeypatch:
        result = run(PRIVATE | QUICK | {"rounds": 2}, engine=sites, on_round=lose)
    assert "ledger" in result.history[1]["left_out"]["b"] and "ledger in its" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("can_log", [True, False])
def test_a_sites_full_disk_is_named_on_both_sides(run, real_sites, monkeypatch, caplog, can_log):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device", "state/file")

    def record(line):
        with writing("sent.log"):
            fill()

    def after(_):
        monkeypatch.setattr(sites.sites["c"], "_answer", fill)
        if not can_log:
            monkeypatch.setattr(sites.sites["c"].gate, "_write_log", record)

    sites = real_sites()
    result = run(QUICK | {"rounds": 2}, engine=sites, on_round=after)
    assert result.history[1]["left_out"] == {"c": "its disk is full"} and not sites.refused
    assert "state/file: No space left" in caplog.text and "Traceback" not in caplog.text


def test_a_site_that_misses_the_comparison_is_checked_before_it_trains(run, real_sites, base):
    with np.load(path := base["data"]["sites"][2]) as rows:
        np.savez(
            path, x=rows["x"] * np.float32([180, 1, 1, 1]) + np.float32([900, 0, 0, 0]), y=rows["y"]
        )
    keep_away(sites := real_sites(), "c", ["profile", "reference"])

    def come_back(record):
        sites.__dict__.pop("push_messages", None)

    result = run(QUICK | {"rounds": 2}, engine=sites, on_round=come_back)
    assert [sorted(line["clients"]) for line in result.history] == [["a", "b"]] * 2
    assert "unit" in " ".join(result.summary["notes"])


def test_running_out_of_memory_once_does_not_end_a_private_run(
    run, real_sites, monkeypatch, tmp_path
):
    sites, changes = real_sites(), PRIVATE | QUICK | {"strategy.min_clients": 3}

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="out of memory"):
        patch.setattr("nucfl.client.local_round.train", fail)
        run(changes, tmp_path / "out", sites)
    assert run(changes, tmp_path / "out", sites, resume=True).summary["rounds"] == 1
    assert sites.ledger("a").spent()[0] == 2


def test_a_learner_that_has_finished_is_not_run_again_by_a_resume(run, monkeypatch):
    class Halving(Learner):
        name, requests = "halving", ()
        needs, init, is_finished, step = lambda *_: {}, lambda _: BaseState(), lambda *_: True, None

        def export(self, run, state):
            run.model.adopt(to_record({k: v / 2 for k, v in from_record(run.model.record).items()}))
            return {}

    class BaseState(BaseModel):
        pass

    plain = run({"rounds": 3})
    monkeypatch.setattr("nucfl.study.parts.choose_learners", lambda c, _: [Halving(c), SGD(c)])
    resumed = run({"rounds": 3}, run({"rounds": 1}).path, resume=True)
    assert np.array_equal(resumed.vector, run({"rounds": 3}).vector)
    assert not np.allclose(resumed.vector, plain.vector)
