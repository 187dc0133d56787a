"""A finished model, from new rows to calibrated probabilities."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import StoredPredictions
from nucfl.config.data import PIXELS, ReadOptions
from nucfl.config.settings import validate
from nucfl.data.dataset import UNLABELLED, Keep, NewDataset
from nucfl.data.dictionary.names import merge_entries
from nucfl.data.dictionary.sites import for_new_file
from nucfl.data.findings import Stop
from nucfl.data.reading import read
from nucfl.data.schema.encoder import Encoder, as_tensor
from nucfl.data.schema.naming import column_key
from nucfl.data.storage import Rows
from nucfl.domain.estimate import add_own_gaps
from nucfl.domain.record import Domain
from nucfl.domain.tails import Observed
from nucfl.drift.stop import refuse_unread, stop_if_shifted
from nucfl.errors import InputError, listing
from nucfl.models.backbones.module import (
    Backbone,
    restore_backbone,
    store_backbone,
)
from nucfl.models.building import build_module
from nucfl.models.given import as_given
from nucfl.models.network import infer
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card
from nucfl.runtime.progress import progress_bar
from nucfl.tasks import task_of
from nucfl.tasks.identity import open_model
from nucfl.tasks.inputs import Explanation, InputRows
from nucfl.tasks.wording import Escape
from nucfl.use.predict.backbone import FinishedBackbone
from nucfl.use.predict.explanation import check_explicable, tabulate_shares
from nucfl.use.predict.guard import Guard
from nucfl.use.predict.heads import Heads
from nucfl.use.predict.records import frame_records
from nucfl.use.predict.referrals import refer_rows
from nucfl.use.predict.table import restore_frame, tabulate_predictions

log = logging.getLogger("nucfl")

# The keys that `--set` may change: for any new file, and for one whose labels are used.
FILE_KEYS = (
    "bounds",
    "columns",
    "confirm",
    "decimal",
    "encoding",
    "image",
    "image_path",
    "map",
    "missing",
    "sheet",
    "text",
)
LABELLED_KEYS = (*FILE_KEYS, "label", "label_map", "time", "group")


@dataclass(frozen=True, repr=False)
class Model:
    """What `nucfl.load` returns.

    `classes`, `predict`, `predict_proba`, `explain` and `reasons_to_refer` are public.
    """

    module: nn.Module
    card: Card
    backbone: Backbone | None = None  # it runs before `module` if frozen, or else inside it
    # No model file holds data.site_map, but the run's folder does.
    study: ReadOptions | None = None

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
        state, card = open_model(path, site)
        if not card.is_finished:
            raise _refuse_unfinished(path.parent)
        if card.probe:
            card.probe.check(code or card.model)
            card = card.model_copy(update={"model": code or card.model})
        elif code not in (None, card.model):
            raise InputError(f"{path} names its own model, {card.model}. Leave out model=.")
        schema, outputs = card.data_schema, task_of(card.data_schema).outputs
        try:
            backbone = restore_backbone(state) if schema.backbone else None
            trained = backbone if backbone and not backbone.frozen else None
            module = build_module(card.model, schema.encoded_shape, outputs, 0, trained)
            module = as_given(module, card.given)
            module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(
                f"The weights in {path} do not fit {card.model} as it is now. "
                "Restore the code that the run was trained with."
            ) from error
        return cls(
            module.eval(), card, backbone, None if card.site else _read_site_map(path.parent)
        )

    @property
    def classes(self) -> list[str]:
        """The class, or the finding, of each column of `predict_proba`."""
        return task_of(self.card.data_schema).names

    def predict(self, x: Any, explain: bool = False) -> pd.DataFrame:
        """What `nucfl predict` writes: each row's label, probabilities, decision and reason.

        Args:
            x: A DataFrame, an array or a path, with values as in the training files. Or a dict for
                one row, with None for a missing value, or a list of such dicts.
            explain: Add each input's share of each risk, as `--explain` does.

        Returns:
            A row for each row of `x`. A DataFrame's predictions keep its index.
        """
        schema = self.card.data_schema
        if explain:
            check_explicable(schema)
        x = frame_records(x, schema)
        is_frame = isinstance(x, pd.DataFrame)
        # A few rows with nothing to copy are read much faster.
        has_only_inputs = is_frame and {column_key(str(n)) for n in x} <= {*schema.input_names}
        inputs = self.read(x, keep="inputs" if has_only_inputs else "columns", stops=True)
        table, _ = self.tabulate(inputs, explain, str)
        return restore_frame(table, x, inputs) if is_frame and len(x) == len(table) else table

    def predict_proba(self, x: Any) -> Floats:
        """The calibrated probabilities of whatever `predict` takes, with a column for each class.

        A row that the model cannot judge has them too. Only `predict` says which those are.
        Nor does it stop at a shifted table, as a study of robustness makes on purpose.
        """
        return self.probabilities(self.read(x, keep="inputs").x)

    def explain(self, x: Any) -> pd.DataFrame:
        """Each input's share of each row's risk, in the columns of `nucfl predict --explain`.

        The table's `attrs["baseline"]` is the row that the shares start from, and `attrs["exact"]`
        is False if any of them is approximate.
        """
        check_explicable(self.card.data_schema)
        explanation = self.shares(self.read(x, keep="inputs", stops=True).x)
        table = tabulate_shares(explanation, self.classes)
        table.attrs = {"baseline": explanation.baseline, "exact": bool(explanation.is_exact.all())}
        return table

    def reading_as(self, values: Mapping[str, Any]) -> Self:
        """The same model, with the changes to how it reads a file that `predict --set` takes."""
        reading = change_options(self.card.reading, values, FILE_KEYS)
        return replace(self, card=self.card.model_copy(update={"reading": reading}))

    def tabulate(
        self, inputs: NewDataset, explain: bool, escape: Escape
    ) -> tuple[pd.DataFrame, Explanation | None]:
        unusable = np.array(inputs.reasons, dtype=object) != ""
        found = self.heads.on_arrays(self.logits(inputs.x, clips=True), unusable)
        explanation = self.shares(inputs.x) if explain else None
        return tabulate_predictions(inputs, *found, self.card, explanation, escape), explanation

    def shares(self, raw: Rows) -> Explanation:
        with progress_bar("Explaining", len(raw)) as advance:
            return task_of(self.card.data_schema).explain(self.card, self.inputs(raw), advance)

    def inputs(self, raw: Rows) -> InputRows:
        clipped = self.guard.clip(torch.tensor(np.asarray(raw, np.float32)))
        return InputRows(self.card.data_schema, clipped.numpy(), self.logits)

    def state_dict(self) -> dict[str, Tensor]:
        """All the tensors of its file."""
        stored = store_backbone(self.backbone, self.backbone.frozen) if self.backbone else {}
        return {**self.module.state_dict(), **stored}

    def read(
        self,
        source: Any,
        options: ReadOptions | None = None,
        keep: Keep = "columns",
        stops: bool = False,
        is_own: bool = False,
    ) -> NewDataset:
        """New rows in the schema's layout, with the reasons for which any are referred.

        With `stops`, a file whose columns have shifted is refused. With `is_own`, the model is
        about to be fitted to the rows, so they are held to `own_domain`.
        """
        schema = self.card.data_schema
        source = frame_records(source, schema)
        backbone = FinishedBackbone(self.backbone, schema) if self.backbone else None
        options = options or self.card.reading
        if self.study:
            options = for_new_file(source, options, self.study)
        rows = read(source, options, schema, backbone=backbone, keep=keep)
        if stops:
            stop_if_shifted(rows, schema, self.card.input_reference, options.in_use())
        if keep != "labels":  # `adapt` and `monitor` put these among their own notes
            refuse_unread(rows, options.in_use())
            for finding in (each for each in rows.findings if not isinstance(each, Stop)):
                log.warning(finding.about(rows.origin))
        return refer_rows(rows, Guard(schema, self.own_domain(rows)) if is_own else self.guard)

    def own_domain(self, rows: NewDataset) -> Domain:
        """The domain once the model is fitted to these rows. Only labels can vouch for a gap."""
        labelled = rows.take(np.flatnonzero(rows.y != UNLABELLED))
        return add_own_gaps(self.card.domain, Observed.of_new(labelled, self.card.data_schema))

    def reasons_to_refer(self, x: Any) -> list[str]:
        """For each row, why the model cannot judge it whatever its confidence, or empty text."""
        return list(self.read(x, keep="inputs").reasons)

    def probabilities(self, raw: Rows) -> Floats:
        outputs, _ = self.heads.on_arrays(self.logits(raw), np.zeros(len(raw), bool))
        return np.asarray(outputs["probabilities"])

    def logits(self, raw: Rows, clips: bool = False) -> Floats:
        """Of rows in the schema's layout. With `clips`, a wild value is no error, so refer it."""
        if not len(raw):
            return np.zeros((0, task_of(self.card.data_schema).outputs))
        try:
            logits = infer(self.module, self._encode if clips else self._encoder, as_tensor(raw))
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
    def heads(self) -> Heads:
        return Heads(self.card)

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.card.data_schema, self.card.domain)

    def _encode(self, raw: Tensor) -> Tensor:
        encoded: Tensor = self._encoder(self.guard.clip(raw))
        return encoded

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.card.data_schema)

    def __repr__(self) -> str:
        kind = f"{self.card.model}, {len(self.classes)} classes"
        return f"<nucfl model: {kind}. {self.card.identity}>"


