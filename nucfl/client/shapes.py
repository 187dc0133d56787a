"""Logits and labels as PyTorch users have them, turned into rows x classes and class numbers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nucfl.errors import InputError
from nucfl.models.building import extract_logits

_IGNORED = -100  # cross_entropy's ignore_index


def to_rows(output: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """It takes the shapes that cross_entropy and binary_cross_entropy_with_logits take."""
    logits = extract_logits(output)
    given = f"logits of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)}"
    if logits.numel() == labels.numel() and (logits.ndim < 2 or logits.shape[1] == 1):
        logits = F.pad(logits.reshape(-1, 1), (1, 0))  # one logit z for two classes is (0, z)
    elif logits.ndim == 1 and labels.numel() == 1:
        logits = logits[None]
    elif logits.ndim >= 2 and logits.select(1, 0).squeeze().shape == labels.squeeze().shape:
        logits = logits.movedim(1, -1).flatten(0, -2)
    else:
        one_hot = (
            " For one-hot labels, pass labels.argmax(1)." if logits.shape == labels.shape else ""
        )
        raise InputError(f"There must be one label for each row, but there are {given}.{one_hot}")
    labels = labels.reshape(-1).to(logits.device)
    classes = labels.long()
    if not ((classes == labels) & (classes >= 0) & (classes < logits.shape[1])).all():
        if not (ignored := labels == _IGNORED).any():
            raise InputError(f"Labels must be whole numbers from 0 to {logits.shape[1] - 1}.")
        return to_rows(logits[~ignored], labels[~ignored])
    return logits, classes


def are_probabilities(logits: Tensor) -> bool:
    sums = logits.sum(1)
    return bool((logits >= 0).all()) and torch.allclose(sums, torch.ones_like(sums), atol=1e-3)
