"""From raw rows to a model's input. One Encoder runs in training, prediction and ONNX."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nucfl.data.findings import data_error
from nucfl.data.schema.features import Moments, channel_axis
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import LazyRows, Rows, chunks


class Encoder(nn.Module):
    """Scaled images, channels first; or scaled numbers, one-hot categories and missing flags."""

    mean: Tensor
    deviation: Tensor
    constant: Tensor
    scaled: Tensor
    flagged: Tensor
    missing_codes: Tensor
    hot_columns: Tensor
    hot_codes: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._is_image = schema.is_image
        # A text backbone takes its token ids as they are, however many a row has.
        self._is_text = bool(schema.backbone and schema.codes) and not schema.is_image
        self._channel_axis = channel_axis(schema.shape)
        scaled = [] if schema.is_image else schema.numeric_features
        flagged = [] if schema.is_image else schema.features_with_missing
        inputs = range(len(schema.moments)) if schema.is_image else scaled
        # Empty moments have a mean of 0 and a deviation of 1, so codes pass as they are.
        codes, names = {*schema.codes, schema.risk_column}, schema.input_names
        moments = [Moments() if names[i] in codes else schema.moments[i] for i in inputs]
        unused = set(schema.unused_features)  # dividing by infinity makes them 0
        deviations = [
            math.inf if i in unused else own.deviation
            for i, own in zip(inputs, moments, strict=True)
        ]
        # A code that is not used keeps its one value, which may mean something to the model.
        constants = [
            round(schema.moments[i].mean) * (i in unused and names[i] in codes) for i in inputs
        ]
        layout = (-1, 1, 1) if schema.is_image else (len(moments),)
        columns = schema.feature_order if schema.columns else []
        hot = [(i, float(code)) for i in columns for code in schema.columns[i].codes]
        tables = {
            "mean": torch.tensor([m.mean for m in moments], dtype=torch.float32).view(layout),
            "deviation": torch.tensor(deviations).float().view(layout),
            "constant": torch.tensor(constants, dtype=torch.float32),
            "scaled": torch.tensor(scaled, dtype=torch.int64),
            "flagged": torch.tensor(flagged, dtype=torch.int64),
            "missing_codes": torch.tensor(
                [0 if n in schema.missing_zeros else math.nan for n in names]
            ),
            "hot_columns": torch.tensor([column for column, _ in hot], dtype=torch.int64),
            "hot_codes": torch.tensor([code for _, code in hot], dtype=torch.float32),
        }
        self._has_constants, self._has_missing_codes = any(constants), bool(schema.missing_zeros)
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        if self._is_image:
            if self._channel_axis is None:
                raw = raw.unsqueeze(1)
            elif self._channel_axis == 2:
                raw = raw.permute(0, 3, 1, 2).contiguous()
            return (raw.float() - self.mean).div_(self.deviation)
        raw = raw.to(self.mean.dtype)
        if self._is_text:
            return raw
        if self._has_missing_codes:  # a reader has done this already, but an ONNX file has none
            raw = torch.where(raw == self.missing_codes, math.nan, raw)
        parts = []
        if len(self.scaled):
            numbers = raw.index_select(1, self.scaled)
            scaled = torch.where(numbers.isnan(), 0.0, (numbers - self.mean) / self.deviation)
            parts.append(scaled + self.constant if self._has_constants else scaled)
        if len(self.hot_columns):
            parts.append((raw.index_select(1, self.hot_columns) == self.hot_codes).to(raw.dtype))
        if len(self.flagged):
            parts.append(raw.index_select(1, self.flagged).isnan().to(raw.dtype))
        return torch.cat(parts, 1)


@dataclass(frozen=True)
class EncodedInput:
    place: int  # of its column in the schema
    kind: Literal["number", "category", "missing"]
    category: str = ""


def list_encoded_inputs(schema: Schema) -> list[EncodedInput]:
    """What each of the encoder's outputs is, for rows that are not images."""
    columns = schema.feature_order if schema.columns else []
    return [
        *(EncodedInput(place, "number") for place in schema.numeric_features),
        *(
            EncodedInput(p, "category", name)
            for p in columns
            for name in schema.columns[p].categories
        ),
        *(EncodedInput(place, "missing") for place in schema.features_with_missing),
    ]


def check_augment(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        problem = "data.augment crops and flips images, which these rows are not. Remove it."
        raise data_error("bad-setting", problem, "data.augment")


def augment(encoded: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of them."""
    check_augment(encoded.shape[1:])
    rows, channels, height, width = encoded.shape
    down, across = max(1, height // 8), max(1, width // 8)
    ys = torch.randint(2 * down + 1, (rows, 1), generator=generator) + torch.arange(height)
    xs = torch.randint(2 * across + 1, (rows, 1), generator=generator) + torch.arange(width)
    xs = torch.where(torch.rand(rows, 1, generator=generator) < 0.5, xs.flip(1), xs)
    places = (ys[:, :, None] * (width + 2 * across) + xs[:, None, :]).flatten(1)
    # A blocking copy: on MPS, a non-blocking one may read `places` after it is freed.
    places = places.to(encoded.device)[:, None].expand(-1, channels, -1)
    padded = F.pad(encoded, (across, across, down, down))
    return padded.flatten(2).gather(2, places).view(encoded.shape)


@dataclass(frozen=True)
class LazyTensor:
    """Rows on the disk, with the methods of a tensor that training and inference use."""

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
