"""Rows for PyTorch: a tensor, or a stand-in that reads each selection of rows from the disk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nucfl.data.storage.rows import LazyRows, Rows, chunks


@dataclass(frozen=True)
class LazyTensor:
    """It has the methods of a tensor that training and inference use on raw rows."""

    rows: LazyRows
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.rows.shape)

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        assert dim == 0
        return _read(self.rows[index.cpu().numpy()]).to(self.device)

    def split(self, size: int) -> Iterator[Tensor]:
        return (_read(chunk).to(self.device) for chunk in chunks(self.rows, size))


def as_tensor(rows: Rows) -> Tensor | LazyTensor:
    return LazyTensor(rows, torch.device("cpu")) if isinstance(rows, LazyRows) else _read(rows)


def _read(rows: Rows) -> Tensor:
    # Ray hands out read-only arrays, which PyTorch cannot share.
    return torch.from_numpy(np.require(np.asarray(rows), requirements=["C", "W"]))
