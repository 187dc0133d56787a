import pytest
import torch
from torch import nn

from nucfl.config.sections import BUILT_IN_MODELS
from nucfl.models.architectures import ARCHITECTURES


def convolution(inputs, outputs, side):
    return outputs * (inputs * side * side + 1)


ALEXNET = sum(
    convolution(*layer)
    for layer in [(3, 64, 3), (64, 192, 5), (192, 384, 3), (384, 256, 3), (256, 256, 3)]
)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("mlp", (1, 28, 28), 10, 199_210),
        ("cnn", (1, 28, 28), 10, 1_663_370),
        ("alexnet", (3, 32, 32), 10, ALEXNET + 4096 * 10 + 10),
        ("resnet34", (3, 32, 32), 100, 21_328_292),
    ],
)
def test_parameter_counts(name, shape, classes, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in ARCHITECTURES[name](shape, classes).parameters()) == count


def test_a_config_knows_the_name_of_every_architecture():
    assert set(BUILT_IN_MODELS) == {*ARCHITECTURES, "auto", "regression", "given"}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 5, 67), (4, 33, 31), (3, 224, 150)])
def test_any_image_size_gives_one_logit_a_class(name, shape):
    with torch.device("meta"):
        assert ARCHITECTURES[name](shape, 7).eval()(torch.zeros(2, *shape)).shape == (2, 7)


def test_the_cnn_is_the_textbook_one_with_relu_before_pooling():
    ours = ARCHITECTURES["cnn"]((1, 28, 28), 10)
    first, second, hidden, last = (layer for layer in ours if list(layer.parameters()))
    block = nn.ReLU(), nn.MaxPool2d(2)
    textbook = nn.Sequential(first, *block, second, *block, nn.Flatten(), hidden, nn.ReLU(), last)
    images = torch.randn(3, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(images), textbook(images))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_batch_of_one_small_image_trains(name):
    model = ARCHITECTURES[name]((1, 8, 8), 3).train()
    model(torch.randn(1, 1, 8, 8, generator=torch.Generator().manual_seed(0)))[0, 0].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_wide_linear_model_learns_the_base_rate_in_a_few_small_steps():
    torch.manual_seed(0)
    x, y = torch.randn(400, 512), (torch.arange(400) % 10 == 0).long()
    module = ARCHITECTURES["linear"]((512,), 2)
    optimiser = torch.optim.SGD(module.parameters(), lr=0.003)
    for _ in range(100):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimiser.step()
    assert module(torch.randn(2000, 512)).softmax(1)[:, 1].mean().item() == pytest.approx(
        0.1, abs=0.02
    )
