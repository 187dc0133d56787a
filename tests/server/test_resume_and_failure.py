import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import nucfl
from nucfl import InputError, RunError
from nucfl.runs.folder import RunFolder
from nucfl.strategies.algorithms import ALGORITHMS


def timeless(result):
    return [{k: v for k, v in line.items() if k != "seconds"} for line in result.history]


def stop_after(number):
    def on_round(record):
        if record["round"] == number:
            raise KeyboardInterrupt

    return on_round


CHOICES = [{"strategy.name": name} for name in sorted(set(ALGORITHMS) - {"centralized"})] + [
    {"strategy.name": "scaffold", "strategy.fraction": 0.5},
    {"strategy.name": "feddyn", "strategy.fraction": 0.5},
    {"calibration.loss": "global-dca"},
    {"model.name": "toys:with_dropout"},
    {"model.name": "toys:pretrained"},
    {"strategy.name": "toys:Damped"},
]


@pytest.mark.slow
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_a_resumed_run_equals_an_unbroken_one(run, tmp_path, choice):
    settings = {"rounds": 4, "data.share": "samples", "model.name": "toys:normed", **choice}
    with pytest.raises(KeyboardInterrupt):
        run(settings, tmp_path / "broken", on_round=stop_after(2))
    resumed, unbroken = run(settings, tmp_path / "broken", resume=True), run(settings)
    assert np.array_equal(resumed.vector, unbroken.vector)
    assert timeless(resumed) == timeless(unbroken)
    assert resumed.summary == unbroken.summary


@pytest.mark.slow
def test_a_finished_run_can_be_extended(run):
    scaffold = {"strategy.name": "scaffold"}
    short = run({**scaffold, "rounds": 2})
    extended = run({**scaffold, "rounds": 4}, short.path, resume=True)
    assert np.array_equal(extended.vector, run({**scaffold, "rounds": 4}).vector)
    assert len(list(short.path.glob("checkpoint/sites/*/*/*"))) == 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["server.safetensors", "rounds.jsonl"])
def test_a_full_disk_loses_no_finished_round(run, tmp_path, monkeypatch, name):
    true_open, seen = Path.open, []

    def filling(path, mode="r", *rest, **options):
        if len(seen) == 2 and path.name.startswith(name) and mode in ("wb", "ab"):
            with true_open(path, mode) as file:
                file.truncate(max(0, file.tell() - 30))
                file.write(b"torn")
            raise OSError(errno.ENOSPC, "No space left on device")
        return true_open(path, mode, *rest, **options)

    settings = {"rounds": 4, "strategy.name": "scaffold"}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(Path, "open", filling)
        run(settings, tmp_path / "full", on_round=seen.append)
    resumed, unbroken = run(settings, tmp_path / "full", resume=True), run(settings)
    assert np.array_equal(resumed.vector, unbroken.vector) and timeless(resumed) == timeless(
        unbroken
    )


def test_lost_site_state_is_noticed_and_reset_everywhere(run):
    short = run({"strategy.name": "scaffold", "rounds": 2})
    shutil.copytree(short.path, copy := short.path.with_name("copy"))
    shutil.rmtree(next(short.path.glob("checkpoint/sites/*")))
    shutil.rmtree(copy / "checkpoint/sites")
    one_lost, all_lost = (
        run({"strategy.name": "scaffold", "rounds": 4}, path, resume=True)
        for path in (short.path, copy)
    )
    assert "lost its algorithm state" in one_lost.summary["notes"][0]
    assert np.array_equal(one_lost.vector, all_lost.vector)


@pytest.mark.parametrize(
    "changes, words",
    [({"training.lr": 0.5}, "training.lr was 0.05"), ({"rounds": 1}, "already finished 3")],
)
def test_a_resume_that_would_change_the_past_is_refused(run, changes, words):
    done = run()
    with pytest.raises(InputError, match=words):
        run(changes, done.path, resume=True)
    assert RunFolder(done.path).summary().model_dump() == done.summary


def test_changed_data_is_refused_on_resume(run, rows):
    done = run()
    rows("b", 90, seed=99)
    with pytest.raises(InputError, match="data of b has changed"):
        run({"rounds": 5}, done.path, resume=True)


