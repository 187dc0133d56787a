"""`Penalty`, `Correction` and `answer`, given what PyTorch users really have."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from rig import configure, record, run_temperature
from torch import nn

from nucfl import InputError
from nucfl.client import Correction, Penalty, answer
from nucfl.engines.grid import InlineGrid
from nucfl.strategies import NUCFL, FedAvg, Scaffold, calibrate

Z, Y = torch.tensor([-2.0, 2.0]), torch.tensor([0, 1])
PAIRS = torch.stack([0 * Z, Z], 1)


def penalty(loss="dca"):
    message = configure(NUCFL(FedAvg(), loss=loss, weight=1.0), record(w=[0.0]), 2)[0]
    return Penalty(message, nn.Linear(1, 1))


@pytest.mark.parametrize(
    "shape, labels",
    [
        (lambda z: z, Y),
        (lambda z: z[:, None], Y),
        (lambda z: z[:, None], Y[:, None].float()),
        (lambda z: z, Y.bool()),
        (lambda z: torch.stack([0 * z, z], 1), Y[:, None]),
        (lambda z: torch.stack([0 * z, z])[None], Y[None]),  # one image of two pixels
        (lambda z: SimpleNamespace(logits=torch.stack([0 * z, z], 1)), Y.int()),
        (lambda z: torch.cat([z, z]), torch.tensor([0, 1, -100, -100])),
    ],
)
def test_each_shape_gives_the_same_penalty_and_gradient(shape, labels):
    z = Z.clone().requires_grad_()
    value = penalty()(shape(z), labels)
    value.backward()
    doubt = 1 / (1 + np.exp(2))
    assert value.item() == pytest.approx(doubt, abs=1e-6)
    assert z.grad.tolist() == pytest.approx(np.array([1, -1]) * doubt * (1 - doubt) / 2, abs=1e-6)


@pytest.mark.parametrize("loss", ["dca", "mdca"])
@pytest.mark.parametrize(
    "labels, words",
    [
        (torch.eye(2), "argmax"),
        (Y + 1, "from 0 to 1"),
        (Y / 2, "whole"),
        (Y.repeat(2), "one label"),
    ],
)
def test_other_labels_are_refused_at_once(loss, labels, words):
    with pytest.raises(InputError, match=words):
        penalty(loss)(PAIRS, labels)


@pytest.mark.parametrize(
    "output",
    [
        lambda z: PAIRS.softmax(1),
        lambda z: z[:, None].sigmoid().squeeze(),
        lambda z: torch.stack([-z, 2 * z], 1).sigmoid(),
    ],
)
def test_probabilities_are_refused(output):
    with pytest.raises(InputError, match="Remove the softmax or sigmoid"):
        penalty()(output(Z.clone().requires_grad_()), Y)


def test_layers_in_a_plain_list_are_refused_but_a_separate_head_is_not():
    message = configure(NUCFL(FedAvg(), weight=1.0), record(w=[0.0]), 2)[0]
    model, head = nn.Linear(2, 2), nn.Linear(2, 2)
    assert Penalty(message, model)(head(model(PAIRS)).log_softmax(1), Y) > 0
    model.layers = [head]
    with pytest.raises(InputError, match=r"nn\.ModuleList"):
        Penalty(message, model)(head(model(PAIRS)), Y)


def test_unnamed_arrays_are_refused_in_round_1():
    message = configure(NUCFL(FedAvg()), record(**{"0": [[0.0]], "1": [0.0]}), 2)[0]
    with pytest.raises(InputError, match="state_dict"):
        Penalty(message, nn.Linear(1, 1))


@pytest.mark.parametrize("examples", [0, [1, 2], 2.5])
def test_the_correction_needs_a_count_of_rows(examples):
    message, model = configure(Scaffold(), record(w=[0.0]), 2)[0], nn.Linear(1, 1)
    with pytest.raises(InputError, match="number of training rows"):
        Correction(
            message,
            Context(1, 2, {}, RecordDict(), {}),
            model,
            torch.optim.SGD(model.parameters()),
            examples,
        )


def train_with(wrap, shared=lambda name: True):
    """Betas and weights of Scaffold under NUCFL. The BatchNorm is unused, so it cannot matter."""
    app, betas = ClientApp(), []

    def build():
        torch.manual_seed(0)
        return nn.ModuleDict({"net": nn.Linear(3, 4), "bn": nn.BatchNorm1d(4)})

    def arrays(model):
        return ArrayRecord({k: v for k, v in model.state_dict().items() if shared(k)})

    @app.train()
    def train(message, context):
        model = build()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
        torch.manual_seed(context.node_id)
        x, y = torch.randn(20, 3), torch.randint(4, (20,))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        term, correction = (
            Penalty(message, wrap(model)),
            Correction(message, context, wrap(model), optimizer, 20),
        )
        for _ in range(3):
            optimizer.zero_grad()
            (nn.functional.cross_entropy(logits := model["net"](x), y) + term(logits, y)).backward()
            correction.step()
            optimizer.step()
        betas.append(term.beta)
        content = RecordDict({"arrays": arrays(model), "m": MetricRecord({"num-examples": 20})})
        correction.finish(content)
        return Message(content, reply_to=message)

    result = NUCFL(Scaffold(fraction_evaluate=0)).start(InlineGrid(app, [2, 3]), arrays(build()), 3)
    return [*betas, *result.arrays["net.weight"].numpy().ravel()]


@pytest.mark.parametrize("wrapper", [None, "_module", "module", "_orig_mod"])
def test_they_work_on_the_shared_arrays_of_a_wrapped_model(wrapper):
    expected = train_with(lambda model: model)
    wrap = (lambda model: nn.ModuleDict({wrapper: model})) if wrapper else (lambda model: model)
    assert train_with(wrap, lambda name: "bn" not in name) == pytest.approx(expected)
    assert max(expected[:6]) > 0.1


def calibrated(logits, labels):
    app = ClientApp()
    app.query("calibrate")(lambda message, _: answer(message, (logits, labels), (logits, labels)))
    return calibrate(InlineGrid(app, [2]), record(w=[0.0]))


def test_answer_takes_one_logit_for_two_classes():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 4, 200)
    y = (z / 2 + rng.logistic(size=200) > 0).astype(int)
    expected = run_temperature(np.column_stack([0 * z, z]), y)
    for pair in (
        (z, y),
        (torch.tensor(z, requires_grad=True)[:, None], torch.tensor(y)[:, None].float()),
    ):
        assert calibrated(*pair)["temperature"] == pytest.approx(expected, abs=1e-4)


def test_answer_refuses_probabilities():
    with pytest.raises(InputError, match="softmax"):
        calibrated(PAIRS.softmax(1), Y)


@pytest.mark.parametrize("inner", [FedAvg, FlowerFedAvg])
def test_a_mask_of_minus_infinity_changes_nothing_about_training(inner):
    def train(with_mask):
        def build():
            torch.manual_seed(0)
            model = nn.Linear(1, 2)
            if with_mask:
                model.register_buffer("mask", torch.tensor([0, -torch.inf]))
            return model

        app, betas = ClientApp(), []

        @app.train()
        def _(message, context):
            (model := build()).load_state_dict(message.content["arrays"].to_torch_state_dict())
            optimizer, penalty = torch.optim.SGD(model.parameters(), 0.1), Penalty(message, model)
            for _ in range(3):
                optimizer.zero_grad()
                penalty.start_epoch()
                logits = model(Z[:, None])
                (nn.functional.cross_entropy(logits, Y) + penalty(logits, Y)).backward()
                optimizer.step()
            betas.append(penalty.beta)
            metrics = MetricRecord({"num-examples": 2})
            content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
            return Message(content, reply_to=message)

        strategy = NUCFL(inner(fraction_evaluate=0.0), weight="cosine")
        result = strategy.start(InlineGrid(app, [2, 3]), ArrayRecord(build().state_dict()), 2)
        return result.arrays.to_torch_state_dict(), betas

    (masked, betas), (plain, expected) = train(True), train(False)
    assert betas == expected and betas[-1] > 0
    assert torch.equal(masked["weight"], plain["weight"])
    assert masked["mask"].tolist() == [0, -np.inf]
