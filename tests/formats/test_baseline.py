"""No method's results change by accident. baseline.py says how to record a deliberate change."""

import json

import pytest
from baseline import BASELINE, RUNS, measure

RECORDED = json.loads(BASELINE.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_weights_and_summary_match_the_baseline(name, tmp_path):
    now = measure(name, tmp_path)
    for key, before in RECORDED[name].items():
        measured = key == "weights" or isinstance(before, float)
        margin = 0 if name == "private" else 1e-6  # a delta is itself about that small
        assert now[key] == (pytest.approx(before, 1e-6, margin) if measured else before), key
