import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nucfl.calibration import ece, losses, sce
from nucfl.calibration.objective import Objective
from nucfl.calibration.penalties import PENALTIES


@pytest.fixture
def batch(outputs):
    logits, labels = outputs(0, rows=32, temperature=1.5)
    return torch.tensor(logits, requires_grad=True), torch.tensor(labels)


def same(ours, theirs, logits):
    """Equal in value and in gradient."""
    torch.testing.assert_close(ours, theirs)
    slopes = (torch.autograd.grad(loss, logits, retain_graph=True) for loss in (ours, theirs))
    torch.testing.assert_close(*slopes)


def focal_by_definition(logits, labels, gamma):
    truth = logits.softmax(1)[torch.arange(len(labels)), labels]
    return (-((1 - truth) ** gamma) * truth.log()).mean()


def test_losses_that_reduce_to_cross_entropy(batch):
    logits, labels = batch
    for loss in (
        losses.cross_entropy(*batch),
        losses.focal(*batch, gamma=0),
        losses.label_smoothing(*batch, alpha=0),
        losses.mmce(*batch, coefficient=0),
        losses.mbls(*batch, margin=100),
    ):
        same(loss, F.cross_entropy(logits, labels), logits)


def test_focal_has_a_gradient_through_both_factors(batch):
    same(losses.focal(*batch, gamma=2), focal_by_definition(*batch, 2), batch[0])


def test_flsd_uses_gamma_5_on_hard_rows_only(batch):
    logits, labels = batch
    easy = logits.softmax(1)[torch.arange(32), labels] >= 0.2
    for rows, gamma in ((easy, 3), (~easy, 5)):
        part = logits[rows], labels[rows]
        same(losses.flsd(*part), focal_by_definition(*part, gamma), logits)


def test_focal_below_gamma_1_is_finite_when_saturated():
    logits = torch.tensor([[100.0, 0.0]], requires_grad=True)
    loss = losses.focal(logits, torch.tensor([0]), gamma=0.5)
    loss.backward()
    assert loss.item() == pytest.approx(0)
    assert logits.grad.isfinite().all()


def test_label_smoothing_equals_torch_with_a_rescaled_epsilon(batch):
    theirs = F.cross_entropy(*batch, label_smoothing=0.1 * 5 / 4)
    same(losses.label_smoothing(*batch, alpha=0.1), theirs, batch[0])


def test_brier_of_a_uniform_guess():
    assert losses.brier(torch.zeros(3, 8), torch.tensor([0, 3, 7])).item() == 1 - 1 / 8


def mmce_term(logits, labels, twice):
    total = losses.mmce(logits, labels, coefficient=1, normalise_twice=twice)
    return (total - F.cross_entropy(logits, labels)).item()


@pytest.mark.parametrize("twice", [True, False])
def test_mmce_of_one_right_and_one_wrong_row(twice):
    logits = torch.tensor([[0.8, 0.2]] * 2).log()
    assert mmce_term(logits, torch.tensor([0, 1]), twice) == pytest.approx(0.6, abs=1e-6)
    assert mmce_term(logits, torch.tensor([0, 0]), twice) == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(("twice", "power"), [(True, 2), (False, 1)])
def test_mmce_follows_its_formula(batch, twice, power):
    probs = batch[0].detach().softmax(1).numpy()
    c, right = probs.max(1), probs.argmax(1) == batch[1].numpy()
    u = np.where(right, (1 - c) / right.sum() ** power, -c / (~right).sum() ** power)
    square = sum(u[i] * u[j] * math.exp(-abs(c[i] - c[j]) / 0.4) for i, j in np.ndindex(32, 32))
    assert mmce_term(*batch, twice) == pytest.approx(math.sqrt(square), rel=1e-5)


def test_mbls_averages_over_rows_and_classes():
    logits, labels = torch.tensor([[16.0, 0, 10], [1, 2, 3]]), torch.tensor([0, 1])
    extra = losses.mbls(logits, labels) - F.cross_entropy(logits, labels)
    assert extra.item() == pytest.approx(0.1 * 6 / 6)


def test_dca_and_mdca_are_one_bin_ece_and_sce(batch):
    logits, labels = batch
    labels = labels.clamp_max(3)  # MDCA counts an absent class too
    log_probs, probs = logits.log_softmax(1), logits.softmax(1)
    assert PENALTIES["dca"](log_probs, labels).item() == pytest.approx(ece(probs, labels, bins=1))
    assert PENALTIES["mdca"](log_probs, labels).item() == pytest.approx(sce(probs, labels, bins=1))


def test_dca_pushes_confidence_up_once_the_batch_is_fitted(batch):
    logits = batch[0]
    penalty = PENALTIES["dca"](logits.log_softmax(1), logits.argmax(1))
    same(penalty, 1 - logits.softmax(1).max(1).values.mean(), logits)


@pytest.mark.parametrize("loss", [*losses.LOSSES.values(), PENALTIES["dca"], PENALTIES["mdca"]])
@pytest.mark.parametrize("rows", [1, 4])
def test_every_loss_is_finite_when_saturated(loss, rows):
    logits = torch.tensor([[200.0, 0, -200]] * rows, requires_grad=True)
    given = logits if loss in losses.LOSSES.values() else logits.log_softmax(1)
    value = loss(given, torch.arange(rows) % 3)
    value.backward()
    assert value.isfinite()
    assert logits.grad.isfinite().all()


def test_objective_adds_the_weighted_penalty_on_unshifted_logits(batch):
    logits, labels = batch
    plain, penalty = F.cross_entropy(*batch), PENALTIES["dca"](logits.log_softmax(1), labels)
    same(Objective(penalty=PENALTIES["dca"])(*batch, 0.0), plain, logits)
    same(Objective(penalty=PENALTIES["dca"])(*batch, 0.4), plain + 0.4 * penalty, logits)
    shift = torch.arange(5.0)
    shifted = F.cross_entropy(logits + shift, labels) + 0.4 * penalty
    same(Objective(penalty=PENALTIES["dca"], shift=shift)(*batch, 0.4), shifted, logits)
