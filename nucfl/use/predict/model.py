"""A finished model, from raw inputs to calibrated probabilities."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from nucfl.calibration.metrics import Floats
from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Keep, NewDataset
from nucfl.data.reading import read
from nucfl.data.schema.encoder import Encoder
from nucfl.data.storage.rows import Rows
from nucfl.data.storage.tensors import as_tensor
from nucfl.errors import InputError, listing
from nucfl.models.backbones.module import Backbone, restore_backbone, store_backbone
from nucfl.models.building import build_module
from nucfl.models.network import infer
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, load_model
from nucfl.runs.site_models import find_site_card
from nucfl.use.predict.backbone import FinishedBackbone
from nucfl.use.predict.referrals import refer_rows


@dataclass(frozen=True, repr=False)
class Model:
    """What `nucfl.load` returns. `classes`, `predict_proba` and `reasons_to_refer` are public."""

    module: nn.Module
    card: Card
    backbone: Backbone | None = None  # it runs before `module` if frozen, or else inside it

    @classmethod
    def load(cls, run: Path, site: str | None = None, code: str | None = None) -> Self:
        """Read a run folder, or its model.safetensors. A custom model's module is imported.

        `code` names the function that the run was given, as this process knows it.
        """
        run = Path(run)
        folder = RunFolder(run)
        path = run if run.is_file() else folder.model_path
        if not path.exists() and folder.checkpoint_path.exists():
            raise _refuse_unfinished(run)
        state, card = load_model(path)
        if not card.is_finished:
            raise _refuse_unfinished(path.parent)
        if site is not None:
            card = find_site_card(path.parent, card, site)
        if card.probe:
            card.probe.check(code or card.model)
            card = card.model_copy(update={"model": code or card.model})
        elif code not in (None, card.model):
            raise InputError(f"{path} names its own model, {card.model}. Leave out model=.")
        schema = card.data_schema
        try:
            backbone = restore_backbone(state) if schema.backbone else None
            trained = backbone if backbone and not backbone.frozen else None
            module = build_module(card.model, schema.encoded_shape, len(schema.classes), 0, trained)
            module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(
                f"The weights in {path} do not fit {card.model} as it is now. "
                "Restore the code that the run was trained with."
            ) from error
        return cls(module.eval(), card, backbone)

    @property
    def classes(self) -> list[str]:
        """The class of each column of `predict_proba`."""
        return list(self.card.data_schema.classes)

    def predict_proba(self, x: Any) -> Floats:
        """Calibrated probabilities of an array, a DataFrame or a path, as in the training files."""
        return self.probabilities(self.read(x, keep="inputs").x)

    def state_dict(self) -> dict[str, Tensor]:
        """All the tensors of its file."""
        stored = store_backbone(self.backbone, self.backbone.frozen) if self.backbone else {}
        return {**self.module.state_dict(), **stored}

    def read(
        self, source: Any, options: ReadOptions | None = None, keep: Keep = "columns"
    ) -> NewDataset:
        """New rows in the schema's layout, with the reasons for which any are referred."""
        schema = self.card.data_schema
        backbone = FinishedBackbone(self.backbone, schema) if self.backbone else None
        rows = read(source, options or self.card.reading, schema, backbone=backbone, keep=keep)
        return refer_rows(rows, schema)

    def reasons_to_refer(self, x: Any) -> list[str]:
        """For each row, why the model cannot judge it whatever its confidence, or empty text."""
        return list(self.read(x, keep="inputs").reasons)

    def probabilities(self, raw: Rows) -> Floats:
        return self.card.calibrator(self.logits(raw))

    def logits(self, raw: Rows) -> Floats:
        """The logits of rows that already have the schema's layout."""
        if not len(raw):
            return np.zeros((0, len(self.classes)))
        try:
            logits = infer(self.module, self._encoder, as_tensor(raw))
        except IndexError as error:
            if not (codes := self.card.data_schema.codes):
                raise
            raise InputError(f"The model lacks a code that is in {listing(codes)}.") from error
        if not (finite := np.isfinite(logits).all(1)).all():
            raise InputError(
                f"The model overflows on input {finite.argmin() + 1}, whose values lie far outside "
                "those it was trained on. Check that row."
            )
        return logits

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.card.data_schema)

    def __repr__(self) -> str:
        return f"<nucfl model: {self.card.model}, {len(self.classes)} classes>"


def _refuse_unfinished(run: Path) -> InputError:
    return InputError(
        f"The run in {run} has not finished, so its model is uncalibrated and has no thresholds. "
        "Finish it with --resume, or end it at its last good round N with --resume --set rounds=N."
    )
