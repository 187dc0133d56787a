"""New texts and images, through a finished model's backbone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset, NewDataset
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import Rows, chunks, load_if_small, spool
from nucfl.models.backbones.module import (
    Backbone,
    extract,
    input_rows,
)
from nucfl.models.backbones.texts import TextInput, find_cut
from nucfl.runtime.progress import progress_bar
from nucfl.use.predict.guard import by_input, is_flat


@dataclass(frozen=True)
class FinishedBackbone:
    """Prepares new rows a few at a time, however many there are, and caches nothing."""

    backbone: Backbone
    schema: Schema

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        assert isinstance(dataset, NewDataset)
        backbone = self.backbone
        rows: Rows = input_rows(dataset, options, backbone.recipe)
        # Tokens and features no longer show which rows are blank, so that is found here.
        blank, cut = np.zeros((2, len(rows)), bool)
        if isinstance(takes := backbone.recipe.input, TextInput):
            blank[:] = [not text.strip() for text in np.asarray(dataset.x)]
            cut = find_cut(np.asarray(dataset.x), takes)
        if backbone.frozen:
            rows = spool(self._features(rows, blank), (len(rows), backbone.width), np.float32)
        earlier = np.array(dataset.reasons or "")
        reasons = np.select(
            [blank, cut], ["blank", "longer than this model reads"], earlier
        ).tolist()
        return replace(dataset, x=load_if_small(rows), kind=self.schema.kind, reasons=reasons)

    def _features(self, rows: Rows, blank: NDArray[np.bool_]) -> Iterator[NDArray[Any]]:
        """Images of one colour are marked in `blank` as they are decoded."""
        done, bounds = 0, feature_bounds(self.schema)
        with progress_bar("Computing features", len(rows)) as advance:
            for chunk in chunks(rows, 64):
                if chunk.ndim > 2:
                    flat = is_flat(by_input(torch.tensor(chunk)))
                    blank[done : done + len(chunk)] = flat.numpy()
                yield extract(self.backbone, chunk).clip(*bounds)
                done += len(chunk)
                advance(len(chunk))


def feature_bounds(schema: Schema) -> NDArray[np.float32]:
    """The low and high that data.bounds kept each of a frozen backbone's features between."""
    largest = np.finfo(np.float32).max
    bounds = [schema.bounds.get(name, (-largest, largest)) for name in schema.input_names]
    return np.array(bounds, np.float32).T
