"""Finished results stay until their replacement is whole, and nothing unfinished passes for one."""

import errno
import json

import numpy as np
import pytest
from real_sites import PRIVATE

import nucfl
from nucfl import InputError, RunError
from nucfl.cli import main
from nucfl.privacy.dp.ledger import Ledger
from nucfl.report import write_report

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


@pytest.mark.parametrize("how", ["interrupt", "sites fail", "full disk"])
def test_a_broken_extension_leaves_the_results_and_can_be_finished(run, monkeypatch, how):
    path = run(DECIDED).path
    before = results_in(path)
    extend_and_break(run, path, monkeypatch, how)
    assert results_in(path) == before and len(before) == len(RESULTS)
    summary = nucfl.run(out=path, engine="inline", resume=True)  # it remembers the new rounds
    unbroken = run(DECIDED | {"rounds": 5})
    assert summary["rounds"] == 5 and results_in(path) == results_in(unbroken.path)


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
    with pytest.raises(InputError, match=r"data\.share cannot change.*budget is spent"):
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
        overdraws = account == "test rows" and ledger.path.parent.name in spent
        return true(ledger, run, cap, account, share + overdraws, *more)

    monkeypatch.setattr(Ledger, "release", release)
    summary = run(PRIVATE | QUICK, engine=real_sites()).summary
    assert (summary["raw"] is None) == (spent == "abc")
    assert f"{', '.join(spent)}: its privacy budget is spent" in " ".join(summary["notes"])
