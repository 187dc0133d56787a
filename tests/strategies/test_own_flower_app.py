import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from rig import configure, quadratic_grid, record, run_temperature

from nucfl import InputError, RunError
from nucfl.calibration import ece, fit_temperature
from nucfl.client import Correction, Penalty, answer
from nucfl.engines.grid import InlineGrid
from nucfl.strategies import FedAvg, Scaffold, calibrate

EXAMPLE = Path(__file__).parents[2] / "examples/flower_app.py"


def check_output(text):
    assert 0.1 < float(re.search(r"beta ([\d.]+), T", text)[1]) < 1
    raw, calibrated = map(float, re.findall(r": accuracy ([\d.]+), ECE", text))
    assert raw == calibrated > 0.7


def test_the_example_trains_nucfl_around_flowers_fedadam(capsys):
    torch.manual_seed(0)
    app = runpy.run_path(str(EXAMPLE))
    app["server"](InlineGrid(app["client"], range(2, 6)), Context(1, 1, {}, RecordDict(), {}))
    check_output(capsys.readouterr().out)


def answering(holdouts, tests):
    app = ClientApp()

    @app.query("calibrate")
    def _(message, context):
        index = context.node_config["partition-id"]
        return answer(message, holdouts[index], tests[index])

    return InlineGrid(app, range(2, 2 + len(holdouts)))


@pytest.mark.parametrize("seed", range(5))
def test_calibrate_equals_the_pooled_computation_under_any_split(seed):
    rng = np.random.default_rng(seed)
    logits = 4 * rng.normal(size=(2, 300, 5))
    labels = (logits + 3 * rng.gumbel(size=logits.shape)).argmax(2)
    cuts = [0, *np.sort(rng.integers(0, 300, 3))]
    holdouts, tests = (
        list(zip(np.split(z, cuts), np.split(y, cuts), strict=True))
        for z, y in zip(logits, labels, strict=True)
    )
    result = calibrate(answering(holdouts, tests), record(w=[0.0]), bins=15)
    temperature = run_temperature(logits[0], labels[0])
    assert temperature == pytest.approx(fit_temperature(logits[0], labels[0]), rel=0.05)
    assert result["temperature"] == pytest.approx(temperature, abs=1e-4)
    probs = torch.tensor(logits[1] / temperature).softmax(1)
    assert result["calibrated"]["ece"] == pytest.approx(ece(probs, labels[1], 15), abs=1e-5)


def test_calibrate_without_rows_is_an_error():
    empty = [(np.zeros((0, 2)), np.zeros(0))]
    with pytest.raises(RunError, match="No node had rows"):
        calibrate(answering(empty, empty), record(w=[0.0]))


def test_calibrate_needs_most_of_the_nodes(monkeypatch):
    rows = [(np.array([[0.0, 2], [1, 0], [0, 1]]), np.array([1, 0, 0]))] * 3
    grid = answering(rows, rows)
    exchange = grid.send_and_receive
    monkeypatch.setattr(grid, "send_and_receive", lambda sent, **_: exchange(sent[:2]))
    assert calibrate(grid, record(w=[0.0]))["raw"]["count"] == 6
    monkeypatch.setattr(grid, "send_and_receive", lambda sent, **_: exchange(sent[:1]))
    with pytest.raises(RunError, match="1 of 3 replied"):
        calibrate(grid, record(w=[0.0]))


def test_the_penalty_needs_the_nucfl_strategy():
    message = configure(FedAvg(), record(w=[0.0]), 2)[0]
    with pytest.raises(InputError, match="NUCFL"):
        Penalty(message, torch.nn.Linear(1, 1))


def test_the_correction_needs_plain_sgd():
    message, model = configure(FedAvg(), record(w=[0.0]), 2)[0], torch.nn.Linear(1, 1)
    nesterov = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True)
    with pytest.raises(InputError, match="Nesterov"):
        Correction(message, Context(1, 2, {}, RecordDict(), {}), model, nesterov, 5)


def test_a_node_that_lost_its_context_does_not_train_on_silently():
    grid = quadratic_grid([(1.0, 0.0, 10), (3.0, 4.0, 10)])

    def restart(number, arrays):
        grid._contexts[3].state.clear()

    with pytest.raises(InputError, match="lost its state of round 1"):
        Scaffold(fraction_evaluate=0).start(grid, record(w=[0.0]), 2, evaluate_fn=restart)
