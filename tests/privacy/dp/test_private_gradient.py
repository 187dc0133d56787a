import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nucfl.calibration.penalties import PENALTIES
from nucfl.models.network import Network
from nucfl.privacy.dp import gradient
from nucfl.privacy.dp.gradient import clipping, why_dp_unsupported

SHAPE = (1, 6, 6)


def batch(rows, name="mlp"):
    generator = torch.Generator().manual_seed(1)
    network = Network(name, SHAPE, 3, torch.device("cpu"))
    network.module.train()
    scales = torch.logspace(-1, 1.5, rows).view(-1, 1, 1, 1)
    inputs = torch.randn(rows, *SHAPE, generator=generator) * scales
    return network, inputs, torch.randint(3, (rows,), generator=generator)


def clipped_sum(network, inputs, labels, clip, loss=F.cross_entropy):
    network.gradient.zero_()
    with clipping(network.module, clip) as clipper:
        clipper.accumulate(inputs, labels, loss)
    return network.gradient.clone()


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_flat_gradient_matches_a_loop_over_rows(name, monkeypatch):
    monkeypatch.setattr(gradient, "_VALUES_PER_PIECE", 5 * 51_200)  # the CNN's batch is in pieces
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
