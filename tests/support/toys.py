"""Models, losses and an algorithm, named in configs as a user's own would be."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nucfl.strategies import Algorithm


def linear(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0], classes))


def small(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Tanh(), nn.Linear(8, classes))


def normed(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, classes)
    )


def with_dropout(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Dropout(0.5), nn.Linear(8, classes))


def partly_frozen(shape, classes):
    body = nn.Sequential(nn.Linear(shape[0], 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 8))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(8, classes))


def pretrained(shape, classes):
    """Its frozen weights are the same wherever it is built."""
    torch.manual_seed(5)
    return partly_frozen(shape, classes)


class Wrapped(nn.Module):
    """`small`, with a habit."""

    def __init__(self, shape, classes):
        super().__init__()
        self.net = small(shape, classes)


class ZeroesItsGradients(Wrapped):
    def forward(self, rows):
        self.zero_grad()
        return self.net(rows)


class MovesItsWeights(Wrapped):
    def forward(self, rows):
        for parameter in self.parameters():  # as an RNN's flatten_parameters does on CUDA
            parameter.data = parameter.data.clone()
        return self.net(rows)


class Masked(Wrapped):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, rows):
        return self.net(rows) * self.mask.softmax(0)[0]


def in_bfloat16(shape, classes):
    return linear(shape, classes).bfloat16()


class OneWeight(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, rows):
        return self.w.expand(len(rows), 2)


def quadratic_pair(logits, labels):
    w = logits[:, 0]
    return torch.where(labels == 0, w**2 / 2, 1.5 * (w - 4) ** 2).mean()


def scaled(logits, labels, *, factor: float = 1.0):
    return factor * nn.functional.cross_entropy(logits, labels)


def fails_on_seven_rows(logits, labels, *, how: str = "raise"):
    if len(labels) == 7:
        if how == "nan":
            return logits.sum() * float("nan")
        if how == "exit":
            os._exit(1)
        if how == "hang":
            time.sleep(600)
        raise ValueError("patient 4711")
    return nn.functional.cross_entropy(logits, labels)


def ends_its_process_once(logits, labels, *, marker: str = ""):
    with suppress(FileNotFoundError):
        Path(marker).unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.functional.cross_entropy(logits, labels)


def notes_its_folder(logits, labels):
    Path("trained-here").touch()
    return nn.functional.cross_entropy(logits, labels)


class Damped(Algorithm):
    step: float = 0.5
    unused_pair: tuple[float, float] = (0.9, 0.99)

    def finish(self, state, weights, sums, this):
        return weights - self.step * sums.mean("change"), state


class Median(Algorithm):
    def fold(self, sums, update):
        sums.kept[update.slot] = update.weights

    def finish(self, state, weights, sums, this):
        return np.median(list(sums.kept.values()), 0), state


class Embedded(nn.Module):
    """Its first input is one of 12 codes."""

    def __init__(self, shape, classes):
        super().__init__()
        self.codes = nn.Embedding(12, classes)

    def forward(self, x):
        return self.codes(x[:, 0].long())


class Spare(Wrapped):
    """Its first parameter has no effect on its outputs."""

    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.spare = nn.Parameter(torch.zeros(1))

    def forward(self, rows):
        return self.net(rows) + 0 * self.spare


class Pushing(Algorithm):
    """It moves the first parameter far in each round."""

    push: float = 1.0

    def correction(self, local):
        return lambda gradient, weights: gradient[:1].fill_(self.push)


def runs_out_of_memory_once(logits, labels, *, marker: str):
    """The server's own trial of a loss has no batch of 16 rows."""
    if len(labels) == 16:
        with suppress(FileExistsError):
            Path(marker).touch(exist_ok=False)
            raise torch.OutOfMemoryError("CUDA out of memory")
    return torch.nn.functional.cross_entropy(logits, labels)
