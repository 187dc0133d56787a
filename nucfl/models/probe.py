"""A fingerprint of what a model computes, by which a function that is given again is recognised.

That the stored weights load proves little: they load as well after a ReLU has become a tanh.
"""

import hashlib
import logging
import math

import numpy as np
import torch
from pydantic import BaseModel

from nucfl.models.architectures import Shape
from nucfl.models.building import build_module, model_error
from nucfl.runtime.devices import seed_device
from nucfl.runtime.seeds import derive_rng

log = logging.getLogger("nucfl")

_ROWS = 4
# Both are shares of the largest logit. The first is far above what rounding on another CPU changes.
_TOLERANCE = 1e-3
# Two draws of a random model can fall within that by chance, and every later load would then refuse
# the model. So its logits are stored only if they repeat far more closely.
_REPEAT_TOLERANCE = 1e-6


class Probe(BaseModel):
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
    rows = derive_rng(0, "probe").random((_ROWS, *shape)).round()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        seed_device(torch.device("cpu"), 0)
        try:
            found = module(torch.as_tensor(rows, dtype=torch.float32))
            logits = found.flatten().tolist() if found.isfinite().all() else None
        except (ValueError, RuntimeError):  # such as a matrix that must be positive definite
            logits = None
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
    return Probe(shape=shape, classes=classes, layout=digest, logits=logits)
