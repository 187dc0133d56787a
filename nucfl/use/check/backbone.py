"""Checking a site's rows against a backbone, which is never downloaded for it."""

from dataclasses import replace

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.reading import CheckOnly
from nucfl.models.backbones.folders import is_at_hand


class CheckedBackbone:
    """One that is on this machine prepares the rows, so the cache is full before the run."""

    def __init__(self, config: Config) -> None:
        self._config, self._name = config, str(config.model.backbone)
        self._prepared: Dataset | None = None

    def prepare(self, dataset: Dataset, reading: ReadOptions) -> Dataset:
        if not is_at_hand(self._name):
            CheckOnly().prepare(dataset, reading)
            unknown = np.zeros((len(dataset), 1), np.float32)
            return replace(dataset, x=unknown, kind="array", codes=["0"], backbone="0" * 64)
        from nucfl.models.backbones.chosen import choose_backbone

        backbone = choose_backbone(self._config)
        assert backbone
        self._prepared = backbone.prepare(dataset, reading)
        return self._prepared

    def explain(self) -> list[str]:
        rows = self._prepared
        if rows is None:
            found = f"{self._name} is not on this machine, so it was not tried on these rows."
        else:
            found = f"{self._name} has the hash {rows.backbone}, and takes these rows."
        if self._config.model.finetune:
            return [found, "The schema holds that hash, the rows' shape, and the classes' names."]
        width = f"its {rows.x.shape[1]:,}" if rows else "its"
        return [
            found,
            "The schema holds the backbone's hash, the classes' names, and the count, mean and",
            f"deviation of each of {width} features over the training rows.",
        ]
