"""A round's optimiser, as one step on the network's flat tensors. Each round starts a fresh one.

These are PyTorch's functional forms. Its classes would import the compiler, which takes an edge
device many seconds.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from nucfl.config.sections import Training
from nucfl.models.network import Network
from nucfl.runtime.devices import has_fused_sgd


def make_sgd(network: Network, settings: Training, lr: float) -> Callable[[], None]:
    return partial(
        sgd,
        [network.weights],
        [network.gradient],
        [torch.zeros_like(network.weights)] if settings.momentum else [None],
        fused=has_fused_sgd(network.device) and settings.momentum > 0,
        foreach=False,
        weight_decay=settings.weight_decay,
        momentum=settings.momentum,
        lr=lr,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )


def make_adamw(network: Network, settings: Training, lr: float) -> Callable[[], None]:
    return partial(
        adamw,
        [network.weights],
        [network.gradient],
        [torch.zeros_like(network.weights)],
        [torch.zeros_like(network.weights)],
        [],
        [torch.zeros(())],
        foreach=False,
        amsgrad=False,
        beta1=settings.momentum,
        beta2=0.999,
        lr=lr,
        weight_decay=settings.weight_decay,
        eps=1e-8,
        maximize=False,
    )


OPTIMIZERS = {"sgd": make_sgd, "adamw": make_adamw}
