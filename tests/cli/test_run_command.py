import json
import signal
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import nucfl
from nucfl.cli import main
from nucfl.cli.running import resume_command, show_progress
from nucfl.engines.launch import Simulation, launch
from nucfl.study.config import load_config

QUICK = ["--engine", "inline", "--set", "rounds=2", "--set", "training.epochs=1"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["run", *arguments])
        captured = capsys.readouterr()
        return stopped.value.code, captured.out + captured.err

    return call


def test_a_run_writes_its_folder_and_its_config_repeats_it(cli, tmp_path):
    status, text = cli(*QUICK, "--set", "strategy.name=fedprox")
    assert status == 0 and "Temperature" in text and "runs/1" in text
    first = tmp_path / "runs/1"
    expected = {"config.toml", "rounds.jsonl", "summary.json", "model.safetensors", "checkpoint"}
    assert expected | {"report.html"} <= {path.name for path in first.iterdir()}
    config = tomllib.loads((first / "config.toml").read_text())
    assert (config["strategy"]["mu"], config["data"]["clients"]) == (1, 10)
    summary = json.loads((first / "summary.json").read_text())
    assert summary["format"] == 1 and summary["classes"] == list("0123456789")

    again = nucfl.run(first / "config.toml", engine="inline")
    assert again == {**summary, "out": "runs/2"}
    probs = nucfl.load(again["out"]).predict_proba(load_digits().images[:3])
    assert probs.shape == (3, 10) and np.allclose(probs.sum(1), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag, needs_ray",
    [
        ("--set=seed=0", False),
        ("--engine=ray", True),
        ("--ray-address=auto", True),
        ("--set=model.name=cnn", False),
    ],
)
def test_only_a_run_that_asks_for_ray_needs_it(cli, monkeypatch, flag, needs_ray):
    monkeypatch.setattr("nucfl.engines.ray_start.find_spec", lambda name: None)
    monkeypatch.setattr("nucfl.report.write_report", lambda path: None)
    status, text = cli(
        "--set=rounds=1", "--set=training.device=cpu", "--set=training.epochs=1", flag
    )
    assert (status, "needs Ray" in text) == (2 * needs_ray, needs_ray)


@pytest.mark.parametrize(
    "assignment, words",
    [
        ("training.epoch=3", "Did you mean training.epochs?"),
        ("lr=3", "Did you mean training.lr?"),
        ("rounds=0", "rounds = 0"),
        ("rounds=true", "rounds = True"),
        ("training.lr=nan", "training.lr"),
        ("rounds", "KEY=VALUE"),
        ("strategy.name=scafold", "Did you mean scaffold?"),
        ("strategy.mu=1", "a key of fedprox"),
        ("strategy.min_clients=11", "samples only 10"),
        ("calibration.weight=cosin", "Did you mean cosine?"),
        ("calibration.gamma=2", "calibration.gamma is not a known key"),
        ("model.name=no_such_module:net", "cannot import"),
        ("training.device=cuda:99", "no device"),
        ("data.source=missing.npz", "missing.npz"),
        ("data.clients=5000", "5"),
        ("data.share.site-99=none", "no site site-99"),
        ("posthoc.method=bbq", "holdout file"),
        ("posthoc.source=federate", "federated, donated or a path"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(cli, tmp_path, assignment, words):
    status, text = cli(*QUICK, "--set", assignment, "--out", "out")
    text = text.removeprefix("Device: cpu.\n")  # only a process's first run says so
    assert status == 2 and words in text and len(text.strip().splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_a_diverging_run_exits_1(cli):
    status, text = cli(*QUICK, "--set", "training.lr=1e6")
    assert status == 1 and "diverged" in text and "unfinished.safetensors" in text


def test_the_resume_command_finds_a_module_that_lay_beside_the_config():
    def command(model):
        config = load_config({"model.name": model})
        return resume_command(["server", "kit"], Path("my run"), config, Path("study/a.toml"))

    assert command("mlp") == "nucfl server kit --out 'my run' --resume"
    assert command("toys:small") == f"env PYTHONPATH=study {command('mlp')}"


def test_paths_are_relative_to_the_file_and_flags_to_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/a.toml").write_text('[data]\nsource = "x.npz"')
    monkeypatch.chdir(tmp_path)
    data = load_config("study/a.toml", ["data.test_source=y.npz"]).data
    assert (data.source, data.test_source) == (
        str(tmp_path / "study/x.npz"),
        str(tmp_path / "y.npz"),
    )


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--set", "strategy.mu=1"]])
def test_help_and_config_errors_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nucfl", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not imported & {"torch", "flwr", "numpy", "ray"}


@pytest.mark.slow
def test_ctrl_c_on_ray_stops_cleanly_and_says_how_to_resume(cli, tmp_path):
    command = [sys.executable, "-m", "nucfl", "run", "--set", "rounds=500", "--out", "out"]
    command += ["--engine", "ray"]
    # A process started in the background inherits an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        try:
            assert any("Round 1/500" in line for line in process.stderr)
        finally:
            process.send_signal(signal.SIGINT)
        text = process.stderr.read()
    assert process.returncode == 1 and "Traceback" not in text
    assert "nucfl run --engine ray --out out --resume" in text
    rounds = len((tmp_path / "out/rounds.jsonl").read_text().splitlines()) + 2
    assert (
        cli("--out", "out", "--resume", "--engine", "inline", "--set", f"rounds={rounds}")[0] == 0
    )


@pytest.mark.parametrize("is_risk", [True, False])
def test_progress_shows_the_log_loss_of_a_risk(base, capsys, tmp_path, is_risk):
    base["evaluation"] = {"positive": "1"} if is_risk else {}
    with show_progress(3) as progress:
        launch(load_config(base), Simulation("inline"), tmp_path / "out", False, [progress], False)
    first = json.loads((tmp_path / "out/rounds.jsonl").read_text().splitlines()[0])["metrics"]
    words = f"log loss {first['nll']:.4f}" if is_risk else f"accuracy {first['accuracy']:.1%}"
    assert f"Round 2/3  {words}" in capsys.readouterr().err
