"""Every method still gives what the first release gave. Never record pinned.json again."""

import json
from pathlib import Path

import pytest
from pinned import RUNS, outcome

PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_weights_and_summary_are_as_released(name, tmp_path, monkeypatch):
    monkeypatch.setattr("nucfl.report.write_report", lambda run: None)
    now = outcome(name, tmp_path, {"posthoc.shrink": False})
    for key, before in PINNED[name].items():
        measured = key == "weights" or isinstance(before, float)
        assert now[key] == (pytest.approx(before, rel=1e-6, abs=1e-6) if measured else before), key
