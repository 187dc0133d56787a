"""Running a user's model on made-up rows: to find its faults early, and to recognise it later."""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from nucfl.errors import InputError
from nucfl.models.architectures import Shape
from nucfl.models.building import blaming_model, build_module, model_error
from nucfl.models.graph import find_leaves, find_squash
from nucfl.models.network import Network, hash_arrays
from nucfl.runtime.devices import seed_device
from nucfl.runtime.seeds import derive_rng

_ROWS = 6
# In data.confirm, this name accepts a model whose results the trial doubts.
SUBJECT = "model"
# Logits that never differ by more than this, as after a tanh, cannot give a confidence over 88%.
_BOUNDED_GAP = 2.001
_DRAWS = 4
_PROBE_ROWS = 4
# Both are shares of the largest logit. The first is far above what rounding on another CPU changes.
_TOLERANCE = 1e-3
# Two draws of a random model can fall within that by chance, and every later load would then refuse
# the model. So its logits are stored only if they repeat far more closely.
_REPEAT_TOLERANCE = 1e-6

log = logging.getLogger("nucfl")


@dataclass
class Trial:
    # Why its results would be wrong, although it runs.
    problems: list[str] = field(default_factory=list)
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
    loss = loss or F.cross_entropy
    network, trial = Network(name, shape, classes, torch.device("cpu")), Trial()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rows = torch.rand(_ROWS, *shape)  # in [0, 1), which is a valid code for an embedding too
        with blaming_model(f"{name} fails in evaluation mode"), torch.no_grad():
            twin = build_module(name, shape, classes)
            problems = _check_predictions(name, network.module.eval(), twin, rows)
            if not has_codes:
                problems += _try_scaled_rows(name, network.module, rows)
        frozen = hash_arrays(network.frozen_arrays())
        with blaming_model(f"{name} fails in training mode"):
            _train_step(name, network, rows, loss)
            problems += _check_registered(name, network.module, rows)
            problems += _check_range(name, twin, rows)
        trial.problems = problems
        if trains_on_one_row:
            remedy = "a site's last batch has one row; another training.batch_size avoids that"
            with blaming_model(f"{name} fails in training mode on one row ({remedy})"):
                _train_step(name, network, rows[:1], loss)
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


def _check_predictions(name: str, module: nn.Module, twin: nn.Module, rows: Tensor) -> list[str]:
    """A row must get the same logits each time, in any batch and from any copy of the model."""
    if not module(rows).isfinite().all():
        raise model_error(f"{name} gives NaN or infinity before any training.")
    for parameter in module.parameters():
        if parameter.requires_grad and not parameter.any():  # it would hide what lies before it
            parameter.normal_(std=0.1)
    logits = module(rows)
    with blaming_model(f"{name} fails in evaluation mode on one row"):
        # Try both ends, since a recurrent layer that runs along the batch leaves one unchanged.
        alone = torch.cat([module(rows[:1]), module(rows[-1:])])
    if not _are_close(module(rows), logits):
        return [
            f"{name} gives different outputs for the same rows in evaluation mode, so its "
            "predictions and metrics would be partly random. Is a dropout always on?"
        ]
    if not _are_close(alone, logits[[0, -1]]):
        return [
            f"{name}'s output for a row depends on the other rows in its batch, so `predict` would "
            "not match the metrics measured here. Does it normalise over the batch, or lack "
            "batch_first=True?"
        ]
    twin.load_state_dict(module.state_dict())
    if not _are_close(twin(rows), logits):
        raise model_error(
            f"two copies of {name} with the same state dict give different outputs, so "
            "the sites would train different models. Register what it draws as a buffer."
        )
    return []


def _check_registered(name: str, module: nn.Module, rows: Tensor) -> list[str]:
    first, second = find_leaves(module(rows)), find_leaves(module(rows))
    # A plain tensor that is made anew in each pass, such as a first hidden state, is no weight.
    used = {key for key, leaf in first.items() if key in second or isinstance(leaf, nn.Parameter)}
    if used <= set(map(id, module.parameters())):
        return []
    return [
        f"{name} uses parameters that it has not registered, so they would be neither trained nor "
        "saved. Are its layers in a plain list or dict? Use nn.ModuleList, nn.ModuleDict or "
        "nn.Parameter."
    ]


