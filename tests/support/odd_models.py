"""Models as people write them. Most are `toys.small` with one habit."""

import warnings
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from toys import Wrapped, small

Outputs = namedtuple("Outputs", ["logits", "aux_logits"])


def with_forward(forward):
    return type("Odd", (Wrapped,), {"forward": forward})


Squeezes = with_forward(lambda self, x: self.net(x).squeeze())
ReturnsATuple = with_forward(lambda self, x: (self.net(x), x) if self.training else self.net(x))
ReturnsANamedTuple = with_forward(lambda self, x: Outputs(self.net(x), None))
ReturnsAnObject = with_forward(lambda self, x: SimpleNamespace(logits=self.net(x)))
ReturnsADict = with_forward(lambda self, x: {"loss": None, "logits": self.net(x)})
EditsItsInput = with_forward(lambda self, x: self.net(x.mul_(2) / 2))

EndsInSoftmax = with_forward(lambda self, x: self.net(x).softmax(1))
EndsInSigmoid = with_forward(lambda self, x: self.net(x).sigmoid())
TrainsOnSoftmax = with_forward(
    lambda self, x: self.net(x).softmax(1) if self.training else self.net(x)
)
EndsInTanh = with_forward(lambda self, x: self.net(x)[..., None].tanh().flatten(1))
PredictsWithSigmoid = with_forward(
    lambda self, x: self.net(x) if self.training else self.net(x).sigmoid()
)
SpellsOutASigmoid = with_forward(lambda self, x: 1 / (1 + (-self.net(x)).exp()))
NormalisesTwice = with_forward(lambda self, x: self.net(x).softmax(1).log_softmax(1))
LogsItsSoftmax = with_forward(lambda self, x: (self.net(x).softmax(1) + 1e-8).log())
ShrinksItsLogits = with_forward(lambda self, x: self.net(x) / 100)
ScalesACosine = with_forward(lambda self, x: 16 * F.normalize(self.net(x)))
StartsFromAFreshState = with_forward(
    lambda self, x: self.net(x + torch.zeros(4, requires_grad=True))
)
TakesARoot = with_forward(lambda self, x: self.net(x.sqrt()))
RunsAlongItsBatch = with_forward(lambda self, x: self.net(x.cumsum(0)))
EndsInLogSoftmax = with_forward(lambda self, x: self.net(x).log_softmax(1))
AlwaysDrops = with_forward(lambda self, x: self.net(F.dropout(x)))
CentresItsBatch = with_forward(lambda self, x: self.net(x - x.mean(0)))

FailsInTraining = with_forward(lambda self, x: self.net(x[:, :2] if self.training else x))
SqueezesItsInput = with_forward(lambda self, x: self.net(x.squeeze().flatten(1)))
Detaches = with_forward(lambda self, x: self.net(x).detach())
Predicts = with_forward(lambda self, x: self.net(x).argmax(1))
Transposes = with_forward(lambda self, x: self.net(x).T)
NeedsTwoRowsToTrain = with_forward(
    lambda self, x: self.net(F.batch_norm(x, None, None, training=True) if self.training else x)
)


def scripted(shape, classes):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        return torch.jit.script(small(shape, classes))


class ListsALayer(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return self.net(self.layers[0](x))


class KeepsAPlainWeight(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.scale = torch.ones(4, requires_grad=True)

    def forward(self, x):
        return self.net(x * self.scale)


class MixesRowsBehindAZero(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.gate = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return self.net(x + self.gate * x.sum(0))


class Recurrent(nn.Module):
    def __init__(self, shape, classes, layer=nn.LSTM):
        super().__init__()
        self.layer, self.out = layer(1, 4, batch_first=True), nn.Linear(4, classes)

    def forward(self, x):
        return self.out(self.layer(x[..., None])[0][:, -1])


class HasExtraState(Squeezes):
    def get_extra_state(self):
        return {"version": 1}


class KeepsItsBatch(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.register_buffer("batch", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.batch = x
        return self.net(x)


class Projects(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.projection = torch.randn(4, 4)

    def forward(self, x):
        return self.net(x @ self.projection)


class ProjectsUnseeded(Projects):
    rng = np.random.default_rng(0)  # nucfl cannot seed it, so each copy differs

    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.projection = torch.tensor(self.rng.normal(size=(4, 4))).float()


class KeepsAnAverage(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.average.data.lerp_(x.mean(0), 0.1)
        return self.net(x)


class CountsItsRows(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen += len(x)
        return self.net(x)


def row_losses(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")
