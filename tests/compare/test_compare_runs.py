"""Sweeps on the bundled digits. Those that start worker processes are marked slow, but for one."""

import csv
import json
import shutil

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import load_file

from nucfl.cli import main
from nucfl.compare import runner
from nucfl.compare.runner import compare, run_cell
from nucfl.compare.sweep import jobs_of, read_sweep
from nucfl.engines.launch import Simulation, launch
from nucfl.errors import InputError
from nucfl.report.csv_tables import file_name
from nucfl.runs.events import RoundFinished
from nucfl.runs.folder import RunFolder

BASE = """
[base]
rounds = 3
data = { clients = 3, limit = 400, holdout = 0.2 }
training = { epochs = 2, device = "cpu" }
strategy.name = "scaffold"
"""
SWEEP = f"""{BASE}
[methods]
plain.calibration.loss = "none"
constant.weight_from = "NUCFL"
NUCFL = {{}}
[posthoc.T]
"""


def written(folder, text):
    (folder / "sweep.toml").write_text(text)
    return folder / "sweep.toml"


def status_of(sweep, out):
    with pytest.raises(SystemExit) as ended:
        main(["compare", str(sweep), "--out", str(out)])
    return ended.value.code


def runs_of(out):
    rows = csv.DictReader((out / "runs.csv").read_text().splitlines())
    return {(row["method"], row["posthoc"], row["seed"]): row for row in rows}


def model_times(out):
    return {path: path.stat().st_mtime_ns for path in out.rglob("model.safetensors")}


def same_weights(first, second):
    ours, theirs = (load_file(RunFolder(run).model_path) for run in (first, second))
    return all(abs(ours[name] - theirs[name]).max() < 1e-5 for name in ours)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    _, problems = compare(written(folder, SWEEP), folder / "out")
    assert not problems
    return folder / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_a_variant_equals_a_run_of_its_own(finished, tmp_path):
    config = read_sweep(finished.parent / "sweep.toml")[2].variants["T"]
    alone = launch(config, Simulation("inline"), tmp_path / "alone", with_report=False).summary
    runs = runs_of(finished)
    assert float(runs["NUCFL", "", "0"]["ece"]) == pytest.approx(alone.raw["ece"], abs=1e-5)
    variant = runs["NUCFL", "T", "0"]
    assert float(variant["ece"]) == pytest.approx(alone.calibrated["ece"], abs=1e-4)
    assert same_weights(finished / variant["folder"], tmp_path / "alone")


def test_methods_share_partitions_and_variants_share_training(finished):
    runs = {key: RunFolder(finished / row["folder"]) for key, row in runs_of(finished).items()}
    sizes = [{n: s.examples for n, s in run.summary().sites.items()} for run in runs.values()]
    assert sizes == [sizes[0]] * 6
    timings = [[line.seconds for line in runs["NUCFL", v, "0"].history()] for v in ("", "T")]
    assert timings[0][:2] == timings[1][:2]


def test_a_constant_takes_the_other_methods_mean_beta(finished):
    runs = runs_of(finished)
    config = RunFolder(finished / runs["constant", "", "0"]["folder"]).config_values()
    assert config["calibration"]["weight"] == float(runs["NUCFL", "", "0"]["mean_beta"]) > 0


def test_only_the_servers_checkpoint_of_each_training_run_is_kept(finished):
    kept = [path for path in finished.rglob("checkpoint/*") if path.name != "lock"]
    assert [path.parts[-3::2] for path in kept] == [("trained", "server.safetensors")] * 3


