"""CCVR (Luo et al. 2021): after FedAvg, retrain the last layer on features drawn by class."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Federation, Shapes, are_counts
from nucfl.errors import RunError
from nucfl.strategies.algorithm import Algorithm, Vector

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import nn

    from nucfl.models.network import Network

_BYTES_PER_ANSWER = 64 << 20


class FeatureMoments(Query):
    """For each class asked about: the count, the sum and the sum of outer products.

    A class of too few people leaves as zeros.
    """

    name = "moments"
    wording = "feature moments by class"
    split = "train"
    share = "samples"
    floored = "cells"
    blurred = None  # it reads no logits

    labels: list[int]
    width: int

    def compute(self, predictions: Predictions) -> Arrays:
        import numpy as np

        from nucfl.calibration.blocks import identify_people

        features, people = predictions.features(), identify_people(predictions)
        classes = (predictions.labels == label for label in self.labels)
        groups = [
            features[rows & (len(np.unique(people[rows])) >= predictions.floor)] for rows in classes
        ]
        return {
            "count": np.array([len(group) for group in groups], dtype=np.float64),
            "sum": np.stack([group.sum(0) for group in groups]),
            "products": np.stack([group.T @ group for group in groups]),
        }

    def shapes(self, classes: int) -> Shapes:
        count, width = len(self.labels), self.width
        return {"count": (count,), "sum": (count, width), "products": (count, width, width)}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["count"])


def fit_gaussian(count: float, total: Vector, products: Vector) -> tuple[Vector, Vector]:
    mean = total / count
    return mean, (products - count * mean[:, None] * mean) / max(count - 1, 1)


class CCVR(Algorithm):
    samples: int = Field(200, ge=1)
    head_epochs: int = Field(10, ge=1)
    head_lr: float = Field(0.001, gt=0)

    queries = (FeatureMoments,)

    def check_model(self, network: Network) -> None:
        network.last_linear()

    def after_training(self, federation: Federation, network: Network, seed: int) -> None:
        from nucfl.runtime.seeds import derive_rng

        head, classes = network.last_linear(), range(federation.classes)
        rng, drawn = derive_rng(seed, "ccvr"), {}
        at_once = max(1, _BYTES_PER_ANSWER // (8 * head.in_features**2))
        for first in classes[::at_once]:
            labels = list(classes[first : first + at_once])
            sums = federation.sum(FeatureMoments(labels=labels, width=head.in_features)).sums
            moments = zip(sums["count"], sums["sum"], sums["products"], strict=True)
            for label, (count, total, products) in zip(labels, moments, strict=True):
                if count:
                    drawn[label] = self.draw(*fit_gaussian(count, total, products), rng)
        if len(drawn) < len(classes):
            federation.note(
                f"CCVR saw only {len(drawn)} of the {len(classes)} classes at the consenting "
                "sites. It would unlearn the others, so the last layer stays as it was trained."
            )
            return
        self.retrain(head, drawn, rng)
        if network.overflows():
            raise RunError(
                "CCVR's last layer overflowed. Start anew with a lower strategy.head_lr."
            )

    def draw(self, mean: Vector, covariance: Vector, rng: Generator) -> Vector:
        import numpy as np

        variances, axes = np.linalg.eigh(covariance)
        noise = rng.standard_normal((self.samples, len(mean))) * np.sqrt(variances.clip(0))
        return np.asarray(mean + noise @ axes.T, dtype=np.float32)

    def retrain(self, head: nn.Linear, drawn: dict[int, Vector], rng: Generator) -> None:
        import numpy as np
        import torch

        device = head.weight.device
        features = torch.from_numpy(np.concatenate(list(drawn.values()))).to(device)
        labels = torch.tensor(list(drawn), device=device).repeat_interleave(self.samples)
        optimiser = torch.optim.SGD(head.parameters(), lr=self.head_lr, momentum=0.9)
        for _ in range(self.head_epochs):
            for rows in torch.from_numpy(rng.permutation(len(labels))).to(device).split(64):
                optimiser.zero_grad(set_to_none=False)
                torch.nn.functional.cross_entropy(head(features[rows]), labels[rows]).backward()
                optimiser.step()
