"""Every choice that depends on the kind of device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import joblib
import torch

from nucfl.errors import InputError

# Small models leave a GPU mostly idle, while each process costs it a context of its own.
WORKERS_PER_GPU = 4


def choose_device(name: str) -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. A named device must exist."""
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    if (
        kind == "cuda"
        and (index or "0").isdecimal()
        and int(index or 0) < torch.cuda.device_count()
    ):
        return torch.device(name)
    raise InputError(f"There is no device {name!r} on this machine. Use auto or cpu.")


def seed_device(device: torch.device, seed: int) -> None:
    """Seed what dropout and initialisation draw from."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def has_mixed_precision(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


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


def usable_cpus() -> int:
    """Respects both the process's affinity and a container's CPU limit."""
    return int(joblib.cpu_count())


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


def local_gpus() -> int:
    return torch.cuda.device_count()
