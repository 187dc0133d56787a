"""With noise off, no row moves any release by more than its stated sensitivity."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from real_sites import PRIVATE

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.losses import PER_ROW_LOSSES
from nucfl.calibration.objective import Objective
from nucfl.calibration.penalties import PENALTIES
from nucfl.models.network import Network
from nucfl.privacy.dp.clipping import clipping
from nucfl.privacy.dp.query import NoisedBins
from nucfl.privacy.dp.site import Noise
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import encode_requests


@dataclass
class Rows:
    logits: np.ndarray
    labels: np.ndarray
    encoded: np.ndarray
    groups: np.ndarray | None = None

    def inputs(self):
        return iter(np.array_split(self.encoded, 7))

    def without(self, row):
        parts = (part for part in vars(self).values() if part is not None)
        return Rows(*(np.delete(part, row, 0) for part in parts))


def hostile_rows(shape, classes=3):
    rng = np.random.default_rng(0)
    scales = 10.0 ** rng.integers(-2, 9, (60, 1))
    encoded = rng.choice([-1e9, -1, -0.3, 0, 0.6, 1, np.inf, np.nan], (60, *shape))
    encoded[0], encoded[0, 3:] = -1, 0
    logits = rng.normal(size=(60, classes)) * scales
    return Rows(logits, rng.integers(classes, size=60), encoded)


def temperature(value):
    return Calibrator.of("temperature", {"temperature": np.array([value])})


NOISED = {query.name: query for query in Noise.requests}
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
    noised = set(NOISED)
    assert noised == {name for name, _, _ in CASES}


@pytest.mark.parametrize(("name", "parameters", "shape"), CASES)
def test_a_statistic(name, parameters, shape):
    query, rows = NOISED[name](**parameters), hostile_rows(shape)

    def cells(some):
        answer = query.compute(some)
        assert answer.keys() == {*query.cell_shapes(), "rows", "variance"}
        return np.concatenate([answer[name].ravel() for name in query.cell_shapes()])

    moves = [np.linalg.norm(cells(rows) - cells(rows.without(row))) for row in range(60)]
    assert 0.9 * query.sensitivity() < np.max(moves) <= query.sensitivity() + 1e-9


@pytest.mark.parametrize(("name", "parameters", "shape"), CASES)
def test_a_statistic_without_a_whole_person(name, parameters, shape):
    query, some = NOISED[name](**parameters), hostile_rows(shape)
    # Each person has five rows that all pull the same way.
    people = np.random.default_rng(0).permutation(np.arange(300) // 5)
    rows = Rows(some.logits[people], some.labels[people], some.encoded[people], people)

    def cells(some):
        answer = query.compute(some)
        return np.concatenate([answer[name].ravel() for name in query.cell_shapes()])

    moves = [np.linalg.norm(cells(rows) - cells(rows.without(people == p))) for p in range(60)]
    assert 0.9 * query.sensitivity() < np.max(moves) <= query.sensitivity() + 1e-9
    assert not cells(rows.without(people >= 0)).any()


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


@pytest.fixture
def ask_about_test_rows(run, real_sites):
    """Ask site a, whose test rows' budget is whole, as a server with edited code would."""
    sites = real_sites()
    sites.start("a", epsilon=2)

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(PRIVATE, engine=sites, on_round=stop)
    [(message, _)] = sites.asked("a", "update")

    def ask(calibrator):
        query = NoisedBins(bins=20, calibrator=calibrator)
        return sites.send_again("a", message, requests=encode_requests([query]))

    return ask


@pytest.mark.parametrize(
    "calibrator",
    [
        {"method": "histogram", "values": {"edges": [[-1] * 3, [0.6] * 3], "heights": [[0.5] * 3]}},
        {"correction": {"scale": 1, "bias": [0, 0, 0, 0]}},
        {"method": "temperature", "values": {"temperature": [[1.0]] * 12}},
        {"method": "matrix", "values": {"weight": [1, 1, 1], "bias": np.eye(12).tolist()}},
    ],
    ids=["fails by row", "other classes", "repeats rows", "mixes rows"],
)
def test_a_calibrator_of_another_shape_is_refused_before_any_row_is_read(
    ask_about_test_rows, monkeypatch, calibrator
):
    with monkeypatch.context() as patch:
        for read in ("tensors", "exact_tensors"):
            patch.setattr(
                f"nucfl.client.rows.SiteRows.{read}", lambda *_: pytest.fail("it read rows")
            )
        reply = ask_about_test_rows(Calibrator.model_validate(calibrator))
    assert reply.error.reason == '{"fault":{"code":"bad-request"}}'
    assert read_answer(ask_about_test_rows(temperature(1.0)), "noised-bins").sums


def test_a_failure_on_the_rows_gives_one_code_and_ends_the_questions(
    ask_about_test_rows, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(NoisedBins, "cells", lambda *_: 1 / 0)
        failed = ask_about_test_rows(temperature(1.0))
    later = ask_about_test_rows(temperature(2.0))
    for reply in (failed, later):
        assert dict(reply.content["nucfl"]) == {"noised-bins.refusal": "budget-spent"}