def _read_site_map(run: Path) -> ReadOptions | None:
    with suppress(InputError):  # a model that was copied away from its config still predicts
        data = RunFolder(run).config_values().get("data", {})
        if data.get("site_map"):
            return validate(ReadOptions, {key: data.get(key, {}) for key in ("map", "site_map")})
    return None


def _refuse_unfinished(run: Path) -> InputError:
    return InputError(
        f"The run in {run} has not finished, so its model is uncalibrated and has no thresholds. "
        "Finish it with --resume, or end it at its last good round N with --resume --set rounds=N."
    )


@dataclass(frozen=True)
class NewRows:
    data: NewDataset  # a row with no label has UNLABELLED
    logits: Floats
    referred: NDArray[np.bool_]  # the rows that `predict` would refer, whatever their confidence

    @property
    def labelled(self) -> Labels:
        return np.flatnonzero(self.data.y != UNLABELLED)

    @property
    def predictions(self) -> StoredPredictions:
        data = self.data
        return StoredPredictions(self.logits, data.y, data.groups, outcomes=data.outcomes)

    def take(self, places: Labels) -> "NewRows":
        return NewRows(self.data.take(places), self.logits[places], self.referred[places])

    def independent(self) -> "NewRows":
        """One row of each group."""
        return self.take(self.data.one_per_group(seed=0))


