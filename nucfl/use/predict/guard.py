"""The rules for a row that a model cannot judge. `predict` and the ONNX graph run this one code."""

import math
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor, nn

from nucfl.data.schema.features import FLOAT32_MAX, channel_axis
from nucfl.data.schema.schema import Schema
from nucfl.domain.record import Domain

# In a category's column, any number that is no code is an unseen category. No code is this.
UNSEEN = math.inf
# An array may have this share of stray values, as a picture has, unless one is wildly out.
_STRAY_SHARE = 0.02
_WILD = 1000
_CLIP_DEVIATIONS = 1e6


class InputFault(IntEnum):
    """The ONNX output `faults` holds these numbers, and 0 for an input that is in order."""

    OUTSIDE = 1
    UNSEEN = 2
    MISSING = 3


class Guard(nn.Module):
    """It takes raw rows in the schema's layout. Each buffer has an item for each input."""

    low: Tensor
    high: Tensor
    lowest: Tensor  # beyond these two, one value in an array is enough
    highest: Tensor
    required: Tensor
    closed: Tensor  # it has categories, and takes no others
    missing_codes: Tensor
    is_code: Tensor
    limit: Tensor
    # The categories of all closed columns in a row, and where each input's begin and end.
    hot_columns: Tensor
    hot_codes: Tensor
    starts: Tensor
    ends: Tensor

    def __init__(self, schema: Schema, domain: Domain) -> None:
        super().__init__()
        self.schema, names = schema, schema.input_names
        self.ranges = [domain.ranges.get(name) for name in names]
        self.fewest_inputs = domain.fewest_inputs or 1
        low, high = np.array([own or (-np.inf, np.inf) for own in self.ranges], np.float64).T
        is_strict = bool(schema.columns) | np.isin(names, list(schema.bounds))
        slack = np.where(is_strict | np.isinf(low), 0, _WILD * (high - low))
        # A gap changes nothing in an input that the model does not read.
        unread = [c.name for c in schema.columns if c.kind == "empty"]
        unread += [names[place] for place in schema.unused_features]
        codes = [np.zeros(0, np.float32)] * len(names)
        for place, column in enumerate(schema.columns):
            if column.name not in domain.open_ended:
                codes[place] = column.codes
        sizes = np.array([len(own) for own in codes])
        limit = np.array([abs(m.mean) + _CLIP_DEVIATIONS * m.deviation for m in schema.moments])
        limit = np.where(np.isinf(low), np.inf, limit.clip(max=FLOAT32_MAX))
        numbers = {
            "low": low,
            "high": high,
            "lowest": low - slack,
            "highest": high + slack,
            "missing_codes": np.where(np.isin(names, schema.missing_zeros), 0, np.nan),
            "limit": limit.max(keepdims=True) if schema.is_image else limit,
            "hot_codes": np.concatenate(codes),
        }
        others = {
            "required": ~np.isin(names, [*domain.optional, *unread]),
            "closed": sizes > 0,
            "is_code": np.isin(names, schema.codes),
            "hot_columns": np.repeat(np.arange(len(names)), sizes),
            "starts": sizes.cumsum() - sizes,
            "ends": sizes.cumsum(),
        }
        for name, table in numbers.items():
            self.register_buffer(name, torch.from_numpy(table).float(), persistent=False)
        for name, table in others.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Each input's `InputFault` in each row, and whether each row is blank or mostly empty.

        A backbone's features are mostly 0 with long tails, so they are held to no range.
        """
        schema = self.schema
        if not (schema.is_image or schema.backbone):
            return self._check_values(raw.float())
        none = raw.new_zeros((raw.shape[0], 1), dtype=torch.uint8)
        if not schema.is_image:
            return none, none[:, 0].bool()
        values = by_input(raw)
        # No level of a decoded file is out of range, and a test would take longer than decoding.
        if schema.backbone or (raw.dtype == torch.uint8 and schema.kind == "images"):
            return none, is_flat(values)
        values = values.float()
        outside = (values < self.low) | (values > self.high)
        wild = (values < self.lowest) | (values > self.highest) | values.isnan()
        is_stray = outside.flatten(1).float().mean(1, keepdim=True) > _STRAY_SHARE
        return (wild.any(1) | (outside.any(1) & is_stray)).to(torch.uint8), is_flat(values)

    def _check_values(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        missing = raw.isnan()
        if self.schema.missing_zeros:
            missing = missing | (raw == self.missing_codes)
        outside = ((raw < self.low) | (raw > self.high)) & ~missing
        if not self.schema.columns:
            is_stray = outside.float().mean(1, keepdim=True) > _STRAY_SHARE
            outside = outside & (is_stray | (raw < self.lowest) | (raw > self.highest))
        faults = outside.int() + (missing & self.required).int() * InputFault.MISSING.value
        if len(self.hot_codes):
            matches = (raw.index_select(1, self.hot_columns) == self.hot_codes).float()
            so_far = nn.functional.pad(matches.cumsum(1), (1, 0))
            is_known = so_far.index_select(1, self.ends) > so_far.index_select(1, self.starts)
            faults = faults + (self.closed & ~is_known & ~missing).int() * InputFault.UNSEEN.value
        return faults.to(torch.uint8), (~missing).float().sum(1) < self.fewest_inputs

    def clip(self, raw: Tensor) -> Tensor:
        """Without the values that would overflow the model. Their rows are referred in any case."""
        schema = self.schema
        if raw.dtype == torch.uint8 or (schema.backbone and schema.codes):  # pixels, or token ids
            return raw
        raw = raw.float()
        if schema.codes and schema.is_image:  # an embedding has no row for these
            raw = torch.where((raw < self.low[0]) | (raw > self.high[0]), self.low[0], raw)
        elif schema.codes:
            raw = torch.where(self.is_code & ((raw < self.low) | (raw > self.high)), self.low, raw)
        # Unlike a clamp, this keeps NaN in every ONNX runtime.
        return torch.where(raw.abs() > self.limit, raw.sign() * self.limit, raw)


def by_input(images: Tensor) -> Tensor:
    """A view of rows x values x channels."""
    if images.ndim == 3:
        return images.flatten(1).unsqueeze(2)
    if channel_axis(images.shape[1:]) == 0:
        return images.flatten(2).transpose(1, 2)
    return images.flatten(1, 2)


def is_flat(values: Tensor) -> Tensor:
    """Whether each image, as `by_input` gives it, is all of one colour."""
    return ~(values[:, 1:] != values[:, :-1]).flatten(1).any(1)
