"""A run's page and terminal: its baselines, inputs and next steps, with and without rounds."""

import html
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from patients import patients, save
from sklearn.metrics import log_loss

import nucfl
from nucfl.cli import main
from nucfl.cli.display import show_summary
from nucfl.compare.formats import to_text, write_page, write_tables
from nucfl.compare.results import build_tables, results_of
from nucfl.compare.runner import run_cell
from nucfl.compare.sweep import Cell, jobs_of
from nucfl.report import write_report
from nucfl.runs.events import RunFinished
from nucfl.runs.folder import RunFolder
from nucfl.study.config import load_config
from nucfl.tracking import list_scalars


@pytest.fixture
def base(tmp_path):
    tables = {name: patients(400, seed) for seed, name in enumerate(["north", "south", "new one"])}
    tables["new one"]["pressure"] = 0
    return {
        "data": {"sites": save(tmp_path, **tables)[:2], "label": "outcome", "ignore": ["mrn"]},
        "model": {"name": "regression"},
        "training": {"device": "cpu"},
        "evaluation": {"positive": "ill"},
    }


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def follow_steps(page):
    steps = re.search(r'id="next".*?</section>', page, re.DOTALL)[0]
    commands = [
        shlex.split(html.unescape(each)) for each in re.findall("<code>(.*?)</code>", steps)
    ]
    for _, *arguments in commands:
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        assert not stop.value.code, arguments
    return [command[1] for command in commands]


@pytest.mark.slow
def test_a_good_regression_has_no_warning_and_its_commands_work(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, new=patients(200, 7), labelled=patients(300, 9))
    result = run(out=tmp_path / "my run")
    page = write_report(result.path).read_text()
    words = words_of(page[page.index("<body") : page.index("Every setting")])
    assert not re.search(r'class="[^"]*warning', page)
    assert "The model is better than giving everyone the prevalence." in words
    assert "needs 4 inputs: age, pressure, creatinine, ward." in words
    assert "ward east, west" in words and "Model regression, at 2 sites" in words
    assert not re.search("0 rounds|0.0 MB|fedavg;|How training went", words)

    show_summary(summary := RunFolder(result.path).summary(), result.path)
    prevalence = summary.baselines["prevalence"].log_loss
    assert re.search(rf"The prevalence alone +{prevalence:.4f}", capsys.readouterr().out)
    assert ("baselines/prevalence", 0, prevalence) in list_scalars(RunFinished(summary, tmp_path))

    assert follow_steps(page) == ["predict", "predict", "adapt"]
    page = (tmp_path / "adapted/report.html").read_text()
    assert "needs 4 inputs" in page and "The regression alone" in page
    assert follow_steps(page) == ["predict", "monitor"]


@pytest.mark.slow
def test_the_stages_add_up_on_the_servers_test_set(run, base, tmp_path):
    """Only a network can learn this outcome, which follows the product of two inputs."""

    def draw(count, seed):
        table, rng = patients(count, seed), np.random.default_rng([seed, 1])
        odds = (table.age - 55) / 10 * (table.pressure - 130) / 10 + rng.logistic(size=count)
        return table.assign(outcome=np.where(odds > 0, "ill", "well"))

    *base["data"]["sites"], test = save(tmp_path, a=draw(900, 0), b=draw(900, 1), t=draw(500, 2))
    changes = {"model.name": "auto", "rounds": 4, "training.lr": 0.1, "data.holdout": 0.2}
    result = run(changes | {"data.test_source": test})
    rows, found = pd.read_csv(test), result.summary["baselines"]
    final = log_loss(rows.outcome, nucfl.load(result.path).predict_proba(rows))
    alone = run({**changes, "data.test_source": test, "model.name": "regression"}).summary
    assert found["regression"]["log_loss"] == pytest.approx(alone["raw"]["nll"], abs=0.02)
    assert found["regression"]["log_loss"] - found["regression"]["gain"] == pytest.approx(
        final, 1e-4
    )
    assert found["regression"]["gain_interval"][0] > 0.05
    words = words_of(write_report(result.path).read_text())
    added = found["regression"]["log_loss"] - result.summary["raw"]["nll"]
    assert f"The network of round {result.summary['kept_round']}, kept at" in words
    assert f"of its output, lowered the log loss by {added:.4f}." in words
    assert "Model regression+mlp, chosen by model.name = auto" in words


