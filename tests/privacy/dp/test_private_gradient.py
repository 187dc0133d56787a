import pytest
import torch
import torch.nn.functional as F
from odd_models import Recurrent
from torch import nn

from nucfl.calibration.penalties import PENALTIES
from nucfl.errors import InputError
from nucfl.models.network import Network
from nucfl.privacy.dp.clipping import clipping, why_dp_unsupported
from nucfl.privacy.rules import check_private_model

SHAPE = (1, 6, 6)


def batch(rows, name="mlp"):
    generator = torch.Generator().manual_seed(1)
    network = Network(name, SHAPE, 3, torch.device("cpu"))
    network.module.train()
    scales = torch.logspace(-1, 1.5, rows).view(-1, 1, 1, 1)
    inputs = torch.randn(rows, *SHAPE, generator=generator) * scales
    return network, inputs, torch.randint(3, (rows,), generator=generator)


def clipped_sum(network, inputs, labels, clip, loss=F.cross_entropy, people=None):
    network.gradient.zero_()
    with clipping(network.module, clip) as clipper:
        clipper.accumulate(inputs, labels, loss, people)
    return network.gradient.clone()


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_flat_gradient_matches_a_loop_over_rows(name, monkeypatch):
    monkeypatch.setattr(
        "nucfl.privacy.dp.clipping._VALUES_PER_PIECE", 5 * 51_200
    )  # the CNN's batch is in pieces
    network, inputs, labels = batch(12, name)
    own = []
    for row, label in zip(inputs.split(1), labels.split(1), strict=True):
        network.gradient.zero_()
        F.cross_entropy(network.module(row), label).backward()
        own.append(network.gradient.clone())
    norms = torch.stack(own).norm(dim=1)
    clip = float(norms.median())
    expected = (torch.stack(own) * (clip / norms).clamp(max=1)[:, None]).sum(0)
    torch.testing.assert_close(clipped_sum(network, inputs, labels, clip), expected)
    torch.testing.assert_close(clipped_sum(network, inputs, labels, 1e9), sum(own))


def test_an_empty_batch_and_a_row_that_overflows_add_nothing():
    network, inputs, labels = batch(5)
    assert not clipped_sum(network, inputs[:0], labels[:0], 1).any()
    without = clipped_sum(network, inputs[1:], labels[1:], 1)
    for value in (float("nan"), float("inf"), 1e30):
        inputs[0] = value
        torch.testing.assert_close(clipped_sum(network, inputs, labels, 1), without)


def flat_gradient(module):
    return torch.cat([p.grad.ravel() for p in module.parameters()])


