"""A frozen backbone's features, computed once for each row and kept in the cache."""

import logging
import time
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nucfl.data.storage.cache import Cache, Keys, cache_path
from nucfl.data.storage.rows import Indices, LazyRows, Rows, chunks
from nucfl.models.backbones.module import Backbone, load_backbone

_BATCH_SIZE = 16

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class BackboneFiles:
    """Where a backbone's files are. Unlike the module, it is small enough to send to a worker."""

    name: str
    folder: Path
    digest: str
    side: int | None

    def load(self) -> Backbone:
        """One module that the process shares, so do not train it."""
        return _load(self)


@lru_cache(maxsize=1)
def _load(files: BackboneFiles) -> Backbone:
    return load_backbone(files.name, files.folder, files.side)


def extract(backbone: Backbone, rows: NDArray[Any]) -> NDArray[np.float32]:
    """The features of token ids, or of pixels with channels last."""
    device = next(backbone.parameters()).device
    features = [np.zeros((0, backbone.width), np.float32)]
    with torch.no_grad():
        for batch in chunks(rows, _BATCH_SIZE):
            inputs = torch.tensor(batch, device=device)
            inputs = inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs
            features.append(backbone(inputs).cpu().numpy())
    return np.concatenate(features)


def cached_features(
    files: BackboneFiles,
    rows: Rows,
    keys: Keys,
    variant: str,
    device: torch.device,
    order: Indices | None,
) -> LazyRows:
    """`keys` are hashes of what the rows were made from, and `variant` says how, if that varies."""
    backbone = files.load()
    path = cache_path("features", f"{files.digest} {backbone.input_shape}{variant}")
    cache = Cache(path, keys, partial(_compute, files, rows))
    start = time.perf_counter()
    try:
        backbone.to(device)
        count = cache.fill("Computing features", 4 * _BATCH_SIZE, order)
    finally:
        backbone.cpu()
    if count:
        seconds = time.perf_counter() - start
        log.info(f"Computed the features of {count:,} rows in {seconds:.1f} s, and cached them.")
    return cache.rows((backbone.width,), "<f4")


def _compute(files: BackboneFiles, rows: Rows, indices: Indices) -> list[bytes]:
    features = extract(files.load(), np.asarray(rows[indices]))
    return [row.astype("<f4").tobytes() for row in features]
