"""Each public name is on the reference page, and its docstring has an example that runs."""

import doctest
import math
from importlib import import_module
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from nucfl.engines.grid import InlineGrid

MODULES = "nucfl", "nucfl.calibration", "nucfl.client", "nucfl.strategies"
NAMES = [f"{module}.{name}" for module in MODULES for name in import_module(module).__all__]
PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()


def run_example(path):
    """Return the names that the example defines."""
    module, _, name = path.rpartition(".")
    text = getattr(import_module(module), name).__doc__
    example = doctest.DocTestParser().get_doctest(text, {}, path, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example, clear_globs=False)
    assert result.attempted and not result.failed
    return example.globs


@pytest.mark.slow
@pytest.mark.parametrize("path", NAMES)
def test_a_public_name_is_listed_and_its_example_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"`{path.rpartition('.')[2]}" in PAGE
    run_example(path)


@pytest.mark.parametrize(
    "strategy, client",
    [
        ("NUCFL", "Penalty"),
        *((n, "Correction") for n in ("FedProx", "FedNova", "Scaffold", "FedDyn")),
    ],
)
def test_the_examples_strategies_and_clients_train_together(strategy, client):
    node, model = run_example(f"nucfl.client.{client}"), torch.nn.Linear(4, 3)

    def loss():
        return torch.nn.functional.cross_entropy(model(node["x"]), node["y"]).item()

    server, before = run_example(f"nucfl.strategies.{strategy}")["strategy"], loss()
    node["app"].evaluate()(lambda message, _: evaluated(message))
    result = server.start(InlineGrid(node["app"], [2, 3]), ArrayRecord(model.state_dict()), 3)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    assert loss() < before


def evaluated(message):
    metrics = MetricRecord({"num-examples": 1, "loss": 0.0})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def test_the_examples_of_calibration_find_the_closed_form():
    grid = InlineGrid(run_example("nucfl.client.answer")["app"], [2, 3])
    temperature, ece = run_example("nucfl.strategies.calibrate")["report"](grid, ArrayRecord())
    assert temperature == pytest.approx(2 / math.log(3), rel=0.1) and ece < 0.02