class Scaled(nn.Module):
    """A layer that Opacus has no rule for."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, rows):
        return rows * self.scale


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 3)],
        lambda: [nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 3)],
        lambda: [nn.Flatten(1, 2), nn.Linear(6, 6), Scaled(), nn.Flatten(), nn.Linear(36, 3)],
    ],
    ids=["dense", "convolution", "sequence"],
)
def test_each_persons_mean_gradient_is_clipped_as_in_a_loop_over_people(layers, monkeypatch):
    monkeypatch.setattr("nucfl.privacy.dp.clipping._VALUES_PER_PIECE", 40)  # a few rows a piece
    module, (_, inputs, labels) = nn.Sequential(*layers()), batch(14)
    people, own = torch.tensor([2, 2, 2, 3, 5, 5, 5, 5, 5, 6, 6, 6, 8, 9]), []
    for person in people.unique():
        module.zero_grad()
        F.cross_entropy(module(inputs[people == person]), labels[people == person]).backward()
        own.append(flat_gradient(module))
    norms = torch.stack(own).norm(dim=1)
    clip = float(norms.median())
    module.zero_grad()
    with clipping(module, clip) as clipper:
        clipper.accumulate(inputs, labels, F.cross_entropy, people)
    expected = (torch.stack(own) * (clip / norms).clamp(max=1)[:, None]).sum(0)
    assert (flat_gradient(module) - expected).norm() < 2e-3 * clip


def test_a_person_with_a_row_that_overflows_adds_nothing():
    (network, inputs, labels), people = batch(5), torch.tensor([0, 0, 1, 2, 2])
    without = clipped_sum(network, inputs[2:], labels[2:], 1, people=people[2:])
    inputs[0] = float("inf")
    torch.testing.assert_close(clipped_sum(network, inputs, labels, 1, people=people), without)


def test_rounding_leaves_nothing_large_of_a_persons_rows_that_cancel():
    layer = nn.Linear(50, 2)
    layer.weight.data.zero_(), layer.bias.data.zero_()
    half = 1e12 * torch.randn(3, 50)
    with clipping(layer, 1.0) as clipper:
        same = torch.zeros(6, dtype=torch.int64)
        clipper.accumulate(torch.cat([half, -half]), same, F.cross_entropy, same)
    assert flat_gradient(layer).norm() <= 1


@pytest.mark.parametrize("people", [None, torch.tensor([0])])
def test_a_tiny_slope_does_not_hide_a_huge_input(people):
    """The square of the first layer's slope, 2.5e-23, is 0 in float32."""
    module, clip = nn.Sequential(nn.Linear(1, 200), nn.ReLU(), nn.Linear(200, 2)), 1e-3
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
        module[0].bias.fill_(1e-6)
        module[2].weight[0], module[2].bias[1] = 2.5e-23, 30
    module[2].requires_grad_(False)
    with clipping(module, clip) as clipper:
        clipper.accumulate(torch.tensor([[1.8e19]]), torch.tensor([0]), F.cross_entropy, people)
    assert 0.99 * clip < flat_gradient(module[0]).norm() <= clip


def test_one_row_moves_dca_by_far_more_than_the_clip():
    layer = nn.Linear(1, 2)
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor([1.09, 0]))

    def total(labels):
        layer.zero_grad()
        with clipping(layer, 1.0) as clipper:
            clipper.accumulate(
                torch.zeros(len(labels), 1),
                torch.tensor(labels),
                lambda z, y: F.cross_entropy(z, y) + PENALTIES["dca"](z.log_softmax(1), y),
            )
        return layer.bias.grad.clone()

    assert (total([0] * 48 + [1] * 17) - total([0] * 48 + [1] * 16)).norm() > 20


class Centred(nn.Module):
    def forward(self, rows):
        return rows - 0.5 * rows.mean(0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, rows):
        self.largest.copy_(rows.detach().max())
        return rows


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.BatchNorm1d(8), "BatchNorm"),
        (Centred(), "not the same alone"),
        (Remembering(), "buffers"),
        (nn.LayerNorm(8), None),
        (nn.PReLU(), None),
        (nn.Dropout(), None),
    ],
)
def test_a_model_that_mixes_rows_is_found(layer, reason):
    found = why_dp_unsupported(nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 2)), (4,))
    assert reason in found if reason else found is None


@pytest.mark.parametrize("name", ["mlp", "cnn", "alexnet"])
def test_built_in_models_without_batch_norm_are_accepted(name):
    assert why_dp_unsupported(batch(1, name)[0].module, SHAPE) is None


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_is_refused_with_a_replacement_that_works(kind):
    import opacus.layers

    network = Network("odd_models:Recurrent", (5,), 2, torch.device("cpu"))
    network.module.layer = getattr(nn, kind)(1, 4, batch_first=True)
    with pytest.raises(InputError, match=f"DP{kind}"):
        check_private_model("own", network, (5,))
    module = Recurrent((5,), 2, getattr(opacus.layers, f"DP{kind}"))
    assert why_dp_unsupported(module, (5,)) is None
    with clipping(module, 1e-3) as clipper:  # three rows of one person
        zeros = torch.zeros(3, dtype=torch.int64)
        clipper.accumulate(torch.ones(3, 5), zeros, F.cross_entropy, zeros)
    assert 0 < torch.cat([p.grad.flatten() for p in module.parameters()]).norm() <= 1.001e-3
