"""The built-in models. Each takes the shape of one encoded row, and the number of classes."""

import math
from collections.abc import Callable

from torch import nn

Shape = tuple[int, ...]


def linear(shape: Shape, classes: int) -> nn.Module:
    """Logistic regression. It starts at zero, since training never undoes all of a random start."""
    width = math.prod(shape)
    # Steps that are small enough for many weights leave the intercept far from the base rate. The
    # weight of a large constant input is an intercept that keeps up.
    constant = [nn.ConstantPad1d((0, 1), min(8, width / 64))] if width > 64 else []
    layer = nn.Linear(width + len(constant), classes)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), *constant, layer)


def mlp(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 200),
        nn.ReLU(inplace=True),
        nn.Linear(200, 200),
        nn.ReLU(inplace=True),
        nn.Linear(200, classes),
    )


def _halve() -> nn.Module:
    # Rounding up lets a side of one pixel through.
    return nn.MaxPool2d(2, ceil_mode=True)


def _flatten(shape: Shape, halvings: int, most: int) -> tuple[list[nn.Module], int]:
    """Return layers that pool a map to `most` a side and flatten it, and the positions left."""
    height, width = (math.ceil(side / 2**halvings) for side in shape[1:])
    window = (math.ceil(height / most), math.ceil(width / most))
    pool: list[nn.Module] = [nn.MaxPool2d(window, ceil_mode=True)] if max(window) > 1 else []
    return [*pool, nn.Flatten()], math.ceil(height / window[0]) * math.ceil(width / window[1])


def cnn(shape: Shape, classes: int) -> nn.Module:
    """McMahan et al.'s CNN (2017). Pooling before ReLU gives the same at a quarter of the work."""
    flatten, positions = _flatten(shape, halvings=2, most=8)
    return nn.Sequential(
        nn.Conv2d(shape[0], 32, 5, padding=2),
        _halve(),
        nn.ReLU(),
        nn.Conv2d(32, 64, 5, padding=2),
        _halve(),
        nn.ReLU(),
        *flatten,
        nn.Linear(64 * positions, 512),
        nn.ReLU(inplace=True),
        nn.Linear(512, classes),
    )


def alexnet(shape: Shape, classes: int) -> nn.Module:
    """AlexNet's widths, with a 3x3 first layer that suits small images."""
    flatten, positions = _flatten(shape, halvings=3, most=4)
    return nn.Sequential(
        nn.Conv2d(shape[0], 64, 3, padding=1),
        _halve(),
        nn.ReLU(),
        nn.Conv2d(64, 192, 5, padding=2),
        _halve(),
        nn.ReLU(),
        nn.Conv2d(192, 384, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(384, 256, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(256, 256, 3, padding=1),
        _halve(),
        nn.ReLU(),
        *flatten,
        nn.Linear(256 * positions, classes),
    )


def resnet34(shape: Shape, classes: int) -> nn.Module:
    """torchvision's ResNet-34, with a 3x3 stem and no first pooling, for small images."""
    from torchvision.models import resnet34 as for_imagenet

    model: nn.Module = for_imagenet(num_classes=classes)
    # Under 9 pixels a side the last map would be 1x1, where BatchNorm cannot take a single row.
    border = max(0, math.ceil((9 - max(shape[1:])) / 2))
    model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1 + border, bias=False)
    model.maxpool = nn.Identity()
    return model


ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "alexnet": alexnet,
    "resnet34": resnet34,
}
