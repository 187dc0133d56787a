import copy
import sys
import threading
import tomllib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import nucfl
from nucfl.config import plugins as plugins
from nucfl.models.trial import probe_model

X = np.random.default_rng(0).normal(size=(120, 4))
Y = X[:, 0] + X[:, 1] > 0
DATA = {"a": (X[:60], Y[:60]), "b": (X[60:], Y[60:])}


def importable(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.ReLU(), nn.Linear(8, classes))


def define(activation=nn.ReLU, width=8):
    def net(shape, classes):
        return nn.Sequential(nn.Linear(shape[0], width), activation(), nn.Linear(width, classes))

    return net


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("nucfl.report.write_report", lambda run: None)
    monkeypatch.chdir(tmp_path)

    def go(out, model, settings=None, engine="inline", **more):
        config = {"rounds": 2, "training.epochs": 1, "training.device": "cpu", **(settings or {})}
        nucfl.run(config, out, engine, data=DATA, model=model, **more)
        return {k: v.tolist() for k, v in load_file(f"{out}/model.safetensors").items()}

    return go


def restart():
    """As a later process finds things."""
    plugins._FUNCTIONS.clear()


def test_any_function_trains_as_its_module_and_name_would(train, tmp_path):
    expected = train("named", None, {"model.name": f"{__name__}:importable"})
    assert train("imported", importable) == expected
    assert train("cell", None, {"model.name": define()}) == expected
    stored = tomllib.loads((tmp_path / "imported" / "config.toml").read_text())
    assert stored["model"]["name"] == f"{__name__}:importable"


def test_each_run_finds_its_own_lambda_and_leaves_the_callers_module_alone(train):
    mine = importable((4,), 2)
    before = copy.deepcopy(mine.state_dict())
    shared = train("first", lambda shape, classes: mine)
    assert train("copied", lambda shape, classes: copy.deepcopy(mine)) == shared
    train("second", lambda shape, classes: nn.Linear(4, classes))

    torch.testing.assert_close(mine.state_dict(), before, rtol=0, atol=0)
    assert isinstance(nucfl.load("first").module, nn.Sequential)
    assert isinstance(nucfl.load("second").module, nn.Linear)


def test_a_later_process_loads_with_the_same_function_and_no_other(train, monkeypatch):
    train("run", define())
    expected = nucfl.load("run").predict_proba(X)
    restart()
    with pytest.raises(nucfl.InputError, match="Pass it again, as model="):
        nucfl.load("run")
    with pytest.raises(nucfl.InputError, match="computes other logits"):
        nucfl.load("run", model=define(nn.GELU))
    with pytest.raises(nucfl.InputError, match="tensors differ"):
        nucfl.load("run", model=define(width=9))
    assert np.array_equal(nucfl.load("run", model=define()).predict_proba(X), expected)
    assert nucfl.load("run", "a", model=define()).classes == ["0", "1"]

    monkeypatch.setattr(sys.modules["__main__"], "net", define(), raising=False)
    assert np.array_equal(nucfl.load("run").predict_proba(X), expected)
    monkeypatch.setattr(sys.modules["__main__"], "net", define(nn.Tanh))
    with pytest.raises(nucfl.InputError, match="computes other logits"):
        nucfl.load("run")


def test_a_resume_takes_the_same_function_even_from_a_module(train):
    whole = train("whole", define())
    train("run", define(), {"rounds": 1})
    restart()
    for model, settings, words in [
        (None, None, "Pass it again"),
        (define(nn.Tanh), None, "computes other logits"),
        (None, {"model.name": "mlp"}, "tensors differ"),
    ]:
        with pytest.raises(nucfl.InputError, match=words):
            train("run", model, settings, resume=True)
    assert train("run", define(), resume=True) == whole
    assert train("run", importable, resume=True) == whole
    restart()
    assert nucfl.load("run").classes == ["0", "1"]


def test_what_is_not_a_runs_function_is_refused(train):
    with pytest.raises(nucfl.InputError, match="not a Linear"):
        train("run", nn.Linear(4, 2))
    with pytest.raises(nucfl.InputError, match="positional argument"):
        train("run", lambda: nn.Linear(4, 2))
    train("run", None)
    with pytest.raises(nucfl.InputError, match="names its own model, mlp"):
        nucfl.load("run", model=define())


def test_the_probe_passes_a_model_whose_first_weights_or_logits_are_random(caplog):
    rng = np.random.default_rng(0)  # nucfl cannot seed it, so each draw differs

    def unseeded(shape, classes):
        net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, classes))
        net[0].running_mean += rng.normal()
        net[2].weight += rng.normal()
        return net

    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + rng.normal()

    for build, repeats in ((unseeded, True), (lambda shape, classes: Noisy(4, classes), False)):
        probe = probe_model(plugins.name_function(build), (4,), 2)
        probe.check(plugins.name_function(build))
        assert (probe.logits is not None) == repeats == ("no repeatable" not in caplog.text)


def test_a_random_model_whose_first_two_draws_are_close_still_loads():
    draws = iter([0, 0, 0, 1e-4, 0, 1])  # building a model also runs it once

    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + next(draws)

    name = plugins.name_function(lambda shape, classes: Noisy(4, classes))
    probe = probe_model(name, (4,), 2)
    probe.check(name)
    assert probe.logits is None


@pytest.mark.slow
def test_ray_trains_a_closure_or_says_why_it_cannot(train):
    from nucfl.engines.ray_start import start_ray

    lock = threading.Lock()
    with start_ray(None):
        assert train("ray", define(), engine="ray") == train("inline", define())
        with pytest.raises(nucfl.InputError, match=r"Ray cannot send.*lock"):
            train("locked", lambda *sizes: lock and importable(*sizes), engine="ray")
