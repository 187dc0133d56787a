"""A finished model as one ONNX file, from unscaled inputs to calibrated probabilities."""

import json
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nucfl.calibration.posthoc import posthoc_method
from nucfl.data.schema.encoder import Encoder
from nucfl.data.schema.schema import Schema
from nucfl.errors import RunError, listing, missing_extra
from nucfl.evaluation.thresholds import Guarantees, Rule
from nucfl.models.backbones.module import Backbone
from nucfl.models.backbones.recipe import ImageInput
from nucfl.models.backbones.texts import NO_TOKEN
from nucfl.runs.model import Card
from nucfl.runtime.files import Output, under_utf8_name
from nucfl.use.predict.guarantees import log_guarantees
from nucfl.use.predict.model import Model, feature_bounds
from nucfl.use.predict.output import check_destination
from nucfl.use.predict.referrals import fewest_inputs, find_ranges

FORMAT = 2
_OPSET = 18
_ROWS = 9  # of made-up inputs, on which the file is traced and verified
_TOLERANCE = 1e-3

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class Signature:
    """What an ONNX file takes, and how that becomes the raw rows that the model was trained on."""

    probe: Mapping[str, NDArray[np.float32] | NDArray[np.int64]]  # some rows of each input, by name
    to_raw: nn.Module
    wording: str
    metadata: dict[str, object]


class _BackboneInputs(nn.Module):
    bounds: Tensor

    def __init__(self, backbone: Backbone, schema: Schema) -> None:
        super().__init__()
        self.frozen = backbone if backbone.frozen else None
        self.register_buffer("bounds", torch.tensor(feature_bounds(schema)))

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            values = torch.where(mask > 0, values, NO_TOKEN)
        if self.frozen:
            features = self.frozen(values.permute(0, 3, 1, 2) if mask is None else values)
            return torch.clamp(features, self.bounds[0], self.bounds[1])
        return values


def _choose_signature(backbone: Backbone | None, schema: Schema) -> Signature:
    if not backbone:
        wording = f"float32 ({', '.join(map(str, ('batch', *schema.shape)))})"
        return Signature({"input": _plausible_rows(schema)}, nn.Identity(), wording, {})
    takes, rng = backbone.recipe.input, np.random.default_rng(0)
    to_raw = _BackboneInputs(backbone, schema)
    if isinstance(takes, ImageInput):
        pixels = rng.uniform(0, 255, (_ROWS, *takes.framing.shape)).astype(np.float32)
        shape = ", ".join(map(str, ("batch", *takes.framing.shape)))
        wording = f"float32 ({shape}), resized and cut as its `image` metadata says"
        image = takes.framing.model_dump(exclude={"kept"}, exclude_none=True)
        return Signature({"input": pixels}, to_raw, wording, {"image": image})
    # Where a text counts whole, the graph must be traced on one that takes several windows.
    length = takes.max_tokens + 2 if takes.added else min(takes.max_tokens - 1, 16)
    ids = rng.integers(backbone.model.get_input_embeddings().num_embeddings, size=(_ROWS, length))
    mask = (np.arange(length) < rng.integers(2, length + 1, (_ROWS, 1))).astype(np.int64)
    mask[-1] = 1
    probe = {"input_ids": ids, "attention_mask": mask}
    wording = "int64 input_ids and attention_mask (batch, tokens), from its `tokenizer` metadata"
    return Signature(probe, to_raw, wording, {"tokenizer": takes.tokenizer})


class _Pipeline(nn.Module):
    def __init__(self, model: Model, signature: Signature) -> None:
        super().__init__()
        self.to_raw = signature.to_raw
        self.encoder, self.network = Encoder(model.card.data_schema), model.module
        calibrator = model.card.calibrator
        self._method, self._names = posthoc_method(calibrator.method), list(calibrator.values)
        self._correction = calibrator.correction
        self._dtype = torch.float64 if self._method.needs_float64 else torch.float32
        for name, value in calibrator.tensors().items():
            self.register_buffer(name, value.to(self._dtype))

    def forward(self, *inputs: Tensor) -> Tensor:
        logits = self.network(self.encoder(self.to_raw(*inputs))).to(self._dtype)
        values = {name: getattr(self, name) for name in self._names}
        probs = self._method.apply(values, logits)
        return (self._correction.apply(probs) if self._correction else probs).float()


