"""`nucfl status` and status.html."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from nucfl.cli import main
from nucfl.config.values import merge_config, nest_keys
from nucfl.engines.launch import Simulation, launch
from nucfl.errors import RunError
from nucfl.runs.events import RoundFinished
from nucfl.runs.folder import RunFolder
from nucfl.runs.status import SiteStatus, Status
from nucfl.study.config import load_config


@pytest.fixture
def status(capsys):
    def go(folder):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["status", str(folder)])
        return ended.value.code, "".join(capsys.readouterr())

    return go


@pytest.fixture
def start(base, tmp_path, monkeypatch):
    """A run with a status, which `raises` after its second round."""
    monkeypatch.setattr("nucfl.report.write_report", lambda path: None)

    def go(raises=None, resume=False, **changes):
        def listen(event):
            if raises and isinstance(event, RoundFinished) and event.record.round == 2:
                raise raises

        config = load_config(merge_config(base, nest_keys(changes)))
        launch(config, Simulation("inline"), tmp_path / "run", resume, [listen])

    return go


def test_a_stopped_run_says_how_to_go_on_and_a_resume_has_the_whole_curve(start, status, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        start(KeyboardInterrupt)
    run = tmp_path / "run"
    text = status(run)[1]
    assert "was stopped" in text and "2 of 3" in text and "--resume" in text
    assert 'http-equiv="refresh"' in (run / "status.html").read_text()
    start(resume=True)
    history = {str(line.round): line.metrics["ece"] for line in RunFolder(run).history()}
    assert json.loads((run / "status.json").read_text())["curves"]["ece"] == history
    assert "has finished" in (text := status(run)[1]) and f"{history['3']:.1%}" in text
    assert 'http-equiv="refresh"' not in (run / "status.html").read_text()


@pytest.mark.parametrize("error, shown", [(RunError("<b>a</b>"), True), (KeyError("<b>a"), False)])
def test_a_failure_is_shown_as_text_unless_it_may_quote_data(start, status, tmp_path, error, shown):
    with pytest.raises(type(error)):
        start(error)
    page, text = (tmp_path / "run/status.html").read_text(), status(tmp_path / "run")[1]
    assert "has failed" in text and ("<b>a" in text) == ("&lt;b&gt;a" in page) == shown
    assert "<b>" not in page


def test_the_time_left_and_a_process_that_is_gone(status, tmp_path):
    def show(age):
        updated, sites = datetime.now(UTC) - timedelta(seconds=age), {"a": SiteStatus(state="away")}
        known = {"round": 10, "rounds": 40, "seconds_per_round": 20, "sites": sites}
        stored = Status(state="running", updated=updated, **known)
        (tmp_path / "status.json").write_text(stored.model_dump_json())
        return status(tmp_path)[1]

    assert "about 10 min" in show(2) and "away" in show(2)
    assert "written nothing for 5 min" in show(300) and "away" not in show(300)


def test_a_run_that_keeps_no_status_has_one_from_its_history(run, status, tmp_path):
    code, text = status(run().path)
    assert code == 0 and "has finished" in text and "Accuracy" in text
    assert status(tmp_path / "nothing")[0] == 2


def test_a_status_that_cannot_be_written_costs_one_warning(start, monkeypatch, caplog, tmp_path):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("nucfl.status.board.write_atomically", full)
    start()
    assert RunFolder(tmp_path / "run").finished and caplog.text.count("Cannot keep") == 1
