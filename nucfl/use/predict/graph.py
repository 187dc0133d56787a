"""What an ONNX file computes, from unscaled inputs to probabilities and decisions."""

import numpy as np
import torch
from torch import Tensor, nn

from nucfl.calibration.posthoc import posthoc_method
from nucfl.data.schema.encoder import Encoder
from nucfl.models.backbones.texts import NO_TOKEN, TextInput, token_rows
from nucfl.tasks import task_of
from nucfl.use.predict.backbone import feature_bounds
from nucfl.use.predict.guard import by_input, is_flat
from nucfl.use.predict.heads import Heads
from nucfl.use.predict.model import Model

# Two runtimes round a network's sums differently, by less than this in log-odds. Thresholds are
# lowered by as much, so that a row at one reaches it, as it does in `predict`.
_ROUNDING = 1e-5


class Screening(nn.Module):
    """From the file's inputs to the raw rows that the model was trained on, and their faults."""

    bounds: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.guard, backbone = model.guard, model.backbone
        self.frozen = backbone if backbone and backbone.frozen else None
        if self.frozen:
            self.register_buffer("bounds", torch.tensor(feature_bounds(model.card.data_schema)))
        self._blank_tokens, self._cut_at = 0, None
        if backbone and isinstance(takes := backbone.recipe.input, TextInput):
            blank = np.asarray(token_rows(np.array([""], object), takes))
            self._blank_tokens = int((blank != NO_TOKEN).sum())
            self._cut_at = None if takes.added else takes.max_tokens

    def forward(self, values: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows, each input's fault, and whether the model cannot judge each row."""
        raw = values if mask is None else torch.where(mask > 0, values, NO_TOKEN)
        if self.frozen:
            features = self.frozen(raw.permute(0, 3, 1, 2) if mask is None else raw)
            raw = torch.clamp(features, self.bounds[0], self.bounds[1])
        faults, unusable = self.guard(raw)
        if mask is not None:
            tokens = (mask > 0).sum(1)
            unusable = tokens <= self._blank_tokens
            if self._cut_at:  # this tokenizer cuts a text, and a full window is all that shows it
                unusable = unusable | (tokens >= self._cut_at)
        elif self.frozen:
            unusable = is_flat(by_input(values))
        return self.guard.clip(raw), faults, unusable | faults.bool().any(1)


class Pipeline(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        card, schema = model.card, model.card.data_schema
        self.screening, self.encoder, self.network = Screening(model), Encoder(schema), model.module
        # A threshold may be closer to 1 than float32 can tell.
        is_fine = posthoc_method(card.calibrator_method).needs_float64
        is_fine = is_fine or card.wanted or card.wants_flags
        self.heads = Heads(card, torch.float64 if is_fine else torch.float32, _ROUNDING)
        row = torch.zeros(1, task_of(schema).outputs), torch.zeros(1, dtype=torch.bool)
        self.output_names = [*self.heads(*row)[0]]
        self.output_names += ["faults"] * (not schema.is_image and not schema.backbone)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        raw, faults, unusable = self.screening(*inputs)
        outputs = self.heads(self.network(self.encoder(raw)), unusable)[0] | {"faults": faults}
        named = (outputs[name] for name in self.output_names)
        return tuple(own.float() if own.is_floating_point() else own for own in named)
