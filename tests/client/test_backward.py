"""The gradients that are written out by hand, against PyTorch's autograd."""

import pytest
import torch
import torch.nn.functional as F

from nucfl.calibration.objective import Objective
from nucfl.calibration.penalties import PENALTIES
from nucfl.client import backward
from nucfl.config.sections import REGRESSION_AND_NETWORK
from nucfl.models.network import Network


def reference_loss(logits, labels, weight):
    confidence, predicted = logits.softmax(1).max(1)
    gap = confidence.mean() - (predicted == labels).float().mean()
    return F.cross_entropy(logits, labels) + weight * gap.abs()


@pytest.mark.parametrize("weight", [0.0, 0.7])
@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize(
    ("name", "shape"), [("mlp", (1, 5, 5)), ("linear", (9,)), (REGRESSION_AND_NETWORK, (9,))]
)
def test_a_dense_models_gradient_is_autograds(name, shape, rows, weight, monkeypatch):
    monkeypatch.delattr(backward, "autograd_pass")
    generator = torch.Generator().manual_seed(rows)
    network = Network(name, shape, 4, torch.device("cpu"))
    network.weights.normal_(0, 0.2, generator=generator)
    x = torch.randn(rows, *shape, generator=generator)
    y = torch.randint(4, (rows,), generator=generator)
    (expected_loss := reference_loss(network.module(x), y, weight)).backward()
    expected = network.gradient.clone()

    fed = getattr(network.module, "prepare", torch.clone)(x)
    before = fed.clone()
    forward, objective = backward.choose_pass(network, False), Objective(None, PENALTIES["dca"])
    loss = backward.make_backward(forward, objective)(fed, y, weight)
    torch.testing.assert_close(loss, expected_loss.detach())
    torch.testing.assert_close(network.gradient, expected, rtol=1e-4, atol=1e-6)
    assert expected.any() and torch.equal(fed, before)  # a batch may be used twice


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("scale", [1, 200])
def test_the_closed_form_follows_the_sign_of_the_gap_and_survives_saturation(is_fitted, scale):
    logits = scale * torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    labels = logits.argmax(1) if is_fitted else logits.argmin(1)
    loss, slopes = Objective(None, PENALTIES["dca"]).differentiate(logits, labels, 0.5)
    expected = reference_loss(logits.requires_grad_(), labels, 0.5)
    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(slopes, torch.autograd.grad(expected, logits)[0])
