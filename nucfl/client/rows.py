"""A site's rows, divided by purpose and held as tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from nucfl.calibration.metrics import Floats, Labels
from nucfl.data.dataset import Dataset
from nucfl.data.encoder import Encoder
from nucfl.data.splits import SiteData, pool, split_site
from nucfl.models.network import Network, infer
from nucfl.protocol.messages import Plan, Split

Part = Literal["train", "fit", "reserved", "test"]


def divide(data: Dataset | Mapping[str, Dataset], name: str, split: Split) -> SiteData:
    """Several sites' data is pooled after each is divided, so that it trains on the same rows."""
    if not isinstance(data, Mapping):
        return split_site(data, name, split.seed, split.holdout, split.test)
    sites = [divide(dataset, own_name, split) for own_name, dataset in data.items()]
    return SiteData(
        train=pool([site.train for site in sites]),
        holdout=pool([site.holdout for site in sites]),
        test=pool([site.test for site in sites]),
    )


@dataclass
class Rows:
    data: SiteData
    plan: Plan
    device: torch.device

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.plan.agreed).to(self.device)

    @cached_property
    def train(self) -> tuple[Tensor, Tensor]:
        raw, labels = self.data.train.tensors(self.plan.agreed)
        return raw.to(self.device), labels.to(self.device)

    @cached_property
    def _held_out(self) -> dict[Part, tuple[Tensor, Tensor]]:
        raw, labels = self.data.holdout.tensors(self.plan.agreed)
        fit, reserved = slice(None), slice(0)
        if self.plan.reserve:
            fit, reserved = slice(0, None, 2), slice(1, None, 2)
        return {
            "fit": (raw[fit], labels[fit]),
            "reserved": (raw[reserved], labels[reserved]),
            "test": self.data.test.tensors(self.plan.agreed),
        }

    def outputs(self, network: Network, part: Part) -> tuple[Floats, Labels]:
        """The network's logits for one part, and the labels."""
        raw, labels = self.train if part == "train" else self._held_out[part]
        if not len(labels):
            return np.zeros((0, len(self.plan.agreed.classes))), np.zeros(0, np.int64)
        return infer(network.module, self.encoder, raw), labels.cpu().numpy()