def test_a_damaged_checkpoint_is_named(run):
    done = run()
    path = done.path / "checkpoint/server.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"server\.safetensors is damaged"):
        run({"rounds": 5}, done.path, resume=True)


def test_an_existing_run_or_folder_is_never_written_over(run, tmp_path):
    done = run()
    with pytest.raises(InputError, match="already holds a run"):
        run({"seed": 1}, done.path)
    with pytest.raises(InputError, match="not an empty folder"):
        run(out=tmp_path)
    assert RunFolder(done.path).summary().model_dump() == done.summary


def test_two_runs_cannot_share_a_folder(run):
    done = run()
    with RunFolder(done.path).opened(resume=True), pytest.raises(InputError, match="Another nucfl"):
        run(out=done.path, resume=True)


@pytest.mark.parametrize("name", ["fedavg", "scaffold"])
def test_divergence_names_the_round_and_site_and_keeps_the_last_good_model(run, tmp_path, name):
    with pytest.raises(RunError, match=r"Round 1 .* a\b.*diverged.*Lower training\.lr"):
        run({"model.name": "mlp", "training.lr": 1e6, "strategy.name": name}, tmp_path / "wild")
    weights = load_file(tmp_path / "wild/unfinished.safetensors")
    assert all(np.isfinite(tensor).all() for tensor in weights.values())
    assert not (tmp_path / "wild/summary.json").exists()


@pytest.mark.parametrize("how, reason", [("raise", "ValueError"), ("nan", "NaN")])
def test_a_failing_site_is_left_out_and_named(run, rows, how, reason):
    sites = [rows("x", 32), rows("y", 48, 1), rows("ill", 7)]
    settings = {
        "data": {"sites": sites, "holdout": 0, "test": 0},
        "calibration": {"loss": "toys:fails_on_seven_rows", "how": how},
    }
    line = run(settings).history[-1]
    assert list(line["clients"]) == ["x", "y"] and reason in line["left_out"]["ill"]
    with pytest.raises(RunError, match=r"2 valid updates and needs 3\. ill: "):
        run({**settings, "strategy.min_clients": 3})


def test_a_bfloat16_model_is_refused_at_the_start(run):
    with pytest.raises(InputError, match="float32"):
        run({"model.name": "toys:in_bfloat16"})


def test_the_callers_random_state_is_untouched(run):
    before = torch.get_rng_state()
    run({"model.name": "toys:with_dropout"})
    assert torch.equal(torch.get_rng_state(), before)


def test_changed_labels_alone_are_noticed(run, base):
    done, path = run(), base["data"]["sites"][0]
    stored = dict(np.load(path))
    np.savez(path, x=stored["x"], y=2 - stored["y"])
    with pytest.raises(InputError, match="data of a has changed"):
        run(out=done.path, resume=True)


def test_editing_the_runs_own_config_does_not_change_its_past(run):
    config = run().path / "config.toml"
    config.write_text(config.read_text().replace('"fedavg"', '"scaffold"'))
    with pytest.raises(InputError, match=r"strategy\.name was 'fedavg'"):
        nucfl.run(out=config.parent, engine="inline", resume=True)


def test_an_extension_that_fails_at_once_keeps_the_finished_results(run, monkeypatch):
    done = run()
    model = (done.path / "model.safetensors").read_bytes()
    monkeypatch.setattr("nucfl.client.local_round.train", lambda *_: (1, float("nan")))
    with pytest.raises(RunError, match="as they were"):
        run({"rounds": 5}, done.path, resume=True)
    assert RunFolder(done.path).summary().model_dump() == done.summary
    assert (done.path / "model.safetensors").read_bytes() == model


def test_an_overflowing_ccvr_head_fails_the_run(run, base):
    base["model"]["name"] = "mlp"
    with pytest.raises(RunError, match="head_lr"):
        run(
            {
                "strategy": {"name": "ccvr", "head_lr": 1e38, "head_epochs": 2},
                "data.share": "samples",
            }
        )


def test_a_resume_clears_the_folder_that_a_killed_export_left(run):
    left = run({"rounds": 1}).path / "model.onnx.0123abcd.partial"
    left.mkdir()
    (left / "model.onnx").touch()
    assert run({"rounds": 2}, left.parent, resume=True).summary["rounds"] == 2
    assert not left.exists()
