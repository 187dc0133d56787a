import numpy as np
import pytest

from nucfl import InputError, RunError
from nucfl.calibration.posthoc import temperature
from nucfl.evaluation.assessment import Assessment
from nucfl.study.config import load_config


@pytest.mark.parametrize("slopes", [np.zeros(3), np.full(257, np.nan)])
def test_a_malformed_answer_is_left_out_and_named(run, monkeypatch, slopes):
    true = temperature.grid_slopes
    monkeypatch.setattr(
        temperature, "grid_slopes", lambda z, y: slopes if len(y) == 8 else true(z, y)
    )
    summary = run().summary
    assert summary["posthoc"]["rows"] == 12 + 18 and "c: its answer" in summary["notes"][0]


@pytest.mark.parametrize("spoil", [lambda t: t * 1.3, lambda t: t * 1e30, lambda t: t > 0])
def test_impossible_counts_are_left_out(run, monkeypatch, spoil):
    def compute(query, rows, true=Assessment.compute):
        sums = true(query, rows)
        return sums | {"raw/top": spoil(sums["raw/top"])} if len(rows.labels) == 8 else sums

    monkeypatch.setattr(Assessment, "compute", compute)
    summary = run().summary
    assert summary["raw"]["count"] == 12 + 18 and "impossible" in summary["notes"][0]


def test_a_beta_of_nan_is_refused(run, monkeypatch):
    monkeypatch.setattr("nucfl.calibration.similarity.Beta.mean", float("nan"))
    with pytest.raises(RunError, match="its beta is nan"):
        run()


def test_one_sites_policy_cannot_silently_widen_the_others():
    with pytest.raises(InputError, match="whole table"):
        load_config({"data.share": "none"}, ["data.share.a=samples"])


def test_the_test_set_cannot_be_a_sites_own_rows(run, base):
    with pytest.raises(InputError, match="trained on"):
        run({"data.test_source": base["data"]["sites"][1]})
