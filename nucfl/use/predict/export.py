"""A finished model as one ONNX file, from unscaled inputs to probabilities and decisions."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from nucfl.errors import RunError, listing, missing_extra
from nucfl.evaluation.thresholds import Guarantees, Rule
from nucfl.models.backbones.recipe import ImageInput
from nucfl.runs.model import Card
from nucfl.runtime.files import Output
from nucfl.tasks import task_of
from nucfl.use.predict.graph import Pipeline
from nucfl.use.predict.guarantees import log_guarantees
from nucfl.use.predict.model import Model
from nucfl.use.predict.output import check_destination
from nucfl.use.predict.probe import Probe, make_probe, verify

FORMAT = 3
_OPSET = 18

log = logging.getLogger("nucfl")


def export_onnx(run: Path, out: Path, site: str | None = None) -> None:
    """Write the file, once onnxruntime has shown that it answers as the model does."""
    if not all(find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise missing_extra("Exporting needs ONNX", "export")
    check_destination(out, run)
    output = Output("export", out, recognises=_is_export)
    output.check()
    model = Model.load(run, site)
    schema = model.card.data_schema
    pipeline, probe = Pipeline(model).eval(), make_probe(model)
    program = _trace(pipeline, probe, model.card)
    wording, about_input = _describe_input(model)
    identity = model.card.identity.model_dump()
    for key, value in (_metadata(model) | about_input | identity).items():
        program.model.metadata_props[key] = json.dumps(value, ensure_ascii=False)
    with output.replacing() as staged:
        program.save(staged / out.name)
        verify(staged / out.name, model, probe)
        # A model too large for one file has its weights in a second.
        others = [path.name for path in staged.iterdir() if path.name != out.name]
    for name in others:
        log.info(f"Its weights are in {name}, which must stay beside it.")
    log.info(
        f"Wrote {out}. Input: {wording}. Classes: {listing(model.classes)}. Outputs: "
        f"{listing(pipeline.output_names)}. Rely on no row for which `refer` is true."
    )
    log.info("%s", model.card.identity)
    if schema.columns:
        names = listing((column.name for column in schema.columns), most=30)
        log.info(f"The columns are {names}; NaN is a missing value.")
    if mapped := [name for name, entry in model.card.reading.map.items() if entry.changes_values]:
        log.info(f"The file holds no data.map: give {listing(mapped)} as the study has them.")
    if coded := [column.name for column in schema.columns if column.categories]:
        log.info(
            f"Give {listing(coded, most=30)} as the codes in the file's `columns` metadata, and a "
            "category that is not there as infinity."
        )
    log_guarantees(model.card)


def _describe_input(model: Model) -> tuple[str, dict[str, object]]:
    """What the file takes, in words, and the metadata that it takes to prepare that."""
    if not model.backbone:
        return f"float32 ({', '.join(map(str, ('batch', *model.card.data_schema.shape)))})", {}
    if isinstance(takes := model.backbone.recipe.input, ImageInput):
        shape = ", ".join(map(str, ("batch", *takes.framing.shape)))
        image = takes.framing.model_dump(exclude={"kept"}, exclude_none=True)
        return f"float32 ({shape}), resized and cut as its `image` metadata says", {"image": image}
    wording = "int64 input_ids and attention_mask (batch, tokens), from its `tokenizer` metadata"
    return wording, {"tokenizer": takes.tokenizer}


def _is_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return False
    return {"format", "classes", "columns"} <= {entry.key for entry in model.metadata_props}


def _trace(pipeline: Pipeline, probe: Probe, card: Card) -> Any:
    free_axes = {0: "batch", 1: "tokens"} if "input_ids" in probe else {0: "batch"}
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        # The exporter warns of its own internals; `verify` checks what matters.
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                pipeline,
                tuple(torch.from_numpy(rows[:2]) for rows in probe.values()),
                input_names=list(probe),
                output_names=pipeline.output_names,
                dynamic_shapes=(tuple(free_axes for _ in probe),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"PyTorch cannot export {card.model} to ONNX: {cause}") from error
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # it holds stack traces, with local paths
    return program


def _metadata(model: Model) -> dict[str, object]:
    card, guard = model.card, model.guard
    columns = [
        {
            "name": c.name,
            "codes": dict(zip(c.categories, c.codes.tolist(), strict=True)) or None,
            "required": is_required,
        }
        for c, is_required in zip(card.data_schema.columns, guard.required.tolist(), strict=False)
    ]
    keys = {*Guarantees.model_fields, *Rule.model_fields, "scope"}
    guarantees = card.model_dump(include=keys)
    schema = card.data_schema
    limits = {"ranges": guard.ranges, "fewest_inputs": guard.fewest_inputs}
    if schema.backbone:  # the limits are those of its features, which the file's user never sees
        limits = dict.fromkeys(limits)
    guarantees |= task_of(schema).list_metadata(card)
    return {"format": FORMAT, "classes": model.classes, "columns": columns, **guarantees, **limits}
