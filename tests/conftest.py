import gc
import random

import hypothesis
import numpy as np
import pytest
import torch
from blank_plots import save_blank

pytest_plugins = ["output_fixtures", "run_fixtures", "wards"]

hypothesis.settings.register_profile("repeatable", derandomize=True, deadline=None)
hypothesis.settings.load_profile("repeatable")


def pytest_collection_finish():
    """The libraries' million objects last for ever, so the collector need not visit them."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def render():
    """Plots are built but not rendered, unless a test is marked `renders`."""
    from matplotlib.figure import Figure

    with pytest.MonkeyPatch.context() as patch:
        savefig = Figure.savefig
        patch.setattr(Figure, "savefig", save_blank)
        yield savefig


@pytest.fixture(autouse=True)
def rendered(request, render, monkeypatch):
    if request.node.get_closest_marker("renders"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", render)


@pytest.fixture(autouse=True)
def seeded():
    """Seeds the global generators, so that a test draws the same values alone and among others."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(2024)


@pytest.fixture(scope="session", autouse=True)
def row_cache(tmp_path_factory):
    """Keeps decoded images and features out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUCFL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def unflushed():
    """Flushing to the disk would be a tenth of the tests' time, and no power is cut here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Each test's sites start with no keys, approvals or ledger, and leave the user's alone."""
    monkeypatch.setenv("NUCFL_HOME", str(folder := tmp_path_factory.mktemp("home")))
    return folder


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    from tiny_backbones import timm_resnet

    return timm_resnet(tmp_path_factory.mktemp("backbones") / "resnet")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from tiny_backbones import bert

    return bert(tmp_path_factory.mktemp("backbones") / "bert")
