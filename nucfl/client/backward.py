"""One batch's pass through a model and back, which leaves the gradient in the network's tensor."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nucfl.calibration.objective import TaskObjective
from nucfl.models.network import Network
from nucfl.models.regression import RegressionAndNetwork
from nucfl.runtime.devices import has_mixed_precision, precision

# From inputs to their logits, and to a function that takes the loss's gradient in those logits.
Pass = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], None]]]


def make_backward(
    forward: Pass, objective: TaskObjective
) -> Callable[[Tensor, Tensor, float], Tensor]:
    def backward(inputs: Tensor, labels: Tensor, weight: float) -> Tensor:
        logits, propagate = forward(inputs)
        loss, slopes = objective.differentiate(logits, labels, weight)
        propagate(slopes)
        return loss

    return backward


def choose_pass(network: Network, mixed_precision: bool) -> Pass:
    """That of a `RegressionAndNetwork` takes the rows that its `prepare` has made."""
    module, is_mixed = network.module, mixed_precision and has_mixed_precision(network.device)
    trained = module.network if isinstance(module, RegressionAndNetwork) else module
    if network.is_built_in and not is_mixed and _is_dense(trained):
        forward = dense_pass(network)
    else:
        forward = autograd_pass(network, trained, is_mixed)
    if not isinstance(module, RegressionAndNetwork):
        return forward

    def add_to_regression(prepared: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        inputs, logits = module.separate(prepared)
        added, propagate = forward(inputs)
        return logits + added, propagate

    return add_to_regression


def autograd_pass(network: Network, module: nn.Module, is_mixed: bool = False) -> Pass:
    def forward(inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        network.gradient.zero_()
        with precision(network.device, is_mixed):
            logits = module(inputs)
        logits = logits.float()

        def propagate(slopes: Tensor) -> None:
            logits.backward(slopes)
            network.reattach()

        return logits.detach(), propagate

    return forward


def _is_dense(module: nn.Module) -> bool:
    """Whether it flattens its rows, and then has linear layers with a ReLU between each two."""
    kinds = [type(layer) for layer in module.children()]
    hidden = [nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1)
    return isinstance(module, nn.Sequential) and kinds == [nn.Flatten, *hidden, nn.Linear]


def dense_pass(network: Network) -> Pass:
    """The chain rule written out, since autograd's bookkeeping is a fifth of such a small step."""
    parameters, gradients = network.split(network.weights), network.split(network.gradient)
    weights, biases = parameters[::2], parameters[1::2]
    *hidden, last = [(bias, weight.T) for bias, weight in zip(biases, weights, strict=True)]

    def forward(inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        fed = [inputs.flatten(1)]  # to each layer
        for bias, weight in hidden:
            fed.append(torch.addmm(bias, fed[-1], weight).relu_())

        def propagate(slopes: Tensor) -> None:
            for layer in reversed(range(len(fed))):
                torch.mm(slopes.T, fed[layer], out=gradients[2 * layer])
                torch.sum(slopes, 0, out=gradients[2 * layer + 1])
                if layer:  # the sign of a ReLU's output is its slope
                    slopes = (slopes @ weights[layer]).mul_(fed[layer].sign_())

        return torch.addmm(last[0], fed[-1], last[1]), propagate

    return forward
