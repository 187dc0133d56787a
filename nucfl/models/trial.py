"""Trying a user's model before round 1, in the ways that a run and `predict` will use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nucfl.errors import InputError
from nucfl.models.architectures import Shape
from nucfl.models.building import build_module, model_error
from nucfl.models.network import Network, hash_arrays

_ROWS = 6


@dataclass
class Trial:
    warnings: list[str] = field(default_factory=list)
    can_freeze: bool = True  # false if training changes a tensor that has no gradient


def try_model(
    name: str,
    shape: Shape,
    classes: int,
    loss: Callable[[Tensor, Tensor], Tensor] | None,
    trains_on_one_row: bool,
    has_codes: bool,
) -> Trial:
    """It runs on a copy of its own, so it leaves no trace in the model that is trained."""
    network, trial = Network(name, shape, classes, torch.device("cpu")), Trial()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rows = torch.rand(_ROWS, *shape)  # in [0, 1), which is a valid code for an embedding too
        with _blaming(name, "in evaluation mode"), torch.no_grad():
            logits = network.module.eval()(rows)
            trial.warnings = _check_predictions(name, network.module, rows, logits)
            if not has_codes:
                _try_scaled_rows(name, network.module, rows)
            twin = build_module(name, shape, classes)
            twin.load_state_dict(network.module.state_dict())
            if not trial.warnings and not _are_close(twin(rows), logits):
                raise model_error(
                    f"two copies of {name} with the same state dict give different outputs, so "
                    "the sites would train different models. Register what it draws as a buffer."
                )
        frozen = hash_arrays(network.frozen_arrays())
        with _blaming(name, "in training mode"):
            _train_step(name, network, rows, loss or F.cross_entropy)
        if trains_on_one_row:
            remedy = "a site's last batch has one row; another training.batch_size avoids that"
            with _blaming(name, f"in training mode on one row ({remedy})"):
                _train_step(name, network, rows[:1], loss or F.cross_entropy)
        trial.can_freeze = hash_arrays(network.frozen_arrays()) == frozen
    return trial


def _try_scaled_rows(name: str, module: nn.Module, rows: Tensor) -> None:
    """Scaling makes about half of an input's values negative, and no embedding has such rows."""
    try:
        module(rows - 2)
    except IndexError as error:
        raise model_error(
            f"{name} looks up an input as a code ({error}), but inputs are scaled before they "
            "reach it. List the columns of codes in data.codes."
        ) from error


def _check_predictions(name: str, module: nn.Module, rows: Tensor, logits: Tensor) -> list[str]:
    if not logits.isfinite().all():
        raise model_error(f"{name} gives NaN or infinity before any training.")
    with _blaming(name, "in evaluation mode on one row"):
        alone = module(rows[:1])
    warnings = []
    if not _are_close(module(rows), logits):
        warnings.append(
            f"{name} gives different outputs for the same rows in evaluation mode, so its "
            "predictions and figures are partly random. Is a dropout always on?"
        )
    elif not _are_close(alone, logits[:1]):
        warnings.append(
            f"{name}'s output for a row depends on the other rows in its batch, so `predict` may "
            "not match the figures measured here. Does it normalise over the batch?"
        )
    if squash := _find_squash(module, rows, logits):
        warnings.append(
            f"{name} ends in a {squash}, but nucfl takes its outputs for logits. Training is then "
            "slow, and the confidences are wrong. Remove that last step."
        )
    return warnings


def _find_squash(module: nn.Module, rows: Tensor, logits: Tensor) -> str | None:
    if (logits >= 0).all() and _are_close(logits.sum(1), torch.ones(len(logits))):
        return "softmax"
    outputs = []
    last = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1:]
    for layer in last:
        with layer.register_forward_hook(lambda _, inputs, output: outputs.append(output.clone())):
            logits = module(rows)
    if outputs and outputs[-1].shape == logits.shape and _are_close(outputs[-1].sigmoid(), logits):
        return "sigmoid"
    return None


def _train_step(
    name: str, network: Network, rows: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
) -> None:
    before = [id(parameter) for parameter in network.module.parameters()]
    network.start_training(len(rows))
    logits = network.module(rows)
    if not logits.requires_grad:
        raise model_error(f"no gradient reaches {name}'s parameters. Does it detach its output?")
    try:
        value = loss(logits, torch.arange(len(rows)) % logits.shape[1])
    except Exception as error:  # a user's loss may raise anything
        raise InputError(f"calibration.loss fails: {type(error).__name__}: {error}") from error
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise InputError(
            "calibration.loss must return the batch's mean, as a tensor with a gradient."
        )
    value.backward()
    if [id(parameter) for parameter in network.module.parameters()] != before:
        raise model_error(f"{name} replaces a parameter while it runs, which then cannot train.")


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)


@contextmanager
def _blaming(name: str, when: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a user's model may raise anything
        raise model_error(f"{name} fails {when}: {type(error).__name__}: {error}") from error
