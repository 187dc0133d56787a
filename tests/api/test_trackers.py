import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nucfl
from nucfl import tracking
from nucfl.cli import main
from nucfl.tracking.mlflow import mlflow  # with its telemetry off
from nucfl.tracking.tensorboard import TensorBoardTracker

X = np.random.default_rng(0).normal(size=(200, 4))
Y = X[:, 0] + X[:, 1] > 0
DATA = {"a": (X[:80], Y[:80]), "b": (X[80:], Y[80:])}


@pytest.fixture(autouse=True)
def local_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("nucfl.report.write_report", lambda run: (run / "report.html").touch())


def train(rounds=3, out="run", **arguments):
    config = {"rounds": rounds, "training.epochs": 1, "training.device": "cpu"}
    return nucfl.run(config, out, "inline", data=DATA, **arguments)


def read_history(out="run"):
    return [json.loads(line) for line in Path(out, "rounds.jsonl").read_text().splitlines()]


def find_only_run(store=None):
    client = mlflow.MlflowClient(store)
    [run] = client.search_runs([client.get_experiment_by_name("nucfl").experiment_id])
    return run


def read_mlflow(name):
    metrics = mlflow.MlflowClient().get_metric_history(find_only_run().info.run_id, name)
    return sorted((metric.step, metric.value) for metric in metrics)


def read_tensorboard(name):
    return [(e.step, e.value) for e in EventAccumulator("run/tensorboard").Reload().Scalars(name)]


def check_every_round_is_logged_once(read, rounds):
    history = read_history()
    assert len(history) == rounds
    np.testing.assert_allclose(
        read("ece"), [(line["round"], line["metrics"]["ece"]) for line in history], rtol=1e-6
    )
    sites = history[-1]["clients"].values()
    loss = np.average([s["loss"] for s in sites], weights=[s["examples"] for s in sites])
    assert read("train_loss")[-1] == (rounds, pytest.approx(loss))
    assert [step for step, _ in read("seconds")] == list(range(1, rounds + 1))


def list_problems(caplog):
    return [record.message for record in caplog.records if "Tracking with" in record.message]


def test_a_regression_has_no_rounds_and_its_results_are_still_tracked(caplog):
    config = {"model.name": "regression", "model.penalty": 1, "training.device": "cpu"}
    summary = nucfl.run(config, "run", "inline", data=DATA, track=["mlflow", "tensorboard"])
    assert not list_problems(caplog)
    for read in (read_mlflow, read_tensorboard):
        assert read("raw/nll") == [(0, pytest.approx(summary["raw"]["nll"]))]
        alone = summary["baselines"]["regression"]["log_loss"]
        assert read("baselines/regression") == [(0, pytest.approx(alone))]
    assert find_only_run().info.status == "FINISHED"


def test_a_resume_continues_both_trackers_and_ends_with_the_results(caplog):
    def interrupt(event):
        if event["event"] == "round" and event["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(track=["mlflow", "tensorboard"], on_event=interrupt)
    assert find_only_run().info.status == "KILLED"
    summary = train(4, resume=True)

    for read in (read_mlflow, read_tensorboard):
        check_every_round_is_logged_once(read, 4)
        assert read("calibrated/ece") == [(4, pytest.approx(summary["calibrated"]["ece"]))]
    run = find_only_run()
    assert run.info.status == "FINISHED" and mlflow.active_run() is None
    assert (run.data.params["rounds"], run.data.tags["resumed.rounds"]) == ("3", "4")
    assert run.data.params["strategy.name"] == "fedavg" and "data.source" not in run.data.params
    kept = Path(mlflow.MlflowClient().download_artifacts(run.info.run_id, ""))
    assert (kept / "report.html").exists()
    assert np.array_equal(nucfl.load(kept).predict_proba(X), nucfl.load("run").predict_proba(X))
    events = EventAccumulator("run/tensorboard").Reload()
    assert b"rounds = 4" in events.Tensors("settings/text_summary")[-1].tensor_proto.string_val[0]
    assert events.Tags()["images"] == ["report/raw", "report/calibrated"]
    assert events.Tags()["histograms"] and not list_problems(caplog)


def test_a_broken_store_is_reported_once_and_a_resume_sends_everything(caplog, monkeypatch):
    Path("file").touch()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", Path("file", "store").absolute().as_uri())
        assert train(track="mlflow")["rounds"] == 3
    assert len(list_problems(caplog)) == 1
    train(resume=True)
    check_every_round_is_logged_once(read_mlflow, 3)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("other").absolute().as_uri())
    train(resume=True)
    assert "store lacks the run" in caplog.text
    check_every_round_is_logged_once(read_mlflow, 3)


