"""The post-hoc method of docs/extending.md, added as the page says."""

import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import nucfl
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc import POSTHOC_METHODS

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()


@pytest.fixture(autouse=True)
def prior(monkeypatch):
    module = ModuleType("nucfl.calibration.posthoc.prior")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"# nucfl/calibration/posthoc/prior.py\n(.*?)```", PAGE, re.S)[1], vars(module))
    monkeypatch.setitem(POSTHOC_METHODS, *re.search(r'`"(\w+)": "([\w:]+)"`', PAGE).groups())


@pytest.mark.slow
def test_it_reaches_the_sites_logs_and_the_report(run, real_sites):
    result = run({"posthoc.method": "prior"}, engine=(sites := real_sites()))
    assert sum("observed and expected rows by class" in line for line in sites.logs["a"]) == 20
    assert "prior matching" in nucfl.report.write_report(result.path).read_text()


def test_the_saved_model_predicts_each_class_as_often_as_it_occurs(run, rows):
    path = rows("consented", 90, 7)
    result = run({"posthoc": {"method": "prior", "source": path, "rounds": 60}})
    probs = nucfl.load(result.path).predict_proba(np.load(path)["x"])
    assert probs.sum(0) == pytest.approx([30, 30, 30], abs=1e-2)


@pytest.mark.parametrize("values", [{}, {"shift": [0, 1]}, {"shift": [[0], [1], [2]]}])
def test_it_declares_no_shapes_and_is_still_checked(values):
    Calibrator(method="prior", values={"shift": [0, 1, 2]}).check(3)
    with pytest.raises(ValueError, match="the calibrator 'prior'"):
        Calibrator(method="prior", values=values).check(3)
