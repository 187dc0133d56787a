"""FedCal's scaler (Peng et al. 2024): a small network on logits that keeps the classes' order."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nucfl.calibration.blocks import count_people, identify_people, total_people
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.posthoc.method import Fit, PosthocMethod
from nucfl.calibration.posthoc.temperature import Temperature
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes, are_counts
from nucfl.runtime.seeds import derive_rng

Scaler = Mapping[str, Floats]
_HIDDEN = 64
_LOCAL_STEPS = 10
_LEARNING_RATE = 0.01


class TrainedScaler(Query):
    """The scaler is multiplied by the site's rows, so that the sum gives the weighted mean."""

    name = "scaler"
    wording = "a FedCal scaler trained on the holdout"
    floored = "whole"

    start: Calibrator

    def compute(self, predictions: Predictions) -> Arrays:
        start = {name: np.array(value) for name, value in self.start.values.items()}
        scaler = train_scaler(start, predictions.logits, predictions.labels)
        if predictions.floor > 1:
            _restore_rare_units(scaler, start, predictions)
        rows = np.array(float(len(predictions.labels)))
        weighted = {name: rows * value for name, value in scaler.items()}
        return {"rows": rows, "people": total_people(predictions), **weighted}

    def shapes(self, classes: int) -> Shapes:
        shapes = {name: np.shape(value) for name, value in self.start.values.items()}
        return {"rows": (), "people": (), **shapes}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1)


class FedCal(PosthocMethod):
    title = "FedCal"
    sources = ("federated",)
    queries: ClassVar[tuple[type[Query], ...]] = (TrainedScaler,)

    def fit(self, federation: Federation, config: Config) -> Fit:
        scaler = initial_scaler(federation.classes, derive_rng(config.seed, "fedcal"))
        for _ in range(config.posthoc.rounds):
            total = federation.sum(TrainedScaler(start=Calibrator.of("fedcal", scaler)))
            scaler = {name: total.sums[name] / total.sums["rows"] for name in scaler}
        return Fit(scaler, int(total.sums["rows"]), total.sites)

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        scaler = initial_scaler(classes, np.random.default_rng(0))
        return {name: array.shape for name, array in scaler.items()}

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        return scale_in_order(values, logits).softmax(1)


class FedCalThenTemperature(FedCal):
    title = "FedCal and temperature scaling"
    queries = (*FedCal.queries, *Temperature.queries)

    def fit(self, federation: Federation, config: Config) -> Fit:
        first = super().fit(federation, config)
        second = Temperature().fit(federation, config, Calibrator.of("fedcal", first.values))
        return Fit(first.values | second.values, second.rows, second.sites)

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        return super().shapes(classes, values) | Temperature().shapes(classes, values)

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        return Temperature().apply(values, scale_in_order(values, logits))


def initial_scaler(classes: int, rng: np.random.Generator) -> dict[str, Floats]:
    """Return a scaler that changes nothing, since softplus(ln(e - 1)) is 1."""
    return {
        "weight1": rng.uniform(-1, 1, (_HIDDEN, classes)) / math.sqrt(classes),
        "bias1": np.zeros(_HIDDEN),
        "weight2": rng.uniform(-1, 1, (_HIDDEN, _HIDDEN)) / math.sqrt(_HIDDEN),
        "bias2": np.zeros(_HIDDEN),
        "weight3": np.zeros((classes, _HIDDEN)),
        "bias3": np.full(classes, math.log(math.e - 1)),
    }


def scale_in_order(scaler: Mapping[str, Tensor], logits: Tensor) -> Tensor:
    """Stretch each gap between neighbouring logits by a positive factor."""
    ordered, order = logits.sort(1, descending=True)
    hidden = F.linear(logits, scaler["weight1"], scaler["bias1"]).relu()
    hidden = F.linear(hidden, scaler["weight2"], scaler["bias2"]).relu()
    factors = F.softplus(F.linear(hidden, scaler["weight3"], scaler["bias3"]))
    # The floor keeps a gap from rounding to nothing, which would let the order change.
    gaps = (ordered[:, :-1] - ordered[:, 1:]) * factors[:, :-1].clamp_min(1e-4)
    return torch.zeros_like(logits).scatter(1, order, F.pad(-gaps.cumsum(1), (1, 0)))


def train_scaler(scaler: Scaler, logits: Floats, labels: Labels) -> dict[str, Floats]:
    """Take full-batch steps on the NLL, then align the result with the scaler received."""
    values = {name: torch.tensor(value, requires_grad=True) for name, value in scaler.items()}
    inputs, targets = torch.tensor(logits), torch.tensor(labels)
    for _ in range(_LOCAL_STEPS):
        loss = F.cross_entropy(scale_in_order(values, inputs), targets)
        slopes = torch.autograd.grad(loss, list(values.values()))
        length = torch.cat([slope.reshape(-1) for slope in slopes]).norm().clamp_min(1)
        for value, slope in zip(values.values(), slopes, strict=True):
            value.data -= _LEARNING_RATE * slope / length
    return align({name: value.detach().numpy() for name, value in values.items()}, scaler)


def _restore_rare_units(scaler: dict[str, Floats], start: Scaler, predictions: Predictions) -> None:
    """Undo the training of hidden units that fire for too few people, before or after it.

    The change in a unit's weights, over that in its bias, is a mean of the inputs that it fired on.
    """
    people, rare = identify_people(predictions), np.zeros((2, _HIDDEN), bool)
    for values in (start, scaler):
        hidden = predictions.logits
        for layer in (1, 2):
            hidden = np.maximum(hidden @ values[f"weight{layer}"].T + values[f"bias{layer}"], 0)
            rows, units = np.nonzero(hidden)
            rare[layer - 1] |= count_people(people[rows], units, _HIDDEN) < predictions.floor
    for layer, units in enumerate(rare, 1):
        for name in (f"weight{layer}", f"bias{layer}"):
            scaler[name][units] = start[name][units]
        scaler[f"weight{layer + 1}"][:, units] = start[f"weight{layer + 1}"][:, units]


def align(scaler: Scaler, reference: Scaler) -> dict[str, Floats]:
    """Reorder hidden units to match the reference's (Ainsworth et al. 2023)."""
    from scipy.optimize import linear_sum_assignment

    def units(values: Scaler, layer: int) -> Floats:
        incoming, bias = values[f"weight{layer}"], values[f"bias{layer}"]
        return np.column_stack([incoming, bias, values[f"weight{layer + 1}"].T])

    aligned = dict(scaler)
    improved = True
    while improved:
        improved = False
        for layer in (1, 2):
            scores = units(reference, layer) @ units(aligned, layer).T
            rows, order = linear_sum_assignment(scores, maximize=True)
            if scores[rows, order].sum() > scores.trace() + 1e-9:
                improved = True
                for name in (f"weight{layer}", f"bias{layer}"):
                    aligned[name] = aligned[name][order]
                aligned[f"weight{layer + 1}"] = aligned[f"weight{layer + 1}"][:, order]
    return aligned
