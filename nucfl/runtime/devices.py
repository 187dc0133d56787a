"""Every choice that depends on the kind of device."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nucfl.errors import InputError, RunError

log = logging.getLogger("nucfl")

# Small models leave a GPU mostly idle, while each process costs it a context of its own.
WORKERS_PER_GPU = 4

_opened: set[torch.device] = set()


@cache
def choose_device(name: str) -> torch.device:
    """`auto` takes the first of CUDA, MPS and the CPU that works. A named device must work."""
    present = ["cuda"] if torch.cuda.device_count() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    numbered = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in ("auto", *present, *numbered):
        raise InputError(f"There is no device {name!r} on this machine. Use auto or cpu.")
    for device in map(torch.device, present if name == "auto" else [name]):
        fault = _try_out(device)
        if fault is None:
            break
        if name != "auto":
            raise InputError(f"The device {name} does not work ({fault}). Use auto or cpu.")
        log.warning("Not using %s, which does not work (%s).", device, fault)
    if device not in _opened:
        model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        log.info("Device: %s%s.", device, model)
    _opened.add(device)
    return device


def check_devices() -> None:
    """Raise if a device has stopped working, as after some CUDA errors. Call it after a failure."""
    for device in _opened:
        if fault := _try_out(device):
            raise RunError(f"The device {device} stopped working ({fault}), until a restart.")


def _try_out(device: torch.device) -> str | None:
    """Return why a small operation fails, if it does. PyTorch also lists GPUs that cannot work."""
    # cuBLAS reads this when it starts, and gives the same sums every time only if it is set.
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # cuDNN's convolutions otherwise keep 10 bits, and thresholds would not hold on a CPU.
        torch.backends.cudnn.allow_tf32 = False
    try:
        torch.ones(2, device=device).add(1).cpu()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return str(error).strip().partition("\n")[0]
    return None


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """On CUDA, use kernels that repeat exactly. PyTorch warns of an operation that has none."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        # The fused kernels of attention repeat only in strict mode, which would refuse some models.
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = benchmark


def has_channels_last(device: torch.device) -> bool:
    """On MPS, channels-last convolutions can give wrong gradients or abort."""
    return device.type != "mps"


def convolve_channels_first(module: nn.Module) -> None:
    """Make each convolution compute on a channels-first copy, whatever its weights' layout."""

    def forward(layer: nn.Conv2d, inputs: Tensor) -> object:
        weight = layer.weight.clone(memory_format=torch.contiguous_format)
        return layer._conv_forward(inputs, weight, layer.bias)

    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.forward = partial(forward, layer)  # type: ignore[assignment]


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generators that dropout and initialisation draw from."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@cache
def has_mixed_precision(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def precision(device: torch.device, mixed: bool) -> AbstractContextManager[object]:
    # bfloat16 needs no loss scaling, which the algorithms' gradient corrections would upset.
    if mixed and has_mixed_precision(device):
        return torch.autocast("cuda", torch.bfloat16)
    return nullcontext()


def has_fused_sgd(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Workers:
    """How simulated sites share the hardware."""

    count: int
    threads: int
    gpu_share: float
    names_gpu: bool = False  # every worker opens one named GPU, rather than a share from Ray


def plan_workers(device: str, sites: int, cpus: int, gpus: int) -> Workers:
    count = min(sites, cpus)
    if not gpus or device in ("cpu", "mps"):
        return Workers(count, cpus // count, 0.0)
    if ":" in device:
        count = min(count, WORKERS_PER_GPU)
        return Workers(count, cpus // count, 0.0, names_gpu=True)
    per_gpu = min(WORKERS_PER_GPU, -(-count // gpus))
    count = min(count, gpus * per_gpu)
    # Ray counts in ten-thousandths, and a share rounded up would leave no room for the last worker.
    return Workers(count, cpus // count, 10_000 // per_gpu / 10_000)


def local_gpus(device: str) -> int:
    """Count this machine's GPUs that a run on `device` may use."""
    return torch.cuda.device_count() if choose_device(device).type == "cuda" else 0