def _check_range(name: str, module: nn.Module, rows: Tensor) -> list[str]:
    """With large enough weights, logits lie far apart. Probabilities never do."""
    for training in (False, True):
        squash = find_squash(module.train(training)(rows))
        if squash or _is_bounded(module, rows):
            return [
                f"{name} ends in a {squash or 'softmax, a sigmoid or the like'}, but nucfl takes "
                "its outputs for logits. It would train badly, and its confidences would be wrong. "
                "Remove that last step."
            ]
    return []


@torch.no_grad()
def _is_bounded(module: nn.Module, rows: Tensor) -> bool:
    """Whether wild weights give only values from -1 to 1, or a log-softmax of such values."""
    wild, draws = {key: p.clone() for key, p in module.named_parameters()}, []
    for _ in range(_DRAWS):
        for parameter in wild.values():
            parameter.uniform_(-100, 100)
        try:
            draws.append(torch.func.functional_call(module, wild, (rows,)))
        except (ValueError, RuntimeError):  # such as a matrix that must be positive definite
            return False
    logits = torch.cat(draws)
    is_small = logits.abs().max() <= 1.001 or _are_close(logits.logsumexp(1), torch.zeros(1))
    return bool(is_small and 0 < (logits.amax(1) - logits.amin(1)).max() <= _BOUNDED_GAP)


def _train_step(
    name: str, network: Network, rows: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
) -> None:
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
    value.backward()
    if [id(parameter) for parameter in network.module.parameters()] != before:
        raise model_error(f"{name} replaces a parameter while it runs, which then cannot train.")
    state = network.module.state_dict()
    if resized := [key for key, shape in shapes.items() if state[key].shape != shape]:
        raise model_error(
            f"{name} changes the shape of its buffer {resized[0]} while it runs, so it cannot be "
            "averaged. If it is a cache, register it with persistent=False."
        )


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)


class Probe(BaseModel):
    """A fingerprint of what a model computes, by which a function that is given again is known.

    That the stored weights load proves little: they load as well after a ReLU has become a tanh.
    """

    shape: tuple[int, ...]
    classes: int
    layout: str  # a hash of the tensors' names and shapes
    logits: list[float] | None  # on made-up weights and rows, if the model repeats them

    def check(self, name: str) -> None:
        now = _run_probe(name, self.shape, self.classes)
        if not self.matches(now):
            how = "it computes other logits" if now.layout == self.layout else "its tensors differ"
            raise model_error(
                f"{name} does not build the model that this run trained: {how}. "
                "Restore the code that the run was trained with."
            )

    def matches(self, other: "Probe", tolerance: float = _TOLERANCE) -> bool:
        if self.layout != other.layout or self.logits is None:
            return self.layout == other.layout
        if other.logits is None:
            return False
        difference = np.abs(np.subtract(self.logits, other.logits)).max()
        return bool(difference <= tolerance * np.abs(self.logits).max())


def probe_model(name: str, shape: Shape, classes: int) -> Probe:
    probe = _run_probe(name, shape, classes)
    again = _run_probe(name, shape, classes)
    if probe.logits is not None and probe.matches(again, _REPEAT_TOLERANCE):
        return probe
    log.warning(
        f"{name} gives no repeatable logits on made-up weights. A load or a resume can only check "
        "the shapes of its tensors, so keep its code as it is."
    )
    return probe.model_copy(update={"logits": None})


def _run_probe(name: str, shape: Shape, classes: int) -> Probe:
    module = build_module(name, shape, classes)
    tensors, parameters = module.state_dict(), dict(module.named_parameters(remove_duplicate=False))
    layout = sorted((key, tuple(tensor.shape)) for key, tensor in tensors.items())
    for key, size in layout:
        if tensors[key].is_floating_point():
            rng = derive_rng(0, "probe", key)
            # A buffer may be a variance, so it is positive.
            low = -1 if key in parameters else 0.5
            scale = math.sqrt(3 / max(1, math.prod(size[1:])))
            tensors[key].copy_(torch.as_tensor(scale * rng.uniform(low, 1, size)))
    # Zeros and ones are valid codes for an embedding too.
    rows = derive_rng(0, "probe").random((_PROBE_ROWS, *shape)).round()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        seed_device(torch.device("cpu"), 0)
        try:
            found = module(torch.as_tensor(rows, dtype=torch.float32))
            logits = found.flatten().tolist() if found.isfinite().all() else None
        except (ValueError, RuntimeError):  # such as a matrix that must be positive definite
            logits = None
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
    return Probe(shape=shape, classes=classes, layout=digest, logits=logits)