def test_a_model_of_no_use_is_not_offered_for_use(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    swapped = patients(300, 9).replace({"outcome": {"ill": "well", "well": "ill"}})
    result = run({"data.test_source": save(tmp_path, site=swapped)[0], "data.confirm": ["outcome"]})
    page = write_report(result.path).read_text()
    assert 'class="verdict warning"' in page and "Do not use this model" in page
    assert follow_steps(page) == ["check"]


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True])
def test_an_external_sites_column_of_zeros_is_read_as_missing(
    run, real_sites, base, tmp_path, is_real
):
    base["data"]["sites"].append(str(tmp_path / "new one.csv"))
    result = run({"evaluation.external": ["new one"]}, engine=real_sites() if is_real else "inline")
    words = words_of(write_report(result.path).read_text())
    assert "Column pressure is mostly 0 at new one" in words
    if not is_real:
        assert f"On the sites' {result.summary['raw']['count']} test rows" in words


def test_a_sweep_shows_a_risks_log_loss_and_auroc_in_every_format(base, tmp_path):
    out, config = tmp_path / "out", load_config(base | {"posthoc": {"method": "none"}})
    cell = Cell("", "plain", 0, config, {}, None, None, "member")
    assert run_cell(jobs_of(cell, out)) == []
    tables = build_tables([cell], results_of(cell, out))
    write_tables(tables, [], out)
    clinical = RunFolder(jobs_of(cell, out)[0].folder).summary().clinical
    files = (out / "table.md", out / "table.tex", write_page("", tables, [], out))
    for text in (to_text(tables), *(path.read_text(encoding="utf-8") for path in files)):
        wanted = ("Log loss", "AUROC", f"{clinical.log_loss:.3f}", f"{clinical.auroc:.3f}")
        assert all(each in text for each in wanted)
    for name in ("table.csv", "runs.csv"):
        found = pd.read_csv(out / name).loc[0, ["log_loss", "auroc"]].tolist()
        assert found == pytest.approx([clinical.log_loss, clinical.auroc])


def test_a_page_with_no_settings_names_its_outcome_inputs_and_mapped_subgroups(tmp_path):
    rng = np.random.default_rng(0)
    age, sex = rng.normal(60, 10, 1500).round(1), rng.integers(0, 2, 1500)
    died = np.where(rng.logistic(size=1500) < (age - 65) / 8, "yes", "no")
    table = pd.DataFrame({"age": age, "sex": sex, "died": died})
    table[:1000].to_csv(tmp_path / "a.csv", index=False)
    table[1000:].to_csv(tmp_path / "test.csv", index=False)
    data = {"source": str(tmp_path / "a.csv"), "test_source": str(tmp_path / "test.csv")}
    data |= {"label": "died", "clients": 2, "partition": "iid"}
    data["map"] = {"sex": {"values": {"0": "female", "1": "male"}}}
    config = {"data": data, "evaluation.subgroups": ["sex"], "model.name": "regression"}
    summary = nucfl.run(config, tmp_path / "run", "inline")
    assert list(summary["clinical"]["subgroups"]["sex"]) == ["female", "male"]
    page = (tmp_path / "run/report.html").read_text()
    text = html.unescape(re.sub(r"<[^>]*>", "", page))
    assert 'that died is "yes"' in text and "2 inputs: age, sex" in text
    assert re.search(r"test set\.\s+All metrics", text) and "typically off" not in text
