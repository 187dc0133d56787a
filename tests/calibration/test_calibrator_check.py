"""A calibrator from another party is checked against the classes before it meets any row."""

import numpy as np
import pytest

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc import POSTHOC_METHODS, posthoc_method
from nucfl.calibration.query import Pool
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.config.sections import Config

PLAIN = {"temperature": [1.5]}
WRONG = {
    "two edges and one height": (
        Calibrator(method="histogram", values={"edges": [[-1, -1], [0.7, 2]], "heights": [[1, 1]]}),
        r"'heights': \(1, 2\)",
    ),
    "three biases": (
        Calibrator(correction=SiteCorrection(scale=1, bias=[0, 0, 0])),
        "3 biases for 2 classes",
    ),
    "one bias": (Calibrator(correction=SiteCorrection(scale=1, bias=[0])), "1 biases"),
    "a column of temperatures": (
        Calibrator(method="temperature", values={"temperature": [[1], [2]]}),
        r"\(2, 1\)",
    ),
    "a matrix that mixes rows": (
        Calibrator(method="matrix", values={"weight": [1, 0], "bias": np.eye(400).tolist()}),
        r"'bias': \(400, 400\)",
    ),
    "an unknown method": (Calibrator(method="magic"), "no post-hoc method 'magic'"),
    "a missing key": (Calibrator(method="vector", values={"weight": [1, 1]}), "classes take"),
    "an extra key": (Calibrator(values=PLAIN), "classes take {}"),
    "no steps": (Calibrator(method="bbq", values={"edges": [], "heights": []}), "classes take"),
    "ragged": (Calibrator(method="vector", values={"weight": [[1], [1, 2]]}), "not arrays"),
    "an object": (Calibrator(method="temperature", values={"temperature": [{}]}), "not arrays"),
    "infinite": (Calibrator(method="temperature", values={"temperature": [np.inf]}), "holds NaN"),
    "zero": (Calibrator(method="temperature", values={"temperature": [0]}), "gives NaN"),
    "an infinite correction": (
        Calibrator(correction=SiteCorrection.model_construct(scale=np.inf, bias=[0, 0])),
        "correction holds NaN",
    ),
}


@pytest.mark.parametrize(("calibrator", "cause"), WRONG.values(), ids=WRONG)
def test_a_wrong_calibrator_is_refused_with_its_cause(calibrator, cause):
    with pytest.raises(ValueError, match=cause):
        calibrator.check(2)


@pytest.mark.parametrize("name", POSTHOC_METHODS)
def test_a_fitted_calibrator_passes_for_its_own_classes_only(name):
    rng = np.random.default_rng(0)
    pool = Pool.of(rng.normal(size=(60, 3)), rng.integers(3, size=60), print)
    fit = posthoc_method(name, positive=1).fit(pool, Config(posthoc={"rounds": 1}))
    assert posthoc_method(name).shapes(3, fit.values) == {k: v.shape for k, v in fit.values.items()}
    calibrator = Calibrator.of(name, fit.values)
    calibrator.check(3)
    if name not in ("none", "temperature"):
        with pytest.raises(ValueError, match="4 classes take"):
            calibrator.check(4)


def test_a_call_never_returns_more_rows_than_it_was_given():
    with pytest.raises(ValueError, match=r"\(1, 2\) into shape \(2, 2\)"):
        WRONG["a column of temperatures"][0](np.zeros((1, 2)))
