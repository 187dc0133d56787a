"""With noise off, no row moves any release by more than its stated sensitivity."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.losses import PER_ROW_LOSSES
from nucfl.calibration.objective import Objective
from nucfl.calibration.penalties import PENALTIES
from nucfl.client.model import known_queries
from nucfl.models.network import Network
from nucfl.privacy.gradient import clipping


@dataclass
class Rows:
    logits: np.ndarray
    labels: np.ndarray
    encoded: np.ndarray

    def inputs(self):
        return iter([self.encoded])

    def without(self, row):
        return Rows(*(np.delete(part, row, 0) for part in vars(self).values()))


def hostile_rows(shape, classes=3):
    rng = np.random.default_rng(0)
    scales = 10.0 ** rng.integers(-2, 9, (60, 1))
    encoded = rng.choice([-1e9, -1, -0.3, 0, 0.6, 1, np.inf, np.nan], (60, *shape))
    encoded[0], encoded[0, 3:] = -1, 0
    logits = rng.normal(size=(60, classes)) * scales
    return Rows(logits, rng.integers(classes, size=60), encoded)


def temperature(value):
    return Calibrator.of("temperature", {"temperature": np.array([value])})


# A dishonest server may choose any of these parameters.
CASES = [
    ("temperature-gaps", {}, (6,)),
    ("noised-gap", {}, (6,)),
    ("noised-bins", {"bins": 20, "calibrator": temperature(0.5)}, (6,)),
    ("noised-bins", {"bins": 1, "calibrator": temperature(0.0)}, (6,)),
    ("scaling", {"inputs": [0, 1, 2], "flags": [3, 4, 5]}, (6,)),
    ("scaling", {"inputs": [0, 0, 1], "flags": [3, 3, 3]}, (6,)),
    ("scaling", {"inputs": [0, 1, 2], "flags": []}, (3, 2, 2)),
]


def test_every_noised_query_is_tried():
    noised = {name for name, query in known_queries().items() if query.is_noised}
    assert noised == {name for name, _, _ in CASES}


@pytest.mark.parametrize(("name", "parameters", "shape"), CASES)
def test_a_statistic(name, parameters, shape):
    query, rows = known_queries()[name](**parameters), hostile_rows(shape)

    def cells(some):
        answer = query.compute(some)
        assert answer.keys() == {*query.cell_shapes(), "rows", "variance"}
        return np.concatenate([answer[name].ravel() for name in query.cell_shapes()])

    moves = [np.linalg.norm(cells(rows) - cells(rows.without(row))) for row in range(60)]
    assert 0.9 * query.sensitivity() < np.max(moves) <= query.sensitivity() + 1e-9


OBJECTIVES = [Objective(loss) for loss in PER_ROW_LOSSES]
OBJECTIVES += [Objective(None, penalty) for penalty in PENALTIES.values() if penalty.per_row]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_step_of_training(objective):
    generator, clip = torch.Generator().manual_seed(0), 0.3
    network = Network("mlp", (5,), 3, torch.device("cpu"))
    inputs = torch.randn(12, 5, generator=generator) * torch.logspace(-1, 3, 12)[:, None]
    labels = torch.randint(3, (12,), generator=generator)
    network.start_training(12)

    def total(kept):
        network.gradient.zero_()
        with clipping(network.module, clip) as clipper:
            clipper.accumulate(inputs[kept], labels[kept], lambda z, y: objective(z, y, 3.0))
        return network.gradient.clone()

    whole = total(torch.arange(12))
    moves = [float((whole - total(torch.arange(12) != row)).norm()) for row in range(12)]
    assert max(moves) == pytest.approx(clip, rel=1e-4)
