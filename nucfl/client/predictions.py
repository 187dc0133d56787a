"""What a query reads at a site: the model's outputs on one split of its rows."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import StoredPredictions
from nucfl.client.gate import Job
from nucfl.client.model import LocalModel
from nucfl.client.rows import SiteRows
from nucfl.core import Arrays, Split
from nucfl.data.schema.encoder import LazyTensor
from nucfl.domain.tails import Observed
from nucfl.models.network import infer
from nucfl.models.regression import regression_of
from nucfl.protocol.records import FOLDS, from_record, records_of
from nucfl.tasks.inputs import InputRows


@dataclass
class SplitPredictions:
    """The model's predictions for one split, made when they are first read."""

    rows: SiteRows
    split: Split
    model: LocalModel
    screen: Callable[[Floats], Floats]  # deals with logits that have overflowed
    floor: int = 1

    @cached_property
    def labels(self) -> Labels:
        return self.rows.tensors(self.split)[1].cpu().numpy()

    @cached_property
    def outcomes(self) -> Floats | None:
        return self.rows.outcomes(self.split)

    @cached_property
    def logits(self) -> Floats:
        return self._infer()

    @cached_property
    def regression_logits(self) -> Floats | None:
        if (regression := regression_of(self.model.network.module)) is None:
            return None
        return self.screen(infer(regression, self.model.encoder, self.rows.tensors(self.split)[0]))

    @property
    def groups(self) -> Labels | None:
        return self.rows.splits[self.split].groups

    @property
    def people(self) -> Labels | None:
        return self.rows.splits[self.split].people

    @property
    def side_columns(self) -> Mapping[str, Any]:
        return self.rows.splits[self.split].side_columns

    def features(self) -> Floats:
        batches = []
        head = self.model.network.last_linear()
        with head.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].cpu())):
            self._infer()
        return torch.cat(batches).numpy().astype(np.float64)

    def inputs(self) -> Iterator[Floats]:
        for raw in self.rows.tensors(self.split)[0].split(256):
            yield self.model.encoder(raw.to(self.rows.device)).cpu().numpy().astype(np.float64)

    def observe(self) -> Observed:
        rows, blanked = self.rows.splits[self.split], self.rows.blanked
        if self.split == "train" and blanked is not None:
            rows = rows.take(np.flatnonzero(~blanked.cpu().numpy()))
        return Observed.of(rows, self.rows.plan.agreed)

    def table(self) -> InputRows | None:
        rows = self.rows
        if not rows.plan.agreed.columns:
            return None
        blanked = rows.blanked if self.split == "train" else None
        return InputRows(
            rows.plan.agreed,
            np.asarray(rows.exact_tensors(self.split)[0]),
            lambda raw: self._run(torch.from_numpy(raw)),
            self.people,
            None if blanked is None else blanked.cpu().numpy(),
        )

    def _infer(self) -> Floats:
        return self._run(self.rows.tensors(self.split)[0])

    def _run(self, raw: Tensor | LazyTensor) -> Floats:
        return self.screen(infer(self.model.network.module, self.model.encoder, raw))


@dataclass
class OutOfFoldPredictions(SplitPredictions):
    """Each training row's prediction by the fit that left out its fold.

    A site that joined too late for any fit has no fold of its own, and the final model serves.
    """

    fits: Arrays = field(default_factory=dict)  # by fold

    @cached_property
    def logits(self) -> Floats:
        logits, raw = self._infer(), self.rows.tensors(self.split)[0]
        regression = deepcopy(regression_of(self.model.network.module))
        assert regression is not None and isinstance(raw, Tensor)
        for fold, weights in self.fits.items():
            if len(own := np.flatnonzero(self.rows.folds == fold)):
                regression.set_weights(weights)
                logits[own] = self.screen(infer(regression, self.model.encoder, raw[own]))
        return logits

    @cached_property
    def regression_logits(self) -> Floats | None:
        return self.logits


def predict_split(job: Job, split: Split) -> SplitPredictions:
    parts = job.rows(), split, job.model(), job.screen
    if split != "test" or job.rows().folds is None:
        return SplitPredictions(*parts)
    sent = records_of(job.message.content, ArrayRecord).get(FOLDS, ArrayRecord())
    return OutOfFoldPredictions(*parts, fits=from_record(sent))


def read_outcomes(job: Job, split: Split) -> StoredPredictions:
    """The split's rows with no logits, for a query that may come before there is a model."""
    rows, schema = job.rows().splits[split], job.rows().plan.agreed
    logits, labels = np.zeros((len(rows), 0)), rows.match_labels(schema)
    outcomes = job.rows().outcomes(split)
    return StoredPredictions(logits, labels, rows.people, floor=job.floor, outcomes=outcomes)