def test_a_finished_sweep_trains_nothing_and_rewrites_its_tables(out, tmp_path, capsys):
    before, table = model_times(out), (out / "table.md").read_bytes()
    (out / "table.md").unlink()
    assert status_of(written(tmp_path, SWEEP), out) == 0
    assert "NUCFL + T" in capsys.readouterr().out
    assert (model_times(out), (out / "table.md").read_bytes()) == (before, table)
    assert (out / "comparison.html").read_text(encoding="utf-8").count("<img") == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SWEEP.replace("epochs = 2", "epochs = 3"), r"training\.epochs = 2, and .* says 3"),
        (SWEEP + 'method = "fedcal"', "with-t.* was run with posthoc.method = 'auto'"),
        (SWEEP.replace("limit = 400", 'source = "gone.npz"'), r"gone\.npz, which does not exist"),
    ],
)
def test_a_changed_sweep_is_refused(out, tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        compare(written(tmp_path, text), out)


def test_a_sweep_from_before_shrinking_goes_on_only_with_the_exact_fit(out, tmp_path, monkeypatch):
    path = next(out.glob("runs/*/plain/*/with-*.json"))
    record = json.loads(path.read_text())
    del record["config"]["posthoc.shrink"]
    path.write_text(json.dumps(record))
    table = (out / "table.csv").read_text()
    compare(written(tmp_path, SWEEP), out)
    assert (out / "table.csv").read_text() == table
    with pytest.raises(InputError, match=r"was run with posthoc\.shrink = False"):
        compare(written(tmp_path, f"{SWEEP}shrink = true"), out)
    for method in ("constant", "NUCFL"):
        shutil.rmtree(out / "runs/base" / file_name(method))
    started = []
    monkeypatch.setattr(runner, "_run", lambda cells, *_: started.extend(cells) or [])
    compare(written(tmp_path, SWEEP), out, assignments=["posthoc.shrink=false"])
    assert [cell.variants["T"].posthoc.shrink for cell in started] == [False, False]
    with pytest.raises(InputError, match=r"was run with posthoc\.shrink = False"):
        compare(written(tmp_path, SWEEP), out)


@pytest.mark.slow
def test_a_sweep_that_an_earlier_release_began_keeps_its_defaults(tmp_path):
    sweep = written(tmp_path, f"{BASE}[methods]\nplain = {{}}")
    earlier = ["model.name=mlp", "training.keep=last", "posthoc.method=temperature", "rounds=1"]
    earlier += ["decision.per_class=false"]
    compare(sweep, out := tmp_path / "out", assignments=earlier)
    for path in out.glob("runs/*/*/*/*.json"):
        record = json.loads(path.read_text())
        del record["config"]["model.splines"], record["config"]["training.keep"]
        del record["config"]["data.confirm"]
        path.write_text(json.dumps(record))
    before = model_times(out)
    compare(sweep, out, assignments=["rounds=1", "seeds=[0, 1]"])
    added = model_times(out).keys() - before.keys()
    assert added and before.items() <= model_times(out).items()
    assert all(RunFolder(p.parent).config_values()["training"]["keep"] == "last" for p in added)
    assert all(RunFolder(p.parent).config_values()["data"]["group"] == "none" for p in added)


def test_a_newer_format_and_a_busy_folder_are_refused(out, tmp_path):
    with FileLock(out / ".lock"), pytest.raises(InputError, match="Another nucfl compare"):
        compare(written(tmp_path, SWEEP), out)
    next(out.rglob("trained.json")).write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2"):
        compare(written(tmp_path, SWEEP), out)


def test_a_half_done_cell_goes_on_from_its_checkpoint(finished, tmp_path):
    def interrupt(event):
        if isinstance(event, RoundFinished) and event.record.round == 2:
            raise KeyboardInterrupt

    jobs = jobs_of(read_sweep(written(tmp_path, SWEEP))[2], tmp_path)
    jobs[0].mark(finished=False)
    with pytest.raises(KeyboardInterrupt):
        launch(jobs[0].config, Simulation("inline"), jobs[0].folder, listeners=[interrupt])
    first_round = RunFolder(jobs[0].folder).history()[0]
    assert run_cell(jobs) == []
    assert RunFolder(jobs[0].folder).history()[0] == first_round
    assert same_weights(jobs[0].folder, finished / runs_of(finished)["NUCFL", "", "0"]["folder"])


def test_a_variant_that_could_not_be_fitted_is_a_failure_of_its_own(tmp_path):
    text = f'{BASE}[methods.NUCFL]\n[posthoc.donated]\nsource = "donated"\n[posthoc.T]'
    jobs = jobs_of(read_sweep(written(tmp_path, text))[0], tmp_path)
    (failure,) = run_cell(jobs)
    assert str(failure).startswith("post-hoc donated:")
    assert [job.finished for job in jobs] == [True, False, True]


@pytest.mark.slow
def test_seeds_and_variants_can_be_added_later(out, tmp_path):
    before = model_times(out)
    text = f'seeds = [0, 1]\n{SWEEP}[posthoc.FedCal]\nmethod = "fedcal"\nrounds = 2'
    (table,), problems = compare(written(tmp_path, text), out, jobs=2)
    assert not problems
    assert [len(row.results) for row in table.rows] == [2] * 9
    assert before.items() <= model_times(out).items()


@pytest.mark.slow
def test_the_sweep_survives_a_diverged_cell_and_a_dead_process(tmp_path, monkeypatch):
    (tmp_path / "dying.py").write_text("import os\ndef model(shape, classes): os._exit(9)\n")
    monkeypatch.syspath_prepend(tmp_path)
    text = f"""{BASE}
    [methods]
    diverges.training.lr = 1e20
    borrows.weight_from = "diverges"
    dies.model.name = "dying:model"
    works = {{}}
    """
    assert status_of(written(tmp_path, text), tmp_path / "out") == 1
    table = (tmp_path / "out" / "table.md").read_text(encoding="utf-8")
    problems = table.partition("## Failed")[2].strip().splitlines()
    assert [problem.split()[1] for problem in problems] == ["diverges", "borrows", "dies"]
    assert "status 9" in problems[2]
    assert {method for method, _, _ in runs_of(tmp_path / "out")} == {"works"}


@pytest.mark.slow
def test_data_that_no_cell_can_use_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"5,?000"):
        compare(written(tmp_path, SWEEP), tmp_path / "out", assignments=["data.clients=5000"])


def test_a_table_that_the_user_edited_is_kept(out, tmp_path):
    edited = (out / "table.csv").read_text().replace("\n", ",checked\n")
    (out / "table.csv").write_text(edited)
    with pytest.raises(InputError, match=r"table\.csv, which has changed"):
        compare(written(tmp_path, SWEEP), out)
    assert (out / "table.csv").read_text() == edited
    for receipt in out.glob(".*.nucfl"):  # as in a folder that an earlier release wrote
        receipt.unlink()
    assert not compare(written(tmp_path, SWEEP), out)[1]


@pytest.mark.slow
def test_a_site_that_is_not_measured_is_named(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("a", "b", "test"):
        np.savez(tmp_path / f"{name}.npz", x=rng.normal(size=(80, 3)), y=np.arange(80) % 2)
    text = """
    sites = ["a"]
    base.rounds = 1
    base.data = { sites = ["a.npz", "b.npz"], test_source = "test.npz", holdout = 0 }
    base.posthoc.method = "none"
    methods.plain = {}
    """
    with pytest.raises(InputError, match="a gave no metrics"):
        compare(written(tmp_path, text), tmp_path / "out")
