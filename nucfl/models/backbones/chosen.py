"""The backbone that a config names: how it prepares a Dataset, and its part in the model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.images.files import ImageFiles
from nucfl.data.schema.declared import declare_inputs
from nucfl.data.schema.schema import Schema
from nucfl.data.storage.rows import Rows, load_if_small
from nucfl.models.backbones.features import BackboneFiles, cached_features
from nucfl.models.backbones.folders import bad_backbone, find_allowed, find_folder, hash_folder
from nucfl.models.backbones.inputs import contents_of, input_rows
from nucfl.models.backbones.module import Backbone, load_backbone, store_backbone
from nucfl.models.backbones.recipe import ImageInput, TextInput
from nucfl.runtime.devices import choose_device


@dataclass(frozen=True)
class ChosenBackbone:
    """Its files are looked for only when they are needed. `allowed` is as in `find_allowed`."""

    name: str
    digest: str
    finetune: bool
    side: int | None
    device: str
    allowed: Collection[str] | None = None

    @cached_property
    def located(self) -> BackboneFiles:
        folder = find_allowed(self.name, self.digest, self.allowed)
        return BackboneFiles(self.name, folder, self.digest, self.side)

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        """A frozen backbone's features, or else the inputs of one that trains."""
        dataset, window = dataset.identify_rows(), options.bounds.get(PIXELS)
        recipe, x = self.located.load().recipe, np.asarray(dataset.x)
        contents = contents_of(dataset, options)
        rows: Rows = input_rows(contents, recipe, dataset.origin)
        dataset = replace(dataset, kind="array", backbone=self.digest)
        if not self.finetune:
            # Texts of like length share a batch, so that little of it is padding.
            is_text = isinstance(recipe.input, TextInput)
            order = np.argsort([len(text) for text in x], kind="stable") if is_text else None
            assert dataset.keys is not None
            variant, device = f" {window}" if window else "", choose_device(self.device)
            rows = cached_features(self.located, rows, dataset.keys, variant, device, order)
            return declare_inputs(replace(dataset, x=load_if_small(rows)), options, PIXELS)
        if isinstance(recipe.input, ImageInput):
            framing, dataset = recipe.input.framing, replace(dataset, kind="images")
            if isinstance(contents, ImageFiles):
                rows = contents.cache(framing.apply, repr(framing)).rows(framing.shape, np.uint8)
        # The inputs are declared as codes, so that they reach the backbone unscaled.
        codes = [str(place) for place in range(rows.shape[-1])]
        return replace(dataset, x=load_if_small(rows), codes=codes)

    def trainable_part(self) -> Backbone | None:
        if not self.finetune:
            return None
        backbone = load_backbone(self.name, self.located.folder, self.side).requires_grad_()
        if isinstance(backbone.recipe.input, TextInput):
            # An update to this table would move exactly the rows of the words that a site holds.
            backbone.model.get_input_embeddings().requires_grad_(False)
        return backbone

    def stored(self) -> dict[str, Tensor]:
        return store_backbone(self.located.load(), with_weights=not self.finetune)


def choose_backbone(config: Config, agreed: Schema | None = None) -> ChosenBackbone | None:
    """The backbone of a server or a simulation. A resumed run must have the `agreed` one."""
    if not (name := config.model.backbone):
        return None
    digest = hash_folder(find_folder(name))
    if agreed and agreed.backbone != digest:
        raise bad_backbone(name, "has changed since this run began. Restore it, or start anew.")
    backbone = allow_backbone(config, digest, None)
    assert backbone
    backbone.located.load()  # so that a bad one is named before any site is kept waiting
    return backbone


def allow_backbone(
    config: Config, digest: str | None, allowed: Collection[str] | None, device: str | None = None
) -> ChosenBackbone | None:
    """The backbone of a site, which must hold the files that have the server's `digest`."""
    if not (name := config.model.backbone):
        return None
    finetune, side = config.model.finetune, config.data.image_size
    device = device or config.training.device
    return ChosenBackbone(name, digest or "", finetune, side, device, allowed)
