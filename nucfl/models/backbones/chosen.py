"""The backbone that a config names: how it prepares a Dataset, and its part in the model."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from nucfl.config.data import EVERY_INPUT, PIXELS, ReadOptions
from nucfl.config.sections import Config
from nucfl.data.cache import open_cache
from nucfl.data.dataset import Dataset
from nucfl.data.images.dicom import Display
from nucfl.data.schema.declared import declare_inputs
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import Indices, LazyRows, load_if_small
from nucfl.models.backbones import module
from nucfl.models.backbones.folders import bad_backbone, find_allowed, find_folder, hash_folder
from nucfl.models.backbones.recipe import ImageInput
from nucfl.models.backbones.texts import TextInput
from nucfl.runtime.devices import choose_device

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class ChosenBackbone:
    """Its files are looked for only when they are needed. `allowed` is as in `find_allowed`."""

    name: str
    digest: str
    finetune: bool
    side: int | None
    device: str
    allowed: Collection[str] | None = None
    as_released: bool = False  # the run began under an earlier release, and keeps its reading

    @cached_property
    def folder(self) -> Path:
        return find_allowed(self.name, self.digest, self.allowed)

    def load(self) -> module.Backbone:
        """One module that the process shares, so do not train it."""
        return _load_shared(self.name, self.folder, self.digest, self.side, self.as_released)

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        """A frozen backbone's features, or else the inputs of one that trains."""
        dataset, recipe = dataset.identify_rows(), self.load().recipe
        rows = module.input_rows(dataset, options, recipe)
        prepared = replace(dataset, kind="array", backbone=self.digest)
        if not self.finetune:
            features = self._cache_features(dataset, rows, Display.of(options))
            return declare_inputs(replace(prepared, x=load_if_small(features)), options, PIXELS)
        if isinstance(recipe.input, ImageInput):
            framing, prepared = recipe.input.framing, replace(prepared, kind="images")
            if dataset.kind == "images":
                cache = dataset.image_files(options).cache(framing.apply, repr(framing))
                rows = cache.rows(framing.shape, np.uint8)
        # The inputs are declared as codes, so that they reach the backbone unscaled.
        codes = [str(place) for place in range(rows.shape[-1])]
        return replace(prepared, x=load_if_small(rows), codes=codes)

    def _cache_features(self, dataset: Dataset, rows: LazyRows, display: Display) -> LazyRows:
        """Compute the features of each of `rows` once, under the hash of what it was made from."""
        backbone, order = self.load(), None
        if isinstance(backbone.recipe.input, TextInput):
            # Texts of like length share a batch, so that little of it is padding.
            order = np.argsort([len(text) for text in np.asarray(dataset.x)], kind="stable")
        recipe = f"{backbone.recipe.model_dump_json(exclude={'name'})} {display}"
        assert dataset.keys is not None
        cache = open_cache("features", recipe, dataset.keys, partial(self._compute, rows))
        start = time.perf_counter()
        try:
            backbone.to(choose_device(self.device))
            count = cache.fill("Computing features", 4 * module.BATCH_SIZE, order)
        finally:
            backbone.cpu()
        if count:
            took = time.perf_counter() - start
            log.info(f"Computed the features of {count:,} rows in {took:.1f} s.")
        return cache.rows((backbone.width,), "<f4")

    def _compute(self, rows: LazyRows, indices: Indices) -> list[bytes]:
        features = module.extract(self.load(), np.asarray(rows[indices]))
        return [row.astype("<f4").tobytes() for row in features]

    def trainable_part(self) -> module.Backbone | None:
        if not self.finetune:
            return None
        backbone = module.load_backbone(self.name, self.folder, self.side, self.as_released)
        backbone.requires_grad_()
        if isinstance(backbone.recipe.input, TextInput):
            # An update to this table would move exactly the rows of the words that a site holds.
            backbone.model.get_input_embeddings().requires_grad_(False)
        return backbone

    def stored(self) -> dict[str, Tensor]:
        return module.store_backbone(self.load(), with_weights=not self.finetune)


def choose_backbone(config: Config, agreed: Schema | None = None) -> ChosenBackbone | None:
    """The backbone of a server or a simulation. A resumed run must have the `agreed` one."""
    if not (name := config.model.backbone):
        return None
    digest = hash_folder(find_folder(name, as_released=EVERY_INPUT in config.data.confirm))
    if agreed and agreed.backbone != digest:
        raise bad_backbone(
            name,
            "has changed since this run began. Restore it, or start anew."
            if config.trains
            else "is not the one that model.source was trained on.",
        )
    backbone = allow_backbone(config, digest, None)
    assert backbone
    backbone.load()  # so that a bad one is named before any site is kept waiting
    return backbone


def allow_backbone(
    config: Config, digest: str | None, allowed: Collection[str] | None, device: str | None = None
) -> ChosenBackbone | None:
    """The backbone of a site, which must hold the files that have the server's `digest`."""
    if not (name := config.model.backbone):
        return None
    finetune, side = config.model.finetune, config.data.image_size
    device = device or config.training.device
    as_released = EVERY_INPUT in config.data.confirm
    return ChosenBackbone(name, digest or "", finetune, side, device, allowed, as_released)


@lru_cache(maxsize=1)
def _load_shared(
    name: str, folder: Path, digest: str, side: int | None, as_released: bool
) -> module.Backbone:
    """`digest` is only part of the cache's key, so that files that have changed are read again."""
    return module.load_backbone(name, folder, side, as_released)
