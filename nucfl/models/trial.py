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
# The names of autograd's operations begin with these.
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy")
_SQUASHES = ("Softmax", "Sigmoid", "Tanh")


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
    """Try a separate copy of the model, so that the one that is trained stays untouched."""
    network, trial = Network(name, shape, classes, torch.device("cpu")), Trial()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rows = torch.rand(_ROWS, *shape)  # in [0, 1), which is a valid code for an embedding too
        with _reporting_errors(name, "in evaluation mode"), torch.no_grad():
            logits = network.module.eval()(rows)
            trial.warnings = _check_predictions(name, network.module, rows, logits)
            twin = build_module(name, shape, classes)
            twin.load_state_dict(network.module.state_dict())
            if not trial.warnings and not _are_close(twin(rows), logits):
                raise model_error(
                    f"two copies of {name} with the same state dict give different outputs, so "
                    "the sites would train different models. Register what it draws as a buffer."
                )
            if not has_codes:
                trial.warnings += _try_scaled_rows(name, network.module, rows)
        frozen = hash_arrays(network.frozen_arrays())
        with _reporting_errors(name, "in training mode"):
            found = _train_step(name, network, rows, loss or F.cross_entropy)
        trial.warnings += [warning for warning in found if warning not in trial.warnings]
        if trains_on_one_row:
            remedy = "a site's last batch has one row; another training.batch_size avoids that"
            with _reporting_errors(name, f"in training mode on one row ({remedy})"):
                _train_step(name, network, rows[:1], loss or F.cross_entropy)
        trial.can_freeze = hash_arrays(network.frozen_arrays()) == frozen
    return trial


def _try_scaled_rows(name: str, module: nn.Module, rows: Tensor) -> list[str]:
    """Scaling makes about half of an input's values negative, and no embedding has such rows."""
    try:
        logits = module(rows - 2)
    except IndexError as error:
        raise model_error(
            f"{name} looks up an input as a code ({error}), but inputs are scaled before they "
            "reach it. List the columns of codes in data.codes."
        ) from error
    if logits.isfinite().all():
        return []
    return [
        f"{name} gives NaN or infinity for negative inputs, and scaling makes about half of them "
        "negative. Does it take a logarithm or a root? Do that in the file instead."
    ]


def _check_predictions(name: str, module: nn.Module, rows: Tensor, logits: Tensor) -> list[str]:
    if not logits.isfinite().all():
        raise model_error(f"{name} gives NaN or infinity before any training.")
    with _reporting_errors(name, "in evaluation mode on one row"):
        # Try both ends, since a recurrent layer that runs along the batch leaves one unchanged.
        alone = torch.cat([module(rows[:1]), module(rows[-1:])])
    warnings = []
    if not _are_close(module(rows), logits):
        warnings.append(
            f"{name} gives different outputs for the same rows in evaluation mode, so its "
            "predictions and metrics are partly random. Is a dropout always on?"
        )
    elif not _are_close(alone, logits[[0, -1]]):
        warnings.append(
            f"{name}'s output for a row depends on the other rows in its batch, so `predict` may "
            "not match the metrics measured here. Does it normalise over the batch, or lack "
            "batch_first=True?"
        )
    if (logits >= 0).all() and _are_close(logits.sum(1), torch.ones(len(logits))):
        warnings.append(_explain_squash(name, "softmax"))
    return warnings


def _check_graph(name: str, module: nn.Module, logits: Tensor) -> list[str]:
    """Return warnings about the operations that autograd has recorded."""
    last, warnings = logits.grad_fn, []
    while last and last.name().startswith(_RESHAPES):
        last = last.next_functions[0][0]
    if last and last.name().startswith(_SQUASHES):
        warnings.append(_explain_squash(name, last.name().partition("Backward")[0].lower()))
    steps, waiting = set(), [logits.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in steps:
            steps.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    used = [getattr(step, "variable", None) for step in steps]
    if {id(p) for p in used if isinstance(p, nn.Parameter)} - set(map(id, module.parameters())):
        warnings.append(
            f"{name} uses parameters that it has not registered, so they are neither trained nor "
            "saved. Are its layers in a plain list or dict? Use nn.ModuleList or nn.ModuleDict."
        )
    return warnings


def _explain_squash(name: str, squash: str) -> str:
    return (
        f"{name} ends in a {squash}, but nucfl takes its outputs for logits. Training is then "
        "slow, and the confidences are wrong. Remove that last step."
    )


def _train_step(
    name: str, network: Network, rows: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
) -> list[str]:
    before = [id(parameter) for parameter in network.module.parameters()]
    shapes = {key: tensor.shape for key, tensor in network.module.state_dict().items()}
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
    warnings = _check_graph(name, network.module, logits)
    value.backward()
    if [id(parameter) for parameter in network.module.parameters()] != before:
        raise model_error(f"{name} replaces a parameter while it runs, which then cannot train.")
    state = network.module.state_dict()
    if resized := [key for key, shape in shapes.items() if state[key].shape != shape]:
        raise model_error(
            f"{name} changes the shape of its buffer {resized[0]} while it runs, so it cannot be "
            "averaged. If it is a cache, register it with persistent=False."
        )
    return warnings


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)


@contextmanager
def _reporting_errors(name: str, when: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a user's model may raise anything
        raise model_error(f"{name} fails {when}: {type(error).__name__}: {error}") from error