def read_new_rows(
    path: Path, model: Model, options: ReadOptions, stops: bool = False, is_own: bool = False
) -> NewRows:
    """Read a file as `predict` does, with its labels and groups, and run the model on it."""
    rows = model.read(path, options, keep="labels", stops=stops, is_own=is_own)
    if not len(rows):
        raise InputError(f"{path} has no rows.")
    if options.named_group and rows.groups is None:
        log.warning(f"{path} has no {options.group} (data.group), so each row counts as a group.")
    logits = model.logits(rows.x, clips=True)
    return NewRows(rows, logits, np.array(rows.reasons) != "")


def change_options(
    trained: ReadOptions, values: Mapping[str, Any], keys: tuple[str, ...]
) -> ReadOptions:
    """The model's read options with the changes that `--set` asks for, which must be in `keys`."""
    changes = values.get("data", {})
    if values.keys() - {"data"} or not isinstance(changes, dict) or changes.keys() - set(keys):
        names = listing(f"data.{key}" for key in keys)
        raise InputError(f"Here --set only says how to read the input: {names}.")
    options = validate(ReadOptions, {**trained.model_dump(), **changes}, "data")
    if "bounds" in changes and options.bounds.keys() != {PIXELS}:
        raise InputError(f"Of data.bounds, --set takes only data.bounds.{PIXELS} here.")
    options = options.model_copy(update={"bounds": trained.bounds | options.bounds})
    entries = merge_entries(trained.map, options.map)
    confirm = list(dict.fromkeys([*trained.confirm, *options.confirm]))
    anew = (*trained.confirmed_anew, *(options.confirm if "confirm" in changes else ()))
    return options.model_copy(update={"map": entries, "confirm": confirm, "confirmed_anew": anew})