def test_a_full_store_is_left_untouched_and_a_resume_fills_it(caplog, monkeypatch):
    def fill(**place):
        tries.append(place)
        raise OSError(errno.ENOSPC, "No space left on device")

    tries = []
    with monkeypatch.context() as patch:
        patch.setattr("nucfl.tracking.mlflow.tempfile", SimpleNamespace(TemporaryFile=fill))
        assert train(track="mlflow")["rounds"] == 3
    assert len(tries) == len(list_problems(caplog)) == 1 and not Path("store").exists()
    train(resume=True)
    check_every_round_is_logged_once(read_mlflow, 3)


def test_a_tracker_that_recovers_misses_nothing(caplog, monkeypatch):
    log_scalars, failed = TensorBoardTracker.log_scalars, threading.Event()

    def fail_once(tracker, scalars):
        if not failed.is_set():
            log_scalars(tracker, scalars[:3])
            failed.set()
            raise OSError("no space")
        log_scalars(tracker, scalars)

    monkeypatch.setattr(TensorBoardTracker, "log_scalars", fail_once)
    train(track="tensorboard", on_event=lambda e: e["event"] == "round" and failed.wait(60))
    assert len(list_problems(caplog)) == 1
    check_every_round_is_logged_once(read_tensorboard, 3)


def test_a_tracker_that_hangs_holds_up_no_round(caplog, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(TensorBoardTracker, "__init__", lambda *_: release.wait())
    monkeypatch.setitem(tracking.WAIT_SECONDS, "finished", 0)
    try:
        assert train(track="tensorboard")["rounds"] == 3
    finally:
        release.set()
    [problem] = list_problems(caplog)
    assert "did not answer" in problem


def test_a_missing_extra_stops_a_new_run_but_not_a_resume(caplog, capsys, monkeypatch):
    train(1, track="mlflow")
    monkeypatch.delitem(sys.modules, "nucfl.tracking.mlflow")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for name, words in (("mlflow", "pip install '.[tracking]'"), ("mlfow", "Did you mean mlflow")):
        with pytest.raises(SystemExit, match="2"):
            main(["run", "--track", name, "--out", "new"])
        assert words in capsys.readouterr().err and not Path("new").exists()
    assert train(2, resume=True)["rounds"] == 2
    assert "goes on without its tracker" in caplog.text


def test_a_refused_run_is_not_tracked():
    with pytest.raises(nucfl.InputError):
        nucfl.run({"data.source": "absent.csv"}, "run", "inline", track=["mlflow", "tensorboard"])
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_command_uses_mlflows_own_store_quietly_and_finds_it_from_elsewhere(tmp_path):
    def call(folder, *more):
        # MLflow turns its telemetry off by itself where it sees a test's or CI's variables.
        env = {k: v for k, v in os.environ.items() if k in ("PATH", "HOME", "PYTHONPATH")}
        code = (
            "from nucfl.cli import main\n"
            "try: main()\n"
            "finally:\n"
            "    from mlflow.telemetry import get_telemetry_client\n"
            "    assert get_telemetry_client() is None"
        )
        words = ["run", "--engine", "inline", "--out", str(tmp_path / "run"), *more]
        done = subprocess.run(
            [sys.executable, "-c", code, *words],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        ours = ("Device", "Round", "Warning")
        assert [line for line in done.stderr.splitlines() if not line.startswith(ours)] == []
        assert "mlflow" not in (done.stdout + done.stderr).replace(str(tmp_path), "").lower()

    call(tmp_path, "--track", "mlflow", "--set", "rounds=1", "--set", "training.epochs=1")
    (tmp_path / "elsewhere").mkdir()
    call(tmp_path / "elsewhere", "--resume", "--set", "rounds=2")
    run = find_only_run(f"sqlite:///{tmp_path}/mlflow.db")
    assert run.data.metrics["ece"] == read_history()[1]["metrics"]["ece"]
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_users_files_in_a_trackers_folder_are_kept(caplog):
    train(rounds=1)
    paths = [Path("run/mlflow/run.json"), Path("run/tensorboard/notes.json")]
    for path in paths:
        path.parent.mkdir()
        path.write_text('{"own": 1}')
    train(rounds=2, resume=True)
    assert [path.read_text() for path in paths] == ['{"own": 1}'] * 2
    assert "Tracking with mlflow failed" in caplog.text
