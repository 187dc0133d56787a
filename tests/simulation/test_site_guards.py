import numpy as np
import pytest
import torch

from nucfl import InputError, RunError
from nucfl.client import answers
from nucfl.client.app import client_app
from nucfl.client.site import Site
from nucfl.client.state import DiskStore, StateLostError
from nucfl.runtime import devices
from nucfl.server.experiment import load_config


@pytest.fixture
def as_deployed(monkeypatch):
    def deploy(allow):
        log = []
        monkeypatch.setattr(
            "nucfl.engines.simulated_sites.Site",
            lambda *arguments, **_: Site(*arguments, device=None, allow=allow, log=log.append),
        )
        monkeypatch.setattr(
            "nucfl.engines.simulated_sites.client_app", lambda *parts, **_: client_app(*parts)
        )
        return log

    return deploy


def test_custom_code_needs_the_operators_leave(run, as_deployed):
    as_deployed([])
    with pytest.raises(InputError, match="--allow toys:small"):
        run()
    log = as_deployed(["toys:small"])
    run()
    assert sum("a model update" in line for line in log) == 9
    assert sum("slopes by temperature" in line for line in log) == 3


def test_an_error_reply_holds_no_data(run, rows, as_deployed, caplog):
    as_deployed(None)
    data = {"sites": [rows("ill", 7)], "holdout": 0, "test": 0}
    with pytest.raises(RunError, match="ValueError") as raised:
        run({"data": data, "calibration.loss": "toys:fails_on_seven_rows"})
    assert "4711" not in str(raised.value) and "4711" in caplog.text


@pytest.mark.parametrize("slopes", [np.zeros(3), np.full(257, np.nan)])
def test_a_malformed_answer_is_left_out_and_named(run, monkeypatch, slopes):
    true = answers.grid_slopes
    monkeypatch.setattr(answers, "grid_slopes", lambda z, y: slopes if len(y) == 8 else true(z, y))
    summary = run().summary
    assert summary["posthoc"]["rows"] == 12 + 18 and "c: its answer" in summary["notes"][0]


def test_a_dropped_attempt_leaves_the_accepted_state_in_place(tmp_path):
    store = DiskStore(tmp_path)
    for token, accepted in [("1-a", None), ("2-b", "1-a"), ("3-c", "1-a"), ("4-d", "3-c")]:
        store.save("e", token, {"control": np.array([int(token[0])])}, accepted)
        if accepted:
            assert store.load("e", accepted)["control"] == int(accepted[0])
    with pytest.raises(StateLostError):
        store.load("e", "1-a")


@pytest.mark.parametrize("cuda, mps, chosen", [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert devices.choose_device("auto").type == chosen


@pytest.mark.parametrize("sites, cpus, gpus", [(10, 16, 1), (3, 16, 1), (50, 64, 3), (1, 8, 2)])
def test_workers_fit_the_hardware(sites, cpus, gpus):
    workers = devices.plan_workers("auto", sites, cpus, gpus)
    assert workers.count * workers.threads <= cpus and workers.count <= sites
    assert 0 < workers.count * workers.gpu_share <= gpus


@pytest.mark.parametrize("spoil", [lambda t: t * 1.3, lambda t: t * 1e30, lambda t: t > 0])
def test_impossible_counts_are_left_out(run, monkeypatch, spoil):
    def assess(logits, labels, *rest, true=answers.assess):
        sums = true(logits, labels, *rest)
        return sums | {"raw/top": spoil(sums["raw/top"])} if len(labels) == 8 else sums

    monkeypatch.setattr(answers, "assess", assess)
    summary = run().summary
    assert summary["raw"]["count"] == 12 + 18 and "impossible" in summary["notes"][0]


def test_a_beta_of_nan_is_refused(run, monkeypatch):
    monkeypatch.setattr("nucfl.client.local_round.Beta.mean", float("nan"))
    with pytest.raises(RunError, match="its beta is nan"):
        run()


def test_one_sites_policy_cannot_silently_widen_the_others():
    with pytest.raises(InputError, match="whole table"):
        load_config({"data.share": "none"}, ["data.share.a=samples"])


def test_the_test_set_cannot_be_a_sites_own_rows(run, base):
    with pytest.raises(InputError, match="trained on"):
        run({"data.test_source": base["data"]["sites"][1]})
