"""CCVR (Luo et al. 2021): after FedAvg, retrain the last layer on features drawn by class."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from nucfl.strategies.algorithm import Algorithm, State, Vector

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import nn


def feature_moments(features: Vector, labels: Vector, classes: Vector) -> State:
    """A site's half: for each class the count, the sum and the sum of outer products."""
    import numpy as np

    groups = [features[labels == k] for k in classes]
    return {
        "count": np.array([len(group) for group in groups], dtype=np.float64),
        "sum": np.stack([group.sum(0) for group in groups]),
        "products": np.stack([group.T @ group for group in groups]),
    }


def gaussian(count: float, total: Vector, products: Vector) -> tuple[Vector, Vector]:
    mean = total / count
    return mean, (products - count * mean[:, None] * mean) / max(count - 1, 1)


class CCVR(Algorithm):
    samples: int = Field(200, ge=1)
    head_epochs: int = Field(10, ge=1)
    head_lr: float = Field(0.001, gt=0)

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
