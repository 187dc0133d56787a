"""From `model.name` to a module that takes encoded rows and returns one logit a class."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nucfl.config.given import GIVEN
from nucfl.config.plugins import is_custom, look_up
from nucfl.config.sections import REGRESSION, REGRESSION_AND_NETWORK
from nucfl.errors import Fault, InputError
from nucfl.models.architectures import ARCHITECTURES, Shape
from nucfl.models.given import Risk
from nucfl.models.regression import Regression, RegressionAndNetwork
from nucfl.runtime.devices import seed_device

_BUILDERS = ARCHITECTURES | {REGRESSION: Regression, REGRESSION_AND_NETWORK: RegressionAndNetwork}
_BUILDERS[GIVEN] = Risk


def model_error(problem: str) -> InputError:
    return InputError(f"model.name: {problem}", public=Fault("bad-model", "model.name"))


@contextmanager
def blaming_model(problem: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a user's model may raise anything
        raise model_error(f"{problem}: {type(error).__name__}: {error}") from error


def build_module(
    name: str, shape: Shape, classes: int, seed: int = 0, backbone: nn.Module | None = None
) -> nn.Module:
    """Build the named model and run it once, so that a wrong one is refused before training.

    With a `backbone` that is fine-tuned, the named model is its head.
    """
    if backbone:
        with torch.no_grad():
            width = backbone(torch.zeros(1, *shape)).shape[1]
        head = build_module(name, (width,), classes, seed)
        return nn.Sequential(OrderedDict(backbone=backbone, head=head))
    module = _build(name, shape, classes, seed)
    if seed and is_custom(name):
        # Sites and `predict` build with seed 0. What the model draws at random and keeps outside
        # its state dict must be the same here.
        state, module = module.state_dict(), _build(name, shape, classes, 0)
        module.load_state_dict(state)
    return module


def extract_logits(output: Any) -> Tensor:
    """Take the logits from a tensor, a tuple's first item, or an object's or dict's `logits`."""
    is_dict = isinstance(output, Mapping)
    logits = output.get("logits") if is_dict else getattr(output, "logits", output)
    if isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        kind = logits.dtype if isinstance(logits, Tensor) else type(output).__name__
        raise InputError(f"Logits must be a tensor of floats, or hold one as `logits`, not {kind}.")
    return logits


def _build(name: str, shape: Shape, classes: int, seed: int) -> nn.Module:
    build = look_up("model.name", name, _BUILDERS)
    if name in ("cnn", "alexnet", "resnet34") and len(shape) != 3:
        raise model_error(f"{name} takes images, which these rows are not. Use mlp.")
    if name == REGRESSION and len(shape) != 1:
        raise model_error(f"{name} takes a table or rows of numbers, and not images. Use linear.")
    expected = f"{name}({shape}, {classes}) should return a torch.nn.Module for rows of that shape"
    with torch.random.fork_rng(devices=[]), torch.no_grad(), blaming_model(f"{expected}, but"):
        seed_device(torch.device("cpu"), seed)
        module = build(shape, classes)
        _check_weights(name, module)
        if is_custom(name):
            # Hooks, unlike a wrapper, leave the names in the state dict as they are. A scripted
            # module runs them too, though it hides the methods that add them.
            nn.Module.register_forward_pre_hook(module, _copy_input)
            nn.Module.register_forward_hook(module, partial(_tidy_output, name, classes))
        if module.eval() is not module:
            raise model_error(f"{name}'s own train() must end with `return self`.")
        module(torch.zeros(2, *shape))
    assert isinstance(module, nn.Module)
    return module


def _check_weights(name: str, module: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in module.parameters()}
    if dtypes - {torch.float32} or any(b.dtype == torch.bfloat16 for b in module.buffers()):
        raise model_error(
            f"{name} must hold float32 weights, not bfloat16 or another type. "
            "Call .float() on it; training.mixed_precision gives bfloat16 arithmetic."
        )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise model_error(f"{name} has no trainable parameters.")
    for key, value in module.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_complex():
            raise model_error(
                f"{name}'s state dict holds {key}, which is not a dense tensor of real numbers and "
                "cannot be averaged. Leave it out; for a constant buffer, pass persistent=False."
            )


def _copy_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A model may edit its input in place, and a batch can be used twice."""
    return tuple(tensor.clone() for tensor in inputs)


def _tidy_output(
    name: str, classes: int, module: nn.Module, inputs: tuple[Tensor, ...], output: Any
) -> Tensor:
    try:
        logits = extract_logits(output)
    except InputError as error:
        raise model_error(f"{name}: {error}") from error
    if logits.ndim == 1 and logits.shape[0] == classes and inputs[0].shape[0] == 1:
        logits = logits[None]  # `.squeeze()` also removed the axis of a single row
    if logits.ndim != 2 or logits.shape[1] != classes or logits.shape[0] != inputs[0].shape[0]:
        raise model_error(
            f"{name} must return one logit for each of {classes} classes, but gives the shape "
            f"{tuple(logits.shape)} for {len(inputs[0])} rows."
        )
    return logits.float()
