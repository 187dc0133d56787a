"""A site's rows, divided by purpose and held as tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nucfl.calibration.metrics import Floats, Labels
from nucfl.client.protection import Protection
from nucfl.config.sections import Config
from nucfl.core.request import Split
from nucfl.data.dataset import Dataset
from nucfl.data.schema.encoder import Encoder
from nucfl.data.splits import SiteData, pool, split_holdout, split_site
from nucfl.data.storage.tensors import LazyTensor
from nucfl.errors import Fault, InputError
from nucfl.models.network import Network, infer
from nucfl.protocol.messages import Plan

FEWEST_TRAINING_ROWS = 10


def divide(data: Dataset | Mapping[str, Dataset], name: str, config: Config) -> SiteData:
    """Several sites' data is pooled after each is divided, so that it trains on the same rows."""
    if not isinstance(data, Mapping):
        if config.evaluation.is_external(name):
            return SiteData(train=data.take([]), holdout=data.take([]), test=data)
        return split_site(data, name, config.seed, config.data.holdout, config.data.test)
    sites = [divide(dataset, own_name, config) for own_name, dataset in data.items()]
    return SiteData(
        train=pool([site.train for site in sites]),
        holdout=pool([site.holdout for site in sites]),
        test=pool([site.test for site in sites]),
    )


def check_training_rows(training: int, held: int, min_rows: int = 0) -> None:
    """The scaling sums and the updates of a handful of rows would give those rows away."""
    if training < (needed := max(min_rows, min(FEWEST_TRAINING_ROWS, held // 2))):
        raise InputError(
            f"The plan leaves {training} of this site's {held} rows to train on, and the site "
            f"takes part with no fewer than {needed}. Lower data.holdout or data.test, or raise "
            "data.limit.",
            public=Fault("too-few-rows"),
        )


@dataclass
class SiteRows:
    data: SiteData
    plan: Plan
    device: torch.device
    protection: Protection
    stays_on_device: bool = True  # not where many simulated sites would fill one GPU

    def __post_init__(self) -> None:
        self._tensors: dict[Split, tuple[Tensor | LazyTensor, Tensor]] = {}

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.plan.agreed).to(self.device)

    @cached_property
    def parts(self) -> dict[Split, Dataset]:
        fit, reserved = self.data.holdout, self.data.holdout.take([])
        if self.plan.config.decision.wanted:
            fit, reserved = split_holdout(fit, self.plan.config.seed)
            # A promise takes independent rows, and one patient's are not.
            reserved = reserved.take(reserved.one_per_group(self.plan.config.seed))
        return {
            "train": self.data.train,
            "calibration": fit,
            "conformal": reserved,
            "test": self.data.test,
        }

    def tensors(self, part: Split) -> tuple[Tensor | LazyTensor, Tensor]:
        """Raw rows and labels. Those that train are on the device."""
        if part not in self._tensors:
            self._tensors[part] = self.parts[part].tensors(self.plan.agreed)
        raw, labels = self._tensors[part]
        if part == "train":
            raw, labels = raw.to(self.device), labels.to(self.device)
        if self.stays_on_device:
            self._tensors[part] = raw, labels
        return raw, labels


@dataclass
class PartPredictions:
    """The network's predictions for one part, made when they are first read."""

    rows: SiteRows
    part: Split
    network: Network

    @cached_property
    def labels(self) -> Labels:
        return self.rows.tensors(self.part)[1].cpu().numpy()

    @cached_property
    def logits(self) -> Floats:
        return self._infer()

    @property
    def groups(self) -> Labels | None:
        return self.rows.parts[self.part].groups

    @property
    def side_columns(self) -> Mapping[str, Any]:
        return self.rows.parts[self.part].side_columns

    def features(self) -> Floats:
        batches = []
        head = self.network.last_linear()
        with head.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].cpu())):
            self._infer()
        return torch.cat(batches).numpy().astype(np.float64)

    def inputs(self) -> Iterator[Floats]:
        for raw in self.rows.tensors(self.part)[0].split(256):
            yield self.rows.encoder(raw.to(self.rows.device)).cpu().numpy().astype(np.float64)

    def _infer(self) -> Floats:
        logits = infer(self.network.module, self.rows.encoder, self.rows.tensors(self.part)[0])
        return self.rows.protection.screen(logits)