def export_onnx(run: Path, out: Path, site: str | None = None) -> None:
    """Write the file, once onnxruntime has shown that it answers as the model does."""
    if not all(find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise missing_extra("Exporting needs ONNX", "export")
    check_destination(out, run)
    output = Output("export", out, recognises=_is_export)
    output.check()
    model = Model.load(run, site)
    schema = model.card.data_schema
    signature = _choose_signature(model.backbone, schema)
    program = _trace(model, signature)
    identity = model.card.identity.model_dump()
    for key, value in (_metadata(model.card) | signature.metadata | identity).items():
        program.model.metadata_props[key] = json.dumps(value, ensure_ascii=False)
    with output.replacing() as staged:
        program.save(staged / out.name)
        _verify(staged / out.name, model, signature)
        # A model too large for one file has its weights in a second.
        others = [path.name for path in staged.iterdir() if path.name != out.name]
    for name in others:
        log.info(f"Its weights are in {name}, which must stay beside it.")
    log.info(f"Wrote {out}. Input: {signature.wording}. Output: {listing(schema.classes)}.")
    log.info("%s", model.card.identity)
    if schema.columns:
        names = listing((column.name for column in schema.columns), most=30)
        log.info(f"The columns are {names}; NaN is a missing value.")
    if mapped := [name for name, entry in model.card.reading.map.items() if entry.changes_values]:
        log.info(f"The file holds no data.map: give {listing(mapped)} as the study has them.")
    if worded := [column.name for column in schema.columns if not column.coded_by_value]:
        log.info(f"Give {listing(worded)} as the codes in the file's `columns` metadata.")
    log_guarantees(model.card)


def _is_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return False
    return {"format", "classes", "columns"} <= {entry.key for entry in model.metadata_props}


def _plausible_rows(schema: Schema) -> NDArray[np.float32]:
    rng = np.random.default_rng(0)
    mean, deviation = np.array([(m.mean, m.deviation) for m in schema.moments]).T
    if schema.is_image:
        mean, deviation = mean.mean(), deviation.mean()
    x = rng.normal(mean, deviation, (_ROWS, *schema.shape)).astype(np.float32)
    for place, column in enumerate(schema.columns):
        if column.categories:
            x[:, place] = rng.choice(column.codes, _ROWS)
    for name in schema.codes:
        place = schema.input_names.index(name)
        # An embedding takes only whole numbers up to its last code, which is at least the mean.
        codes = x if schema.is_image else x[:, place]
        codes[:] = rng.integers(int(schema.moments[place].mean) + 1, size=codes.shape)
    if not schema.is_image:
        x[rng.random(x.shape) < 0.1] = np.nan
    return x


def _trace(model: Model, signature: Signature) -> Any:
    free_axes = {0: "batch", 1: "tokens"} if "input_ids" in signature.probe else {0: "batch"}
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        # The exporter warns of its own internals; _verify checks what matters.
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Pipeline(model, signature).eval(),
                tuple(torch.from_numpy(rows[:2]) for rows in signature.probe.values()),
                input_names=list(signature.probe),
                output_names=["probabilities"],
                dynamic_shapes=(tuple(free_axes for _ in signature.probe),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"PyTorch cannot export {model.card.model} to ONNX: {cause}") from error
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # it holds stack traces, with local paths
    return program


def _metadata(card: Card) -> dict[str, object]:
    columns = [
        {"name": c.name, "codes": dict(zip(c.categories, c.codes.tolist(), strict=True)) or None}
        for c in card.data_schema.columns
    ]
    keys = {*Guarantees.model_fields, *Rule.model_fields, "scope"}
    guarantees = card.model_dump(include=keys)
    schema = card.data_schema
    limits = {"ranges": find_ranges(schema), "fewest_inputs": fewest_inputs(schema)}
    if schema.backbone:  # the limits are those of its features, which the file's user never sees
        limits = dict.fromkeys(limits)
    return {"format": FORMAT, "classes": schema.classes, "columns": columns, **guarantees, **limits}


def _verify(path: Path, model: Model, signature: Signature) -> None:
    import onnxruntime

    probe = signature.probe
    batches = [{name: x[rows] for name, x in probe.items()} for rows in (slice(1), slice(1, None))]
    if (mask := batches[0].get("attention_mask")) is not None:  # a text needs no padding
        batches[0] = {name: x[:, : int(mask.sum())] for name, x in batches[0].items()}
    try:
        with under_utf8_name(Path(path)) as name:
            session = onnxruntime.InferenceSession(name, providers=["CPUExecutionProvider"])
        exported = [session.run(None, batch)[0] for batch in batches]
    except Exception as error:  # onnxruntime's errors have no common base
        raise RunError(
            f"onnxruntime cannot run the exported {model.card.model} on batches of any size, so "
            f"nothing was written: {error}"
        ) from error
    with torch.no_grad():
        raw = signature.to_raw(*map(torch.from_numpy, probe.values())).numpy()
    errors = np.abs(np.concatenate(exported) - model.probabilities(raw)).max(1)
    # One row may fall on the other side of a step in a binning calibrator.
    if not np.sort(errors)[-2] <= _TOLERANCE:
        raise RunError(
            f"The exported {model.card.model} differs from the model by up to {errors.max():.2g} "
            "in probability, so nothing was written. Does its forward pass draw random numbers?"
        )
