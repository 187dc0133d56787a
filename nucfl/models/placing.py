"""Putting a model on its device. A user's own may hold tensors that cannot follow it there."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nucfl.config.plugins import is_custom
from nucfl.models.architectures import Shape
from nucfl.models.building import model_error
from nucfl.models.network import Network
from nucfl.runtime.devices import choose_device

log = logging.getLogger("nucfl")


def place_network(
    make: Callable[[torch.device], Network], name: str, shape: Shape, asked: str
) -> Network:
    """Under `auto`, a model that fails on the best device gets the CPU."""
    device = choose_device(asked)
    if device.type == "cpu" or not is_custom(name):
        return make(device)
    try:
        network = make(device)
        with torch.no_grad():
            network.module.eval()(torch.zeros(2, *shape, device=device))
        return network
    except (RuntimeError, TypeError) as error:
        on_cpu, first_line = make(torch.device("cpu")), str(error).strip().partition("\n")[0]
        problem = f"{name} fails on {device} ({first_line}).{_name_tensors(on_cpu.module, device)}"
        if asked != "auto":
            raise model_error(problem) from error
    log.warning("Using the CPU, because %s", problem)
    return on_cpu


def _name_tensors(module: nn.Module, device: torch.device) -> str:
    advice = [
        f" Its tensor {f'{path}.{key}'.lstrip('.')} stays on the CPU: register it as a buffer."
        for path, layer in module.named_modules()
        for key, value in vars(layer).items()
        if isinstance(value, Tensor)
    ]
    advice += [
        f" Its buffer {key} is float64, which MPS lacks: call .float() on it."
        for key, value in module.named_buffers()
        if value.dtype == torch.float64 and device.type == "mps"
    ]
    return "".join(advice[:3])
