"""A regression on encoded rows, alone or with a network that adds what it missed.

learners/regression fits it. Its tensors' shapes depend only on the number of inputs, so a model's
file needs nothing but its name to be rebuilt.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nucfl.models.architectures import Shape, mlp

PIECES = 8
FAR = 1e30  # it stands for infinity, whose differences would be NaN


class Terms(nn.Module):
    """Each input as a straight line, and as pieces by which it may bend."""

    centre: Tensor
    spread: Tensor
    reach: Tensor  # beyond so many spreads from its centre, an input grows only as its logarithm
    starts: Tensor
    ends: Tensor
    gains: Tensor  # 0 for a piece that is not used

    def __init__(self, inputs: int) -> None:
        super().__init__()
        for name, value in {"centre": 0.0, "spread": 1.0, "reach": FAR}.items():
            self.register_buffer(name, torch.full((inputs,), value))
        for name in ("starts", "ends", "gains"):
            self.register_buffer(name, torch.zeros(inputs, PIECES))

    @property
    def used(self) -> Tensor:
        """By input: its line, and each of its pieces that is in use."""
        return torch.cat([torch.ones_like(self.gains[:, :1]), self.gains], 1) != 0

    def tame(self, encoded: Tensor) -> Tensor:
        scaled = (encoded - self.centre) / self.spread
        inside = torch.minimum(torch.maximum(scaled, -self.reach), self.reach)
        beyond = (scaled - inside) / self.reach
        return inside + self.reach * beyond.sign() * beyond.abs().log1p()

    def forward(self, tamed: Tensor) -> Tensor:
        """By row and input: the line, and then the pieces, each of which is 0 at the centre."""
        line = tamed.unsqueeze(2)
        at_centre = torch.minimum(self.starts.relu(), self.ends)
        pieces = torch.minimum(torch.maximum(line, self.starts), self.ends) - at_centre
        return torch.cat([line, pieces * self.gains], 2)


class Regression(nn.Module):
    """Its tensors are buffers, so they travel with each round's model and SGD leaves them."""

    slopes: Tensor
    intercept: Tensor

    def __init__(self, shape: Shape, classes: int, stands_alone: bool = True) -> None:
        super().__init__()
        self.terms = Terms(shape[0])
        self.register_buffer("slopes", torch.zeros(shape[0], 1 + PIECES, classes))
        if stands_alone:  # every model has a parameter
            self.intercept = nn.Parameter(torch.zeros(classes))
        else:
            self.register_buffer("intercept", torch.zeros(classes))

    def forward(self, encoded: Tensor) -> Tensor:
        return self.predict(self.terms.tame(encoded))

    def predict(self, tamed: Tensor) -> Tensor:
        terms: Tensor = self.terms(tamed)
        return terms.flatten(1) @ self.slopes.flatten(0, 1) + self.intercept

    def set_weights(self, weights: NDArray[np.float64]) -> None:
        """They are by output, and then the intercept and each term in use. Classes lack the first,
        which is their reference."""
        lacking = len(self.intercept) - len(weights)
        by_term = self.slopes.new_tensor(np.pad(weights, ((lacking, 0), (0, 0))).T)
        with torch.no_grad():
            self.intercept.copy_(by_term[0])
            self.slopes[self.terms.used] = by_term[1:]


class RegressionAndNetwork(nn.Module):
    """SGD trains the network alone. It starts at zero, so the model starts as the regression."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.regression = Regression(shape, classes, stands_alone=False)
        self.network = mlp(shape, classes)
        # A small first layer before a large second one turns quickly to the inputs that matter.
        # With the usual sizes, a table's other columns hide an interaction for many more steps.
        first, second, _ = (layer for layer in self.network.children() if hasattr(layer, "weight"))
        for layer, factor in ((first, 0.3), (second, 4.0)):
            layer.get_parameter("weight").detach().mul_(factor)
        self.scale_network(0.0)

    def forward(self, encoded: Tensor) -> Tensor:
        inputs, logits = self.separate(self.prepare(encoded))
        added: Tensor = self.network(inputs)
        return logits + added

    def prepare(self, encoded: Tensor) -> Tensor:
        """The network's inputs and the regression's logits, which no step of SGD changes."""
        tamed = self.regression.terms.tame(encoded)
        return torch.cat([tamed, self.regression.predict(tamed)], 1)

    def separate(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.regression.slopes.shape[0]
        return prepared[:, :inputs], prepared[:, inputs:]

    def scale_network(self, factor: float) -> None:
        """Multiply what the network adds."""
        with torch.no_grad():
            for parameter in list(self.network.children())[-1].parameters():
                parameter.mul_(factor)


def regression_of(module: nn.Module) -> Regression | None:
    """The regression that this model is, or begins with."""
    if isinstance(module, RegressionAndNetwork):
        return module.regression
    return module if isinstance(module, Regression) else None
